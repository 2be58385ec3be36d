// The FFI handlers behind the CUDA kernels.
#pragma once

#include "cuda/family.h"
#include "xla/ffi/api/c_api.h"

namespace rrconv {

struct HandlerStages {
  XLA_FFI_Handler *initialize, *execute;
};

extern const HandlerStages kConvolutionHandler, kMixerHandler, kUpdateHandler, kStatisticHandler;

// The attribute `family` is for tests. It is empty, or a family's name, or that and a known GPU to
// plan for, as in "gemm@L4". A name with a question mark runs as if the ranking had chosen it.
inline std::string_view FamilyName(std::string_view family) {
  return family.substr(0, family.find_first_of("@?"));
}

Ranking RankAsAsked(const Problem& problem, Gpu gpu, std::string_view family);

}  // namespace rrconv
