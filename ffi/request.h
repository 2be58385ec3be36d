// What XLA hands a handler, checked and put in the kernels' terms.
#pragma once

#include <string>
#include <vector>

#include "ffi/named_buffers.h"
#include "ffi/roles.h"

namespace rrconv {

// All that stays the same from one execution of a custom call to the next.
struct Request {
  Problem problem;
  std::vector<const Role*> roles;  // of the operands and then the results
  std::string direction, family;   // the attributes
};

// Throws std::invalid_argument if the call is malformed.
Request ReadRequest(Args args, Rets rets, const ffi::Dictionary& attributes);

// The device, the buffers' types and all attributes but floats, as bytes, for a call of any target.
// It is much quicker than ReadRequest.
std::string CallKey(int device, Args args, Rets rets, const ffi::Dictionary& attributes);

// Throws std::invalid_argument if a buffer lacks the alignment.
Buffers ReadBuffers(const Request& request, Args args, Rets rets, size_t alignment);

}  // namespace rrconv
