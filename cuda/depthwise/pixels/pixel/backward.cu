#include "cuda/depthwise/pixels/pixel/kernel.cuh"

namespace rrconv::pixel {

cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream) {
  return EnqueueTiles<Mode::kKernelGrad, Mode::kBackward, Mode::kQuotientBackward>(plan, stream);
}

}  // namespace rrconv::pixel
