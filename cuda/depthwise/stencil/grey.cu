#include "cuda/depthwise/stencil/kernel.cuh"

namespace rrconv::stencil {

cudaError_t LaunchGrey(const Plan& plan, cudaStream_t stream) {
  return EnqueueTracks<1, RR_STENCIL_GREY_WIDTHS>(plan, stream);
}

}  // namespace rrconv::stencil
