// Gives normalisation by count to a family that scales its sums by a factor for each pixel.
#include "cuda/common/kept_taps.h"
#include "cuda/family.h"

namespace rrconv {
namespace {

Offer OfferWithCounts(const Family& family, const Problem& p, const Gpu& gpu) {
  // The factors come first in the scratch memory, unless they are a result.
  const size_t bytes =
      p.factors == Factors::kNone ? RoundUp(p.batch() * p.out_pixels() * sizeof(float), 256) : 0;
  Problem scaled = p;
  scaled.normalize = Normalize::kNone;
  scaled.has_empty_value = false;
  scaled.factors = Factors::kByPixel;
  scaled.steps.factors = p.dense_steps();
  scaled.scratch_limit -= std::min(bytes, p.scratch_limit);
  Offer offer = family.offer(scaled, gpu);
  if (offer.cannot) return offer;
  offer.scratch_bytes += bytes;
  offer.launch = [p, bytes, launch = offer.launch](Buffers b, cudaStream_t stream) {
    if (bytes > 0) b.factors = b.scratch;
    b.scratch = static_cast<char*>(b.scratch) + bytes;
    RR_RETURN_IF_ERROR(LaunchCountFactors(p, b, stream));
    RR_RETURN_IF_ERROR(launch(b, stream));
    return p.has_empty_value ? LaunchFillEmpty(p, b, stream) : cudaSuccess;
  };
  return offer;
}

}  // namespace

Family Counting(const Family& family) {
  const auto make_offer = [family](const Problem& p, const Gpu& gpu) {
    return p.normalize == Normalize::kCount ? OfferWithCounts(family, p, gpu)
                                            : family.make_offer(p, gpu);
  };
  return {family.name, make_offer, family.options | kCounting, family.tuned};
}

}  // namespace rrconv
