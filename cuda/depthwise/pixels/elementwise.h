// What the stencil and pixel families, whose threads spread across pixels, have in common.
#pragma once

#include "core/options.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/pixels/padding.h"

namespace rrconv {

constexpr unsigned kElementwiseOptions =
    kCopiedPadding | kImagesFirst | kNormalizing | kPixelFactors | kChannelFactors;

constexpr int kQuad = 4;  // neighbours in a row that one instruction moves

// What a tap adds to.
enum class Mode {
  kGather,            // y or dx
  kNormalizedGather,  // y and its divisor
  kKernelGrad,        // dkernel
  kBackward,          // dx and dkernel
  kQuotientBackward,  // the same, with a quotient subtracted from x
};

RR_HOST_DEVICE constexpr bool SumsTaps(Mode mode) { return mode >= Mode::kKernelGrad; }

inline int SumBytes(const Problem& p) { return std::max(SizeOf(p.type), sizeof(float)); }
inline int LabelBytes(const Problem& p) { return p.labels == LabelType::kInt64 ? 8 : 4; }

inline Mode ModeOf(const Problem& p) {
  if (p.direction == Direction::kKernelGrad) return Mode::kKernelGrad;
  if (p.direction == Direction::kBackward) {
    return p.has_quotients ? Mode::kQuotientBackward : Mode::kBackward;
  }
  return p.normalize == Normalize::kNone ? Mode::kGather : Mode::kNormalizedGather;
}

// Whether a quad of neighbours in a row is adjacent in memory, and wholly in or out of the image.
inline bool HasQuads(const Axis& axis, int width) {
  return axis.stride == 1 && axis.dilation == 1 && width % kQuad == 0 &&
         (axis.mode == Padding::kZeros || axis.mode == Padding::kWrap);
}

// Whether anything but normalisation and rounding comes between the sums and the results.
inline bool HasEpilogue(const Problem& p) {
  const bool scales = p.direction == Direction::kForward && p.given_factors();
  return p.has_bias || p.has_residual || p.activation != Activation::kNone || scales ||
         p.has_pad_label;
}

// Why neither can run the problem, or null.
inline const char* ElementwiseLimits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p, /*has_float64=*/true)) return limit;
  if (p.direction == Direction::kBackward && (p.has_bias || p.activation != Activation::kNone)) {
    return "has no fused backward pass through a bias or an activation";
  }
  if (p.groups > 1 << 20 || p.sets * p.kernel_size() > 1 << 24) {
    return "takes at most 2^20 channels and 2^24 weights";
  }
  return CopiedPaddingLimits(p);
}

}  // namespace rrconv
