// What a family of kernels can do beyond a plain convolution.
#pragma once

#include "core/activation.h"

namespace rrconv {

// Parts of a problem that few families know of. A family is never asked about one that it does not
// list.
enum Option : unsigned {
  kCopiedPadding = 1 << 0,
  kImagesFirst = 1 << 1,
  kNormalizing = 1 << 2,  // forward, and backward from the factors that this writes
  kPixelFactors = 1 << 3,
  kChannelFactors = 1 << 4,
  kInputGradEpilogue = 1 << 5,
  kMaximum = 1 << 6,
  kCounting = 1 << 7,   // forward only, with Normalize::kCount
  kWeighing = 1 << 8,   // forward only, with Normalize::kWeight
  kQuotients = 1 << 9,  // the backward pass of that, as far as dz
  kKeptSums = 1 << 10,  // a forward pass that also writes the sums before its activation
  kFromRelu = 1 << 11,  // a backward pass from the output of a ReLU, or from winners
  kFromSums = 1 << 12,  // and from those sums
  kSlope = 1 << 13,     // dz and dbias from either, without any products
};

// The reason why a family with these options cannot run the problem, or null.
inline const char* MissingOption(const Problem& p, unsigned options) {
  const auto lacks = [&](Option option) { return (options & option) == 0; };
  if (p.maximum && lacks(kMaximum)) return "takes no maxima";
  if (p.finishes_input_grad() && lacks(kInputGradEpilogue))
    return "has no epilogue on an input gradient";
  if (p.pads_with_copies() && lacks(kCopiedPadding)) return "pads only with zeros";
  if (p.images_first && lacks(kImagesFirst)) return "needs the channels last";
  if (p.keeps_sums && lacks(kKeptSums)) return "does not keep its sums";
  if (p.stops_at_dz) return lacks(kSlope) ? "gives dz only with dkernel" : nullptr;
  if (p.has_output && lacks(SlopeNeedsSums(p.activation) ? kFromSums : kFromRelu)) {
    return "has no backward pass from the output";
  }
  if (p.normalize == Normalize::kCount && !lacks(kCounting)) return nullptr;
  if (p.normalize == Normalize::kWeight && !lacks(kWeighing)) return nullptr;
  if (p.has_quotients && p.gives_dz) return lacks(kQuotients) ? "gives no dz" : nullptr;
  if (p.normalize != Normalize::kNone || (p.given_factors() && p.sums_over_batch())) {
    return lacks(kNormalizing) ? "does not normalise" : nullptr;
  }
  if (p.factors == Factors::kByPixel && lacks(kPixelFactors)) return "does not scale its sums";
  if (p.factors == Factors::kByChannel && lacks(kChannelFactors)) {
    return "does not scale each channel's sums";
  }
  return nullptr;
}

}  // namespace rrconv
