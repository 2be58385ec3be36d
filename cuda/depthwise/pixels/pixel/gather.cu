#include "cuda/depthwise/pixels/pixel/kernel.cuh"

namespace rrconv::pixel {

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueTiles<Mode::kGather, Mode::kNormalizedGather>(plan, stream);
}

}  // namespace rrconv::pixel
