// The custom call of a step of a statistic. docs/formats.md describes its format.
#pragma once

#include "core/statistics.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

// Throws std::invalid_argument if there is none.
Step StepNamed(std::string_view name);

// What a launch is counted as.
const char* DirectionOf(const Statistic& call);

// Throws std::invalid_argument unless the buffers and attributes agree with each other, so that a
// kernel given the result stays inside them.
Statistic ReadStatistic(xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                        const xla::ffi::Dictionary& attributes, std::string_view& family);

}  // namespace rrconv
