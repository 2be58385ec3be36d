// The stem family's backward pass through a 2x2 maximum.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/grouped/stem/pool_sums.cuh"

namespace rrconv::stem {
namespace {

template <typename T, int kSide, int kChannels>
__global__ void __launch_bounds__(32, PoolBackwardPlan::kBlocksPerSm)
    PoolBackwardKernel(const __grid_constant__ PoolBackwardPlan plan) {
  using OfKernel = KernelSums<T, kSide, kChannels>;
  using OfInputs = InputSums<T, kSide, kChannels>;
  __shared__ typename OfKernel::Inputs inputs;
  __shared__ __align__(8) typename OfInputs::Shares shares;
  constexpr int kHalo = OfKernel::kWindow.halo();
  const Problem& p = plan.p;
  int set = blockIdx.x;
  const int split = plan.splits.DivMod(set);
  OfKernel of_kernel;
  OfInputs of_inputs(plan, set);
#pragma unroll 1
  for (int index = split; index < plan.tracks_per_set; index += plan.splits) {
    const Track track(plan, index);
    PooledRow<T> pooled(plan, set, track, track.top);
    typename OfKernel::NewInputs fresh(plan, set, track, track.top);
#pragma unroll 1
    for (int row = track.top; row < track.end; ++row) {
      const Cotangents dz = pooled.Gated(p);
      __syncwarp();
      fresh.PushInto(inputs);
      __syncwarp();
      if (row + 1 < track.end) {
        pooled = {plan, set, track, row + 1};
        fresh = {plan, set, track, row + 1};
      }
      if (plan.b.dx != nullptr) {
        of_inputs.Add(plan, set, track, row, 0, dz, shares);
        of_inputs.Add(plan, set, track, row, 1, dz, shares);
      }
      if (row >= track.top + kHalo) of_kernel.Add(dz.Transposed(kHalo), inputs);
    }
  }
  float* partials = static_cast<float*>(plan.b.scratch) + blockIdx.x * plan.partial_size();
  if (of_kernel.Store(p, partials)) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchPoolBackward(const PoolBackwardPlan& plan, cudaStream_t stream) {
  return WithIndex(kPoolWindows, plan.window, [&](auto index) {
    return EnqueueHalves(plan, 32, stream, [](auto zero) {
      constexpr PoolWindow kWindow = kPoolWindows[decltype(index)::value];
      return PoolBackwardKernel<decltype(zero), kWindow.side, kWindow.channels>;
    });
  });
}

}  // namespace rrconv::stem
