#include "cuda/depthwise/pixels/rolling/kernel.cuh"

namespace rrconv::rolling {

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueWalks<Mode::kGather, Mode::kNormalizedGather>(plan, stream);
}

}  // namespace rrconv::rolling
