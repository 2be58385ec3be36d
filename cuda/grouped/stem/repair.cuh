// The second stage of the stem family's kernel gradients.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/element.cuh"
#include "cuda/common/reduce.h"
#include "cuda/grouped/stem/gradients.h"

namespace rrconv::stem {

// A zero times an infinity is a NaN that does not belong in the sum, so each is computed again.
template <typename T, typename Cotangent>
__global__ void __launch_bounds__(kThreads) RepairKernel(Problem p, Buffers b, Gather g) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.sets * p.kernel_size()) return;
  const float sum = p.wide_gradients ? static_cast<float*>(b.dkernel)[index]
                                     : float(static_cast<T*>(b.dkernel)[index]);
  if (!isnan(sum)) return;
  int64_t set = index;
  const int weight = DivMod(set, p.kernel_size());
  StoreGradient<T>(b.dkernel, index,
                   WeightGradient<T, Cotangent>(p, b, g, set, weight, 0, p.images * p.out_pixels()),
                   p.wide_gradients);
}

// From the partial sums in the scratch memory. Those of a backward pass include the bias.
template <typename T, typename Cotangent = StoredCotangent<T>>
cudaError_t FinishKernelGrad(const Problem& p, const Buffers& b, int64_t splits,
                             cudaStream_t stream) {
  const int biases = p.direction == Direction::kBackward ? p.out_per_group : 0;
  RR_RETURN_IF_ERROR(
      ReducePartials({p.gradient_type(), b.scratch, p.sets, splits, p.kernel_size(), biases},
                     b.dkernel, b.dbias, stream));
  return Enqueue(RepairKernel<T, Cotangent>, CeilDiv(p.sets * p.kernel_size(), kThreads), kThreads,
                 0, stream, p, b, Gather(p, b, false));
}

}  // namespace rrconv::stem
