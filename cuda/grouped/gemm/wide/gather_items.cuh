// The order of work in the forward pass and the input gradient. A block takes every gridDim.x-th
// *item*, which is a slice of a tile, and goes through it in stages.
//
// The items of a last wave that is at most half full are split, as in split.cuh. A block then gets
// a *share* of one item's parts, which it takes before its whole items.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

constexpr uint32_t kLastStage = 1u << kMaxChunkTaps;

struct Item {
  Slice slice;
  WorkList list;
  int first;  // the tile's first entry of the list
  bool is_share = false;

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

// All that the consumers need to know of a stage, so that they work out nothing themselves.
struct alignas(16) StageHeader {
  // A Slice would be copied byte by byte, and the consumers need only these of it.
  int set, number, first_channel, channels;
  uint32_t word;  // the stage's taps, with kLastStage if it ends the item; 0 after the last item
  int steps;      // of a tap
  int is_share;

  __device__ __forceinline__ void Write(const Item& item, uint32_t stage_word, int stage_steps) {
    const Slice& slice = item.slice;
    *reinterpret_cast<int4*>(this) = {slice.set, slice.number, slice.first_channel, slice.channels};
    word = stage_word, steps = stage_steps, is_share = item.is_share;
  }
  __device__ __forceinline__ Slice slice(const GatherPlan& plan) const {
    Slice slice(plan, plan.shape, set, number);
    slice.first_channel = first_channel, slice.channels = channels;
    return slice;
  }
};
static_assert(sizeof(StageHeader) == kStageHeaderBytes);

__device__ __forceinline__ int CountItems(const GatherArgs& args) {
  return args.p.sets * args.plan.tiles * args.plan.slices;
}

__device__ __forceinline__ Item FindItem(const GatherArgs& args, int index) {
  const GatherPlan& plan = args.plan;
  int set = index;
  // Stride phases differ in their taps, so each round turns the slices on by one. Otherwise a
  // block could get the longest every time.
  int number = plan.slices.DivMod(set);
  number += (index - number) / gridDim.x;
  const int tile = plan.tiles.DivMod(set);
  const Slice slice(plan, plan.shape, set, plan.slices.DivMod(number));
  const WorkList list(args.masks, plan.tiling, slice.mask_set);
  return {slice, list, tile * (list.listed ? kGatherRows : plan.tiling.tile_patches)};
}

// A block's part in the last wave. It lies in shared memory.
struct Share {
  int skipped = INT_MAX;  // the item that it would otherwise have taken whole
  int item = -1;          // the one that it has a share of
  int first_part = 0, end_part = 0;
  int piece = 0, number = 0, splits = 1;

  Share() = default;
  // Only the device knows where the busy items end. Other stride phases may have some more. The
  // producers of listed rows have no registers for a share.
  __device__ __forceinline__ explicit Share(const GatherArgs& args) {
    const GatherPlan& plan = args.plan;
    const int last_set = args.p.sets - 1, blocks = gridDim.x, block = blockIdx.x;
    const WorkList list(args.masks, plan.tiling, last_set * plan.tiling.stride_phases);
    if (list.listed) return;
    const int tiles = CeilDiv(list.busy, plan.tiling.tile_patches);
    const int busy = (last_set * plan.tiles + tiles) * plan.slices, left = busy % blocks;
    splits = Min(plan.splits, blocks / Max(left, 1));
    if (splits == 1 || block >= left * splits) return;
    piece = block / splits, number = block % splits;
    skipped = block < left ? busy - left + block : INT_MAX;
    item = busy - left + piece;
    first_part = number * plan.parts / splits, end_part = (number + 1) * plan.parts / splits;
  }
};
static_assert(sizeof(Share) <= kShareBytes);

template <bool kSplits>
__device__ __forceinline__ decltype(auto) ShareOf(const GatherLayout& layout) {
  if constexpr (kSplits) {
    return *Shared<Share>(layout.share);
  } else {
    return Share();
  }
}

template <typename Visit>
__device__ __forceinline__ void ForEachBusyItem(const GatherArgs& args, const Share& share,
                                                Visit visit) {
  int index = blockIdx.x - (share.item < 0 ? 0 : gridDim.x);
#pragma unroll 1
  for (; index < CountItems(args); index += gridDim.x) {
    if (index == share.skipped) continue;
    const bool is_share = share.item >= 0 && index < 0;
    Item item = FindItem(args, is_share ? share.item : index);
    item.is_share = is_share;
    if (!item.idle()) visit(item);
  }
}

// Calls `visit(part, first tap, word)` for each stage of a chunk. Listed rows make a stage of each
// tap. Taps that only pad the window are left out.
template <typename Visit>
__device__ __forceinline__ void ForEachStage(const GatherArgs& args, const Boxes& boxes,
                                             const Share& share, const Item& item, int chunk,
                                             Visit visit) {
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const uint32_t existing = __ldg(args.chunk_taps + item.slice.stride_phase * t.chunks + chunk);
  const int end = item.is_share ? share.end_part : int{plan.parts};
#pragma unroll 1
  for (int part = item.is_share ? share.first_part : 0; part < end; ++part) {
#pragma unroll 1
    for (uint32_t left = existing; left != 0;) {
      const int tap = __ffs(left) - 1;
      const uint32_t taps = item.list.listed ? 1u << tap : left & boxes.runs[tap].taps;
      left ^= taps;
      const bool is_last = left == 0 && part == end - 1 && chunk == t.chunks - 1;
      visit(part, tap, is_last ? taps | kLastStage : taps);
    }
  }
}

}  // namespace rrconv::wide
