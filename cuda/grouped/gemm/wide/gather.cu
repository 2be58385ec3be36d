// The forward pass and the input gradient. A block takes every gridDim.x-th *item*: a slice of a
// tile. In its second warpgroup one thread copies the weights, so that they never wait for a box,
// and three warps write the zeros of idle tiles.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/gather_product.cuh"
#include "cuda/grouped/gemm/wide/gather_sums.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (2 + kConsumers) * kThreads;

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
#pragma unroll 1
    for (int part = 0; part < plan.parts; ++part) {
#pragma unroll 1
      for (int tap = 0; tap < t.chunk_taps; ++tap, boxes.Filled(), boxes.Next()) {
        const auto ref = [&](int row) { return sources[row].Ref(t, tap, row * kSlotBytes); };
        LoadPart(args, item.slice, part, ref, kGatherRows, boxes);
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
  ForEachItem(args, [&](const Item& item) {
    if (item.idle()) return;
    item.list.listed ? LoadListedRows(args, layout, item, boxes)
                     : LoadPatches(args, layout, item, boxes);
  });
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
    T* result =
        reinterpret_cast<T*>(static_cast<char*>(args.g.result) + slice.set * args.dst_set_bytes) +
        slice.first_channel + channel;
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

// Left operands take turns with two sets of registers: one is loaded while the other is multiplied.
template <typename T, int kColumns>
__device__ __forceinline__ void Multiply(const GatherArgs& args, const GatherLayout& layout) {
  using Sums = GatherSums<T, kColumns>;
  // Narrow products are short, so a set has two steps of them.
  constexpr int kM = Sums::kM, kSteps = 128 / kColumns;
  const GatherPlan& plan = args.plan;
  const int lane = threadIdx.x % 32;
  // A tile of weights is in use until the products after its own have started.
  Pipeline boxes(layout.boxes), weights(layout.weights), used_weights(layout.weights);
  const auto bits_of = [&](int row) {
    return args.p.labelled() ? Shared<uint32_t>(boxes.buffer() + layout.bits)[row] : ~0u;
  };
  ForEachItem(args, [&](const Item& item) {
    if (item.idle()) return;
    const Slice& slice = item.slice;
    const bool listed = item.list.listed;
    const int taps = listed ? 1 : plan.tiling.chunk_taps;
    const int stages = plan.stages() * (listed ? plan.tiling.chunk_taps : 1);
    int offsets[kM];
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      const int row = Sums::WarpRow(m) + lane % 16;
      offsets[m] =
          (listed ? row * kSlotBytes : args.row_coords[row].offset) + lane / 16 * kVectorBytes;
    }
    Sums sums(args, slice);
    FenceAccumulators(sums.values);
    uint32_t a[2][kSteps][kM][4];
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      if (stage > 0) boxes.Release(), boxes.Next();
      boxes.AwaitFull();
      uint32_t bits[kM];
#pragma unroll
      for (int m = 0; m < kM; ++m) bits[m] = bits_of(Sums::WarpRow(m) + lane % 16);
#pragma unroll 1
      for (int tap = 0; tap < taps; ++tap, weights.Next()) {
        int at[kM];
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          const int slot = boxes.buffer() + offsets[m] + plan.tiling.tap_offsets[tap];
          at[m] = OrZeros(plan.src.Swizzled(slot), bits[m] >> tap & 1);
        }
        weights.AwaitFull();
        const uint64_t b = KMajorDescriptor(weights.buffer(), kColumns);
#pragma unroll
        for (int group = 0; group < kPlaneVectors / 2 / kSteps; ++group) {
          WgmmaWait<1>();
#pragma unroll
          for (int i = 0; i < kSteps * kM; ++i) {
            const int step = group * kSteps + i / kM;
            LoadOperand<T>(a[group % 2][i / kM][i % kM], at[i % kM] ^ 2 * step * kVectorBytes);
          }
          WgmmaFence();
#pragma unroll
          for (int i = 0; i < kSteps * kM; ++i) {
            const int step = group * kSteps + i / kM;
            Wgmma<T, false>(sums.values[i % kM], a[group % 2][i / kM][i % kM], b + 2 * step * kColumns);
          }
          WgmmaCommit();
          if (group == 1 && stage + tap > 0) used_weights.ReleaseByWarp(), used_weights.Next();
        }
      }
    }
    int pixels[Sums::kRows];
    uint32_t live = 0;
#pragma unroll
    for (int r = 0; r < Sums::kRows; ++r) {
      pixels[r] = Shared<PixelRef>(boxes.buffer() + layout.rows)[Sums::Row(r)].pixel;
      live |= uint32_t{(bits_of(Sums::Row(r)) & kLiveBit) != 0} << r;
    }
    boxes.Release(), boxes.Next();
    WgmmaWait<0>();
    FenceAccumulators(sums.values);
    used_weights.ReleaseByWarp(), used_weights.Next();
    if constexpr (std::is_same_v<T, int8_t>) {
      sums.StoreQuantized(args, slice, pixels);
    } else {
      sums.Store(args, slice, pixels, live);
    }
  });
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    GatherKernel(const __grid_constant__ GatherArgs args,
                 const __grid_constant__ GatherLayout layout) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x < kThreads) ClearZeros();
    if (threadIdx.x == 0)
      Pipeline::Start(layout.boxes, Pipeline::kByThreads),
          Pipeline::Start(layout.weights, Pipeline::kInBulk);
    __syncthreads();
    const int warpgroup = Warpgroup();
    if (warpgroup == 0) {
      ReleaseRegistersAbove<72>();
      LoadBoxes(args, layout);
    } else if (warpgroup == 1) {
      ReleaseRegistersAbove<40>();
      if (threadIdx.x == kThreads) LoadWeights(args, layout);
      if (threadIdx.x >= kThreads + 32 && args.p.has_pad_label) ClearIdleTiles<T, kColumns>(args);
    } else {
      ClaimRegistersUpTo<200>();
      Multiply<T, kColumns>(args, layout);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGather(const GatherArgs& args, const GatherLayout& layout, const Gpu& gpu,
                             cudaStream_t stream) {
  const auto launch = [&](auto zero) {
    using T = decltype(zero);
    const auto kernel =
        args.plan.shape.columns() == 64 ? GatherKernel<T, 64> : GatherKernel<T, 128>;
    RR_RETURN_IF_ERROR(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    const int items = args.p.sets * args.plan.tiles * args.plan.slices;
    return Enqueue(kernel, Min(items, gpu.multiprocessors), kBlockThreads, layout.size, stream,
                   args, layout);
  };
  return args.p.type == ValueType::kI8 ? launch(int8_t{}) : WithTunedType(args.p.type, launch);
}

}  // namespace rrconv::wide
