// What XLA hands a handler, checked and put in the kernels' terms.
#pragma once

#include <string>
#include <vector>

#include "core/problem.h"
#include "ffi/roles.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

// All that stays the same from one execution of a custom call to the next.
struct Request {
  Problem problem;
  std::vector<const Role*> roles;  // of the operands and then the results
  std::string direction, family;   // the attributes
};

// Throws std::invalid_argument if the call is malformed.
Request ReadRequest(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                    const xla::ffi::Dictionary& attributes);

// Bytes that differ between any two calls of which one is well formed, unless their Requests and
// devices are equal. It is much quicker than ReadRequest.
std::string CallKey(int device, xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                    const xla::ffi::Dictionary& attributes);

// Throws std::invalid_argument if a buffer lacks the alignment.
Buffers ReadBuffers(const Request& request, xla::ffi::RemainingArgs args,
                    xla::ffi::RemainingRets rets, size_t alignment);

}  // namespace rrconv
