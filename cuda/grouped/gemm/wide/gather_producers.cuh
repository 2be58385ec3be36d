// The producers of the forward pass and the input gradient. A block takes every gridDim.x-th
// *item*: a slice of a tile.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"

namespace rrconv::wide {

struct Item {
  Slice slice;
  WorkList list;
  int first;  // the tile's first entry of the list

  __device__ __forceinline__ bool idle() const { return first >= list.busy; }
  __device__ __forceinline__ Patch NthPatch(const Tiling& t, int n) const {
    return FindPatch(t, list.order, first + n, t.set_patches, slice.stride_phase);
  }
  __device__ __forceinline__ ListedRow NthRow(const Tiling& t, int n) const {
    return {t, list, first + n, static_cast<int>(t.set_rows()), slice.stride_phase};
  }
  __device__ __forceinline__ const uint32_t* Bits(const GatherArgs& args, int chunk) const {
    const Tiling& t = args.plan.tiling;
    return args.masks.bits + (int64_t{slice.mask_set} * t.chunks + chunk) * t.set_rows();
  }
};

template <typename Visit>
__device__ __forceinline__ void ForEachItem(const GatherArgs& args, Visit visit) {
  const GatherPlan& plan = args.plan;
#pragma unroll 1
  for (int item = blockIdx.x; item < args.p.sets * plan.tiles * plan.slices; item += gridDim.x) {
    int set = item;
    const int number = plan.slices.DivMod(set), tile = plan.tiles.DivMod(set);
    const Slice slice(plan, plan.shape, set, number);
    const WorkList list(args.masks, plan.tiling, slice.mask_set);
    visit(Item{slice, list, tile * (list.listed ? kGatherRows : plan.tiling.tile_patches)});
  }
}

// Starts to copy a part of the source channels to the next box.
template <typename Ref>
__device__ __forceinline__ void LoadPart(const GatherArgs& args, const Slice& slice, int part,
                                         Ref ref, int slots, const Pipeline& boxes) {
  const VectorLayout& layout = args.plan.src;
  const char* source = static_cast<const char*>(args.g.src.values) + slice.set * args.src_set_bytes;
  const int begin = slice.run * layout.supergroup_bytes;
  boxes.AwaitEmpty();
  LoadPlanes<1>(layout, source, begin + part * kSlotBytes, begin + layout.supergroup_bytes, ref,
                slots, boxes.buffer());
}

__device__ __forceinline__ void LoadPatches(const GatherArgs& args, const GatherLayout& layout,
                                            const Item& item, Pipeline& boxes) {
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  Patch* patches = Shared<Patch>(layout.patches);
  PixelRef* slots = Shared<PixelRef>(layout.slots);
  SyncProducers();
#pragma unroll 1
  for (int i = threadIdx.x; i < t.tile_patches; i += kThreads) patches[i] = item.NthPatch(t, i);
#pragma unroll 1
  for (int chunk = 0; chunk < t.chunks; ++chunk) {
    SyncProducers();
    CoordLoader<2>(args.slot_coords, t.slots())
        .Find(slots, patches, &Patch::src,
              Grid::Source(t, Chunk(t, chunk), args.g.src.value_steps.per_image));
    SyncProducers();
#pragma unroll 1
    for (int part = 0; part < plan.parts; ++part, boxes.Filled(), boxes.Next()) {
      LoadPart(args, item.slice, part, FromTable(slots), t.slots(), boxes);
      if (args.p.labelled()) {
        LoadBits(t, patches, item.Bits(args, chunk), kGatherRows, boxes.buffer() + layout.bits);
      }
      if (chunk == t.chunks - 1 && part == plan.parts - 1) {
        CoordLoader<2>(args.row_coords, kGatherRows)
            .Find(Shared<PixelRef>(boxes.buffer() + layout.rows), patches, &Patch::dst,
                  Grid::Destination(t, 1));
      }
    }
  }
}

__device__ __forceinline__ void LoadLine(const GatherArgs& args, const GatherLayout& layout,
                                         const Item& item, Pipeline& boxes) {
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const AxisMap& line = t.axes[2].map;
  const int first = item.first * t.patch_rows;
#pragma unroll 1
  for (int chunk = 0; chunk < t.chunks; ++chunk) {
    const auto sources =
        OnLine(line, first + line.origin + Grid::Source(t, Chunk(t, chunk), 1).shift[2]);
#pragma unroll 1
    for (int part = 0; part < plan.parts; ++part, boxes.Filled(), boxes.Next()) {
      LoadPart(args, item.slice, part, sources, t.slots(), boxes);
#pragma unroll
      for (int row = threadIdx.x; row < kGatherRows; row += kThreads) {
        const bool exists = first + row < line.count;
        CopyAsync<4>(boxes.buffer() + layout.bits + 4 * row, item.Bits(args, chunk) + first + row,
                     exists);
        Shared<PixelRef>(boxes.buffer() + layout.rows)[row].pixel = exists ? first + row : -1;
      }
    }
  }
}

// Each tap makes a stage of its own, in which it is the first.
__device__ __forceinline__ void LoadListedRows(const GatherArgs& args, const GatherLayout& layout,
                                               const Item& item, Pipeline& boxes) {
  constexpr int kOwnRows = kGatherRows / kThreads;
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  RowSource* sources = Shared<RowSource>(layout.slots);
#pragma unroll 1
  for (int chunk = 0; chunk < t.chunks; ++chunk) {
    const Grid grid = Grid::Source(t, Chunk(t, chunk), args.g.src.value_steps.per_image);
    int pixels[kOwnRows];
    RowSource own[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const ListedRow row = item.NthRow(t, i * kThreads + threadIdx.x);
      pixels[i] = row.Pixel(t, 1);
      own[i] = row.Source(t, grid, item.Bits(args, chunk));
    }
    SyncProducers();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) sources[i * kThreads + threadIdx.x] = own[i];
    SyncProducers();
    // The products keep shared memory busy, so a table read there for each copy would be slow.
    RowSource copied[kGatherRows / kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kGatherRows / kSlotsAtOnce; ++i) {
      copied[i] = sources[threadIdx.x / kPlaneVectors + i * kSlotsAtOnce];
    }
#pragma unroll 1
    for (int part = 0; part < plan.parts; ++part) {
#pragma unroll 1
      for (int tap = 0; tap < t.chunk_taps; ++tap, boxes.Filled(), boxes.Next()) {
        const auto pixel = [&](int i) { return copied[i].Ref(t, tap, 0).pixel; };
        LoadPart(args, item.slice, part, OwnSlots<kGatherRows, decltype(pixel)>{pixel}, kGatherRows,
                 boxes);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const int row = i * kThreads + threadIdx.x;
          Shared<uint32_t>(boxes.buffer() + layout.bits)[row] = own[i].bits | 1;
          Shared<PixelRef>(boxes.buffer() + layout.rows)[row].pixel = pixels[i];
        }
      }
    }
  }
}

__device__ __forceinline__ void LoadBoxes(const GatherArgs& args, const GatherLayout& layout) {
  Pipeline boxes(layout.boxes);
  // A loop for each kind keeps the others' constants out of its few registers.
  const auto for_each = [&](auto load) {
    ForEachItem(args, [&](const Item& item) {
      if (!item.idle()) load(item);
    });
  };
  if (args.plan.tiling.flat) {
    for_each([&](const Item& item) { LoadLine(args, layout, item, boxes); });
  } else if (ListsRows(args.masks, args.plan.tiling)) {
    for_each([&](const Item& item) { LoadListedRows(args, layout, item, boxes); });
  } else {
    for_each([&](const Item& item) { LoadPatches(args, layout, item, boxes); });
  }
  AwaitCopies();
}

__device__ __forceinline__ void LoadWeights(const GatherArgs& args, const GatherLayout& layout) {
  const GatherPlan& plan = args.plan;
  Pipeline weights(layout.weights);
  ForEachItem(args, [&](const Item& item) {
    if (item.idle()) return;
    const Slice& slice = item.slice;
    const char* weight_tile =
        args.weights + (args.p.steps.kernel(slice.set, 0) * plan.slices + slice.number) *
                           plan.slice_weight_bytes();
#pragma unroll 1
    for (int i = plan.stages() * plan.tiling.chunk_taps; i > 0;
         --i, weight_tile += layout.weights.bytes) {
      weights.AwaitEmpty();
      weights.Fill(weight_tile);
      weights.Next();
    }
  });
}

// A lane finds one row, and a lane for each of its vectors clears it.
template <typename T, int kColumns>
__device__ __forceinline__ void ClearIdleTiles(const GatherArgs& args) {
  const Tiling& t = args.plan.tiling;
  constexpr int kWidth = kVectorBytes / sizeof(T), kLanes = kColumns / kWidth;
  const int lane = threadIdx.x % 32, channel = lane % kLanes * kWidth;
  ForEachItem(args, [&](const Item& item) {
    if (!item.idle()) return;
    const Slice& slice = item.slice;
    T* result = slice.Result<T>(args) + channel;
#pragma unroll 1
    for (int row = threadIdx.x % kThreads - 32; row < kGatherRows; row += kThreads - 32) {
      int mine;
      if (item.list.listed) {
        mine = item.NthRow(t, row).Pixel(t, 1);
      } else {
        const RelativeCoord entry = args.row_coords[row];
        mine = Grid::Destination(t, 1).Pixel(item.NthPatch(t, entry.patch).dst, entry.at);
      }
#pragma unroll 4
      for (int i = lane / kLanes; i < 32; i += 32 / kLanes) {
        const int pixel = __shfl_sync(kAllLanes, mine, i);
        Packed<T, kWidth>{}.StoreIf(pixel >= 0 && channel < slice.channels,
                                    Advance(result, pixel, args.plan.dst.pixel_bytes));
      }
    }
  });
}

}  // namespace rrconv::wide
