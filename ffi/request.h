// What XLA hands a handler, checked and put in the kernels' terms.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/problem.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

struct Request {
  Problem problem;
  Buffers buffers;
  std::string direction, family;  // the attributes
};

// Throws std::invalid_argument if the call is malformed, or a buffer lacks the alignment.
Request ReadRequest(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                    const xla::ffi::Dictionary& attributes, size_t alignment);

using Refusals = std::vector<std::pair<const char*, const char*>>;
std::string NoKernelMessage(const char* platform, const Refusals& refusals);

}  // namespace rrconv
