// The XLA FFI handler behind every CUDA convolution.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(RrconvCudaHandler);

namespace rrconv {

// How often the handler has launched each (family, direction). A launch that XLA records in a
// command buffer counts once, however often it is replayed.
using LaunchCounts = std::map<std::pair<std::string, std::string>, int64_t>;
LaunchCounts CountedLaunches();

}  // namespace rrconv
