// Kernel families, and the one rule that chooses between them, on a CPU or a GPU.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/problem.h"

namespace rrconv {

// A family's answer to a problem. Reasons continue a sentence that begins with the family's name.
template <typename Launch>
struct BasicOffer {
  size_t scratch_bytes = 0;
  Launch launch;  // holds the plan, so that running it plans nothing
  // Why a later family should run the problem, although this one would get it right.
  const char* slower = nullptr;
  // Why this family cannot run the problem. The other members are then empty.
  const char* cannot = nullptr;

  static BasicOffer Cannot(const char* reason) { return {0, {}, nullptr, reason}; }
};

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
  const bool is_smooth = p.activation != Activation::kNone && p.activation != Activation::kRelu;
  if (p.has_output && lacks(is_smooth ? kFromSums : kFromRelu)) {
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

// A family never sees an empty problem. `Device` holds the facts that it plans with.
template <typename Device, typename Launch>
struct BasicFamily {
  using Offer = BasicOffer<Launch>;

  const char* name;
  std::function<Offer(const Problem&, const Device&)> make_offer;
  unsigned options = 0;
  // A family that is not tuned is there to take everything, and XLA's own code may beat it.
  bool tuned = true;

  Offer offer(const Problem& problem, const Device& device) const {
    const char* missing = MissingOption(problem, options);
    return missing ? Offer::Cannot(missing) : make_offer(problem, device);
  }
};

struct Refusal {
  enum Kind { kCannot, kSlower, kNoScratch };

  const char *family, *reason;
  Kind kind;
};

template <typename Family>
struct BasicChoice {
  const Family* family = nullptr;  // null if no candidate can run the problem
  typename Family::Offer offer;
  std::vector<Refusal> refusals;  // of the candidates before it
};

// The first family, of a list with the fastest first, that can run the problem in its scratch
// memory and is not slower than a later one. A nonempty `only` names the one candidate, whose
// speed then does not count.
//
// If only slower ones can, it is the first of those, and its refusal stays in the list. A lowering
// then splits the call into simpler ones. A program that was lowered for another device cannot.
template <typename Family, typename Device>
BasicChoice<Family> ChooseAmong(const std::vector<const Family*>& families, const Problem& problem,
                                const Device& device, std::string_view only) {
  BasicChoice<Family> choice;
  for (const Family* family : families) {
    if (!only.empty() && only != family->name) continue;
    auto offer = family->offer(problem, device);
    const auto refuse = [&](const char* reason, Refusal::Kind kind) {
      choice.refusals.push_back({family->name, reason, kind});
    };
    const bool fits = offer.scratch_bytes <= problem.scratch_limit;
    if (offer.cannot) {
      refuse(offer.cannot, Refusal::kCannot);
    } else if (offer.slower && only.empty()) {
      refuse(offer.slower, Refusal::kSlower);
      if (fits && choice.family == nullptr) choice.family = family, choice.offer = std::move(offer);
    } else if (!fits) {
      refuse("needs more scratch memory than the program reserved", Refusal::kNoScratch);
    } else {
      return {family, std::move(offer), choice.refusals};
    }
  }
  return choice;
}

}  // namespace rrconv
