// What none of the depthwise families can run.
#pragma once

#include "cuda/common/gather.h"

namespace rrconv {

// The reason, or null.
inline const char* DepthwiseLimits(const Problem& p, bool has_float64 = false) {
  if (!p.depthwise()) return "needs one input and one output channel per group";
  if (p.type == ValueType::kF64 && !has_float64) return "has no float64 kernels";
  if (p.type == ValueType::kI8) return "has no int8 kernels";
  if (p.pooled()) return "has no pooling";
  // Threads are numbered with 32-bit integers. Element offsets are 64 bits wide.
  constexpr int64_t kMaxPixels = int64_t{1} << 30;
  if (p.in_pixels() > kMaxPixels / p.batch() || p.out_pixels() > kMaxPixels / p.batch()) {
    return "takes at most 2^30 pixels in a batch";
  }
  return nullptr;
}

}  // namespace rrconv
