#include "cuda/grouped/gemm/gather.cuh"

namespace rrconv::gemm {

template cudaError_t LaunchGather<__nv_bfloat16, true>(const GatherArgs&, cudaStream_t);

}  // namespace rrconv::gemm
