#include "cuda/depthwise/stencil/kernel.cuh"

namespace rrconv::stencil {

cudaError_t LaunchColour(const Plan& plan, cudaStream_t stream) {
  return EnqueueTracks<3, RR_STENCIL_COLOUR_WIDTHS>(plan, stream);
}

}  // namespace rrconv::stencil
