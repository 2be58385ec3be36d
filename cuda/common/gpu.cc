#include "cuda/common/gpu.h"

#include <stdexcept>
#include <string>

namespace rrconv {
namespace {

#ifdef RRCONV_HAS_SM90A
constexpr bool kHasSm90a = true;
#else
constexpr bool kHasSm90a = false;
#endif

}  // namespace

const Gpu kH100 = {"H100", 90, 132, 2048, 228 << 10, 227 << 10, kHasSm90a};

const std::vector<Gpu>& KnownGpus() {
  static const std::vector<Gpu> gpus = {
      {"A100", 80, 108, 2048, 164 << 10, 163 << 10, false},
      {"L4", 89, 58, 1536, 100 << 10, 99 << 10, false},
      kH100,
      {"B200", 100, 148, 2048, 228 << 10, 227 << 10, false},
      {"RTX 5090", 120, 170, 1536, 100 << 10, 99 << 10, false},
  };
  return gpus;
}

Gpu QueryGpu(int ordinal) {
  const auto get = [&](cudaDeviceAttr attribute) {
    int value;
    if (const cudaError_t error = cudaDeviceGetAttribute(&value, attribute, ordinal)) {
      throw std::runtime_error(std::string("cannot query the GPU: ") + cudaGetErrorString(error));
    }
    return value;
  };
  const int architecture =
      10 * get(cudaDevAttrComputeCapabilityMajor) + get(cudaDevAttrComputeCapabilityMinor);
  return {"this GPU",
          architecture,
          get(cudaDevAttrMultiProcessorCount),
          get(cudaDevAttrMaxThreadsPerMultiProcessor),
          get(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          architecture == 90 && kHasSm90a};
}

}  // namespace rrconv
