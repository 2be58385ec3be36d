// The producers of the forward pass and the input gradient.
#pragma once

#include "cuda/grouped/gemm/wide/gather_items.cuh"
#include "cuda/grouped/gemm/wide/pieces.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"

namespace rrconv::wide {

// The first warpgroup, which fills the boxes' buffers.
class BoxLoader {
 public:
  __device__ __forceinline__ BoxLoader(const GatherArgs& args, const GatherLayout& layout,
                                       const Boxes& boxes, const TensorMap& source)
      : args_(args), layout_(layout), boxes_(boxes), source_(source), buffers_(layout.boxes) {}

  template <bool kSplits>
  __device__ __forceinline__ void Run() {
    // A loop for each kind keeps the other's constants out of its few registers.
    const auto end = [&] {
      buffers_.AwaitEmpty();
      if (threadIdx.x == 0) Header().word = 0;
    };
    if (ListsRows(args_.masks, args_.plan.tiling)) {
      ForEachBusyItem(args_, Share(), [&](const Item& item) { LoadListedRows(item); });
      end(), buffers_.FilledAfterCopies(), AwaitCopies();
    } else {
      const RelativeCoord coords[kOwnRows] = {args_.row_coords[threadIdx.x],
                                              args_.row_coords[kThreads + threadIdx.x]};
      const Share& share = ShareOf<kSplits>(layout_);
      ForEachBusyItem(args_, share, [&](const Item& item) { LoadPatches(share, item, coords); });
      end(), buffers_.Filled();
    }
  }

 private:
  static constexpr int kOwnRows = kGatherRows / kThreads;

  __device__ __forceinline__ StageHeader& Header() const {
    return *Shared<StageHeader>(buffers_.buffer() + layout_.header);
  }

  __device__ __forceinline__ void Describe(const Item& item, const RowEntry (&rows)[kOwnRows],
                                           int part, uint32_t word) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Shared<RowEntry>(buffers_.buffer() + layout_.rows)[i * kThreads + threadIdx.x] = rows[i];
    }
    if (threadIdx.x == 0) Header().Write(item, word, StepsOfPart(args_.plan, part));
  }

  __device__ __forceinline__ void LoadPatches(const Share& share, const Item& item,
                                              const RelativeCoord (&coords)[kOwnRows]) {
    const GatherPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const WarpPatches patches(item.NthPatch(t, threadIdx.x % 32));
    const PatchRow own[kOwnRows] = {PatchRow(t, threadIdx.x, coords[0], patches),
                                    PatchRow(t, kThreads + threadIdx.x, coords[1], patches)};
    // A warp starts its copies one after another, so they are dealt out to all four.
    const int index = threadIdx.x % 32 * kWarps + threadIdx.x / 32;
    const Piece piece = Piece::OfSource(t, boxes_, index, patches);
#pragma unroll 1
    for (int chunk = 0; chunk < t.chunks; ++chunk) {
      const RowEntry rows[kOwnRows] = {own[0].Entry(args_.p, item.Bits(args_, chunk)),
                                       own[1].Entry(args_.p, item.Bits(args_, chunk))};
      const Piece first = piece.Shifted(Grid::Source(t, Chunk(t, chunk), 1).shift);
      ForEachStage(args_, boxes_, share, item, chunk, [&](int part, int tap, uint32_t word) {
        buffers_.AwaitEmpty();
        if (index < t.tile_patches * boxes_.pieces) {
          first.Shifted(boxes_.runs[tap].shift)
              .Copy(source_, item.slice.set,
                    item.slice.run * plan.src.supergroup_bytes + part * kSlotBytes,
                    buffers_.buffer(), buffers_.full());
        }
        Describe(item, rows, part, word);
        buffers_.Filled(threadIdx.x == 0 ? t.box_bytes() : 0);
        buffers_.Next();
      });
    }
  }

  // A stage's one tap reads the box as a first tap does.
  __device__ __forceinline__ void LoadListedRows(const Item& item) {
    constexpr int kOwnSlots = kGatherRows / kSlotsAtOnce;
    const GatherPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const char* values =
        static_cast<const char*>(args_.g.src.values) + item.slice.set * args_.src_set_bytes;
    const int begin = item.slice.run * plan.src.supergroup_bytes;
    RowSource* sources = Shared<RowSource>(layout_.sources);
#pragma unroll 1
    for (int chunk = 0; chunk < t.chunks; ++chunk) {
      const Grid grid = Grid::Source(t, Chunk(t, chunk), args_.g.src.value_steps.per_image);
      RowEntry rows[kOwnRows];
      RowSource own[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const ListedRow row = item.NthRow(t, i * kThreads + threadIdx.x);
        own[i] = row.Source(t, grid, item.Bits(args_, chunk));
        rows[i] = {row.Pixel(t, 1), own[i].bits | 1};
      }
      SyncProducers();
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) sources[i * kThreads + threadIdx.x] = own[i];
      SyncProducers();
      // The products keep shared memory busy, so a table read there for each copy would be slow.
      RowSource copied[kOwnSlots];
#pragma unroll
      for (int i = 0; i < kOwnSlots; ++i) {
        copied[i] = sources[threadIdx.x / kPlaneVectors + i * kSlotsAtOnce];
      }
      ForEachStage(args_, boxes_, Share(), item, chunk, [&](int part, int tap, uint32_t word) {
        buffers_.AwaitEmpty();
        LoadPlanes<1, kOwnSlots>(
            plan.src, values, begin + part * kSlotBytes, begin + plan.src.supergroup_bytes,
            [&](int, int i) { return copied[i].Pixel(t, tap); }, kGatherRows, buffers_.buffer());
        Describe(item, rows, part, (word & kLastStage) | 1);
        buffers_.FilledAfterCopies();
        buffers_.Next();
      });
    }
  }

  const GatherArgs& args_;
  const GatherLayout& layout_;
  const Boxes& boxes_;
  const TensorMap& source_;
  Pipeline buffers_;
};

// One warp calls this.
template <bool kSplits>
__device__ __forceinline__ void LoadWeights(const GatherArgs& args, const GatherLayout& layout,
                                            const Boxes& boxes) {
  const GatherPlan& plan = args.plan;
  const int bytes = layout.weights.bytes;
  const Share& share = ShareOf<kSplits>(layout);
  Pipeline weights(layout.weights);
  ForEachBusyItem(args, share, [&](const Item& item) {
    const Slice& slice = item.slice;
    const char* first =
        args.weights + (args.p.steps.kernel(slice.set, 0) * plan.slices + slice.number) *
                           plan.slice_weight_bytes();
#pragma unroll 1
    for (int chunk = 0; chunk < plan.tiling.chunks; ++chunk) {
      ForEachStage(args, boxes, share, item, chunk, [&](int part, int, uint32_t word) {
        const char* tiles = Advance(first, chunk * plan.parts + part, plan.weight_bytes);
        const int used = bytes / kPlaneSteps * StepsOfPart(plan, part);
#pragma unroll 1
        for (uint32_t taps = word & ~kLastStage; taps != 0; taps &= taps - 1, weights.Next()) {
          if (threadIdx.x % 32 == 0) {
            weights.AwaitEmpty();
            weights.Filled(used);
            CopyBulk(weights.buffer(), tiles + (__ffs(taps) - 1) * bytes, used, weights.full());
          }
        }
      });
    }
  });
}

// Writes the zeros of the block's idle items, in the result and in any kept sums. Any warp may call
// this once it has nothing else to do, and then takes 32 rows at a time from a shared counter. A
// lane finds one row, and a lane for each of its vectors clears it.
template <typename T, int kColumns>
__device__ __forceinline__ void ClearIdleTiles(const GatherArgs& args, const GatherLayout& layout) {
  const Tiling& t = args.plan.tiling;
  constexpr int kWidth = kVectorBytes / sizeof(T), kLanes = kColumns / kWidth;
  constexpr int kShares = kGatherRows / 32;
  const int lane = FreshThreadIndex() % 32, channel = lane % kLanes * kWidth;
  int* taken = Shared<int>(layout.cleared);
#pragma unroll 1
  while (t.sorts) {
    const int share = __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(taken, 1) : 0, 0);
    const int index = share / kShares * gridDim.x + blockIdx.x, row = share % kShares * 32 + lane;
    if (index >= CountItems(args)) return;
    const Item item = FindItem(args, index);
    if (!item.idle()) {
      if (lane == 0) atomicMax(taken, RoundUp(share + 1, kShares));
      continue;
    }
    int mine;
    if (item.list.listed) {
      mine = item.NthRow(t, row).Pixel(t, 1);
    } else {
      const RelativeCoord entry = args.row_coords[row];
      mine = Grid::Destination(t, 1).Pixel(item.NthPatch(t, entry.patch).dst, entry.at);
    }
#pragma unroll 1
    for (int kept = 0; kept <= args.p.keeps_sums; ++kept) {
      T* first = item.slice.In<T>(args, kept ? args.b.sums : args.g.result) + channel;
#pragma unroll 4
      for (int i = lane / kLanes; i < 32; i += 32 / kLanes) {
        const int pixel = __shfl_sync(kAllLanes, mine, i);
        Packed<T, kWidth>{}.StoreIf(pixel >= 0 && channel < item.slice.channels,
                                    Advance(first, pixel, args.plan.dst.pixel_bytes));
      }
    }
  }
}

}  // namespace rrconv::wide
