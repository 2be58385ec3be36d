// Padding that holds copies of the input, read in place.
#pragma once

#include "cuda/common/index.h"

namespace rrconv {

// The position that stands at `i` of a padded axis, or -1 if none does. It folds only once.
RR_HOST_DEVICE int Unpadded(Padding mode, int i, int size) {
  if (InRange(i, size)) return i;
  if (mode == Padding::kZeros) return -1;
  if (mode == Padding::kEdge) return i < 0 ? 0 : size - 1;
  const int mirror = (i < 0 ? 0 : 2 * size - 2) + (mode == Padding::kSymmetric) * (i < 0 ? -1 : 1);
  const int copied = mode == Padding::kWrap ? i + (i < 0 ? size : -size) : mirror - i;
  return InRange(copied, size) ? copied : -1;
}

// Whether the destination is the convolution's input side, as in a fused backward pass.
inline bool GathersToInputs(const Problem& p) {
  return p.direction == Direction::kInputGrad || p.direction == Direction::kBackward;
}

// Why `Unpadded` does not give a problem's sources, or null.
inline const char* CopiedPaddingLimits(const Problem& p) {
  for (const Axis& a : {p.depth, p.height, p.width}) {
    if (a.mode == Padding::kZeros) continue;
    const int last = (a.out - 1) * a.stride + (a.taps - 1) * a.dilation - a.pad;
    if (a.pad >= a.in || last - a.in >= a.in - 1 || a.in > 1 << 29) {
      return "needs copied padding to be shorter than its axis";
    }
    // The transpose of a periodic convolution is periodic. That of a mirrored one is not mirrored.
    if (GathersToInputs(p) && (a.mode != Padding::kWrap || a.in != int64_t{a.out} * a.stride)) {
      return "has no input gradient through copied padding, unless it is periodic";
    }
  }
  return nullptr;
}

}  // namespace rrconv
