#include "cuda/common/launch.h"

#include <set>

namespace rrconv {
namespace {

// The limit is the device's and not one launch's, since other threads launch the same kernel.
cudaError_t AllowAllSharedMemory(const void* kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  int device, most;
  RR_RETURN_IF_ERROR(cudaGetDevice(&device));
  if (allowed.count({device, kernel})) return cudaSuccess;
  cudaFuncAttributes attributes;
  RR_RETURN_IF_ERROR(cudaFuncGetAttributes(&attributes, kernel));
  RR_RETURN_IF_ERROR(
      cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          most - attributes.sharedSizeBytes));
  allowed.emplace(device, kernel);
  return cudaSuccess;
}

}  // namespace

// Programmatic dependent launch does not pay: in a CUDA graph, kernels follow each other within
// half a microsecond already, and the next one's waiting blocks slow the running ones.
cudaError_t LaunchKernel(const void* kernel, int64_t blocks, int threads, size_t shared_bytes,
                         cudaStream_t stream, const void** parameters) {
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  RR_RETURN_IF_ERROR(AllowAllSharedMemory(kernel));
  return cudaLaunchKernel(kernel, blocks, threads, const_cast<void**>(parameters), shared_bytes,
                          stream);
}

}  // namespace rrconv
