// What none of the depthwise families can run.
#pragma once

#include "cuda/common/gather.h"

namespace rrconv {

// The reason, or null.
inline const char* DepthwiseLimits(const Problem& p, bool has_float64 = false) {
  if (!p.depthwise()) return "needs one input and one output channel per group";
  if (p.has_output) return "has no backward pass from the output";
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

// The scratch memory that a family may fill with what it learns from the labels: one activation,
// and half of the 64 MB that a call may take beyond that.
inline int64_t LabelScratchBudget(const Problem& p, const Gather& g) {
  return p.batch() * g.dst.pixels() * p.groups * SizeOf(p.type) + (32 << 20);
}

}  // namespace rrconv
