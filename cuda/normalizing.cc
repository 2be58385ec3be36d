// Gives normalisation to families whose threads spread across channels, by small kernels around
// their own.
#include "cuda/common/divisor_grad.h"
#include "cuda/common/kept_taps.h"
#include "cuda/family.h"

namespace rrconv {
namespace {

Offer OfferWithCounts(const Family& family, const Problem& p, const Gpu& gpu) {
  // The factors come first in the scratch memory, unless they are a result.
  const size_t bytes =
      p.factors == Factors::kNone ? RoundUp(p.batch() * p.out_pixels() * sizeof(float), 256) : 0;
  if (int64_t(bytes) > TableBudget(p) / 2) {
    return Offer::Cannot("would need too much scratch memory for the factors of so few channels");
  }
  Problem scaled = p;
  scaled.normalize = Normalize::kNone;
  scaled.has_empty_value = false;
  scaled.factors = Factors::kByPixel;
  scaled.steps.factors = p.dense_steps();
  scaled.scratch_limit -= std::min(bytes, p.scratch_limit);
  scaled.scratch_taken += bytes;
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

Offer OfferWithDivisorGrad(const Family& family, const Problem& p, const Gpu& gpu) {
  if (p.type == ValueType::kF16)
    return Offer::Cannot("could overflow float16 with scaled cotangents");
  if (p.factors == Factors::kByPixel && p.out_channels() > 1) {
    return Offer::Cannot("needs a factor for each quotient");
  }
  if (int64_t(KeptWeights::BitBytes(p)) > TableBudget(p)) {
    return Offer::Cannot("would need too much scratch memory for the taps that count");
  }
  Problem plain = p;
  plain.direction = Direction::kKernelGrad;
  plain.factors = Factors::kNone;
  plain.has_quotients = plain.gives_dz = false;
  plain.steps.dy = p.dense_steps();
  plain.wide_gradients = SizeOf(p.type) == 2;
  // The family's limits on sizes, which this checks, are those of the plan too.
  Offer offer = family.offer(plain, gpu);
  if (offer.cannot) return offer;

  const DivisorGrad plan(p, gpu);
  offer.scratch_bytes = std::max(plan.end, plan.reusable + offer.scratch_bytes);
  offer.launch = [p, plan, launch = offer.launch](const Buffers& b, cudaStream_t stream) {
    RR_RETURN_IF_ERROR(plan.LaunchScaling(p, b, stream));
    char* scratch = static_cast<char*>(b.scratch);
    Buffers of_products = b;
    of_products.dy = b.dz;
    of_products.dkernel = scratch + plan.products;
    of_products.scratch = scratch + plan.reusable;
    RR_RETURN_IF_ERROR(launch(of_products, stream));
    return plan.LaunchSubtraction(p, b, stream);
  };
  return offer;
}

}  // namespace

Family WithCounts(const Family& family) {
  const auto make_offer = [family](const Problem& p, const Gpu& gpu) {
    return p.normalize == Normalize::kCount ? OfferWithCounts(family, p, gpu)
                                            : family.make_offer(p, gpu);
  };
  return {family.name, make_offer, family.options | kCounting};
}

Family WithDivisorGrad(const Family& family) {
  const auto make_offer = [family](const Problem& p, const Gpu& gpu) {
    return p.has_quotients ? OfferWithDivisorGrad(family, p, gpu) : family.make_offer(p, gpu);
  };
  return {family.name, make_offer, family.options | kQuotients};
}

}  // namespace rrconv
