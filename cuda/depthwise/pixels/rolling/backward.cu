#include "cuda/depthwise/pixels/rolling/kernel.cuh"

namespace rrconv::rolling {

cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream) {
  return EnqueueWalks<Mode::kKernelGrad, Mode::kBackward, Mode::kQuotientBackward>(plan, stream);
}

}  // namespace rrconv::rolling
