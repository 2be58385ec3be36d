// A kernel gradient's division of work among blocks and warps.
#pragma once

#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::gemm {

// What one of the blocks' warps computes. Neighbouring blocks are the splits of one job.
struct Job {
  int set, split, chunk, part, slice, first_bundle;
  int m_warp, n_warp, warp_bundle;

  __device__ __forceinline__ Job(const GradPlan& plan, int block, int warp) {
    set = block;
    split = plan.splits.Peel(set);
    slice = plan.slices.Peel(set);
    part = plan.parts.Peel(set);
    chunk = plan.chunks.Peel(set);
    first_bundle = plan.bundle_runs.Peel(set) * plan.block_bundles;
    warp_bundle = warp;
    n_warp = plan.n_warps.Peel(warp_bundle);
    m_warp = plan.m_warps.Peel(warp_bundle);
  }
};

}  // namespace rrconv::gemm
