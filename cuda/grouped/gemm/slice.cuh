// The columns of a block of the forward pass or the input gradient.
#pragma once

#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/transfer.cuh"

namespace rrconv::gemm {

struct Slice {
  int set, number;
  int run, within;             // the run of supergroups, and the slice within a supergroup
  int stride_phase, mask_set;  // the second indexes `LabelMasks`
  int first_channel, channels;

  __device__ __forceinline__ Slice(const GatherPlan& plan, GatherShape shape, int set, int number)
      : set(set), number(number), run(number) {
    within = plan.supergroup_slices.DivMod(run);
    stride_phase = plan.tiling.stride_phases.DivMod(run);
    mask_set = set * plan.tiling.stride_phases + stride_phase;
    const int run_channels = shape.supergroups * plan.merge.dst, skipped = within * shape.columns();
    first_channel = run * run_channels + skipped;
    channels = min(min(shape.columns(), run_channels - skipped), plan.channels - first_channel);
  }

  __device__ __forceinline__ ThreadVector ThreadsVector(const GatherPlan& plan) const {
    return ThreadVector(plan.dst, run, within * plan.dst.per_slot * kVectorBytes);
  }

  // The entry of a bias or a scale for a column; `otherwise` if the column does not exist.
  template <typename V>
  __device__ __forceinline__ V Read(const Problem& p, const void* values, BatchSteps steps,
                                    int column, V otherwise) const {
    const V* mine = static_cast<const V*>(values) + steps(set, 0) * p.result_channels();
    return column < channels ? mine[first_channel + column] : otherwise;
  }
};

}  // namespace rrconv::gemm
