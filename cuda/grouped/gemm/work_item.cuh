// A kernel gradient's division of work among blocks and warps.
#pragma once

#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::gemm {

// What one of the blocks' warps computes. Neighbouring blocks are the splits of one work item.
struct WorkItem {
  int set, split, chunk, part, slice, first_supergroup;
  int m_warp, n_warp, warp_supergroup;

  __device__ __forceinline__ WorkItem(const GradPlan& plan, int block, int warp) {
    set = block;
    split = plan.splits.DivMod(set);
    slice = plan.slices.DivMod(set);
    part = plan.parts.DivMod(set);
    chunk = plan.chunks.DivMod(set);
    first_supergroup = plan.supergroup_runs.DivMod(set) * plan.block_supergroups;
    warp_supergroup = warp;
    n_warp = plan.n_warps.DivMod(warp_supergroup);
    m_warp = plan.m_warps.DivMod(warp_supergroup);
  }
};

}  // namespace rrconv::gemm
