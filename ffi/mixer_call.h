// The custom call of a token mixer on packed rows. docs/formats.md describes its format.
#pragma once

#include "core/mixer.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

// Throws std::invalid_argument unless the buffers and attributes agree with each other, so that a
// kernel given the result stays inside them. The caller may read `own_attributes` more.
PackedMixer ReadPackedMixer(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                            const xla::ffi::Dictionary& attributes, size_t own_attributes = 0);

}  // namespace rrconv
