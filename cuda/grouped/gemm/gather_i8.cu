#include "cuda/grouped/gemm/gather.cuh"

namespace rrconv::gemm {

template cudaError_t LaunchGather<int8_t, true>(const GatherArgs&, cudaStream_t);

}  // namespace rrconv::gemm
