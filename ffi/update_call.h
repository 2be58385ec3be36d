// The custom call that updates a pool of states. docs/formats.md describes its format.
#pragma once

#include <string_view>

#include "core/mixer.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

// Throws std::invalid_argument unless the buffers and attributes agree with each other, so that a
// kernel given the result stays inside them. `family` is set to the attribute of that name.
Update ReadUpdate(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                  const xla::ffi::Dictionary& attributes, std::string_view& family);

}  // namespace rrconv
