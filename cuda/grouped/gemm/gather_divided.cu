#include "cuda/grouped/gemm/gather.cuh"

namespace rrconv::gemm {

template cudaError_t LaunchGather<__half, true, true>(const GatherArgs&, cudaStream_t);
template cudaError_t LaunchGather<__nv_bfloat16, true, true>(const GatherArgs&, cudaStream_t);
template cudaError_t LaunchGather<float, true, true>(const GatherArgs&, cudaStream_t);
template cudaError_t LaunchGather<float, false, true>(const GatherArgs&, cudaStream_t);

}  // namespace rrconv::gemm
