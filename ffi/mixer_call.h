// The custom calls of a token mixer, on packed rows and on a pool of states. docs/formats.md
// describes their formats.
//
// Each reader throws std::invalid_argument unless the buffers and attributes agree with each other,
// so that a kernel given the result stays inside them.
#pragma once

#include "core/mixer.h"
#include "ffi/named_buffers.h"

namespace rrconv {

// The caller may read `own_attributes` more.
PackedMixer ReadPackedMixer(Args args, Rets rets, const ffi::Dictionary& attributes,
                            size_t own_attributes = 0);

// The caller reads the attribute `family`.
Update ReadUpdate(Args args, Rets rets, const ffi::Dictionary& attributes);

}  // namespace rrconv
