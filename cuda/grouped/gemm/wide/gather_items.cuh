// The order of work in the forward pass and the input gradient. A block takes every gridDim.x-th
// *item*, which is a slice of a tile, and goes through it in stages.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

constexpr uint32_t kLastStage = 1u << kMaxChunkTaps;

// All that the consumers need to know of a stage, so that they work out nothing themselves.
struct alignas(16) StageHeader {
  // A Slice would be copied byte by byte, and the consumers need only these of it.
  int set, number, first_channel, channels;
  uint32_t word;  // the stage's taps, with kLastStage if it ends the item; 0 after the last item
  int steps;      // of a tap

  __device__ __forceinline__ void Write(const Slice& slice, uint32_t stage_word, int stage_steps) {
    *reinterpret_cast<int4*>(this) = {slice.set, slice.number, slice.first_channel, slice.channels};
    word = stage_word, steps = stage_steps;
  }
  __device__ __forceinline__ Slice slice(const GatherPlan& plan) const {
    Slice slice(plan, plan.shape, set, number);
    slice.first_channel = first_channel, slice.channels = channels;
    return slice;
  }
};
static_assert(sizeof(StageHeader) == kStageHeaderBytes);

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

template <typename Visit>
__device__ __forceinline__ void ForEachBusyItem(const GatherArgs& args, Visit visit) {
#pragma unroll 1
  for (int index = blockIdx.x; index < CountItems(args); index += gridDim.x) {
    if (const Item item = FindItem(args, index); !item.idle()) visit(item);
  }
}

// Calls `visit(part, first tap, word)` for each stage of a chunk. Listed rows make a stage of each
// tap. Taps that only pad the window are left out.
template <typename Visit>
__device__ __forceinline__ void ForEachStage(const GatherArgs& args, const Boxes& boxes,
                                             const Item& item, int chunk, Visit visit) {
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const uint32_t existing = __ldg(args.chunk_taps + item.slice.stride_phase * t.chunks + chunk);
#pragma unroll 1
  for (int part = 0; part < plan.parts; ++part) {
#pragma unroll 1
    for (uint32_t left = existing; left != 0;) {
      const int tap = __ffs(left) - 1;
      const uint32_t taps = item.list.listed ? 1u << tap : left & boxes.runs[tap].taps;
      left ^= taps;
      const bool is_last = left == 0 && part == plan.parts - 1 && chunk == t.chunks - 1;
      visit(part, tap, is_last ? taps | kLastStage : taps);
    }
  }
}

}  // namespace rrconv::wide
