// The custom call of a step of a statistic. docs/formats.md describes its format.
#pragma once

#include "core/statistics.h"
#include "ffi/named_buffers.h"

namespace rrconv {

// Throws std::invalid_argument if there is none.
Step StepNamed(std::string_view name);

// What a launch is counted as.
const char* DirectionOf(const Statistic& call);

// Throws std::invalid_argument unless the buffers and attributes agree with each other, so that a
// kernel given the result stays inside them. The caller reads the attribute `family`.
Statistic ReadStatistic(Args args, Rets rets, const ffi::Dictionary& attributes);

}  // namespace rrconv
