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

Offer OfferWithDivisorGrad(const Family& family, const Problem& p, const Gpu& gpu) {
  if (p.type == ValueType::kF16)
    return Offer::Cannot("could overflow float16 with scaled cotangents");
  if (p.factors == Factors::kByPixel && p.out_channels() > 1) {
    return Offer::Cannot("needs a factor for each quotient");
  }
  Problem plain = p;
  plain.factors = Factors::kNone;
  plain.has_quotients = false;
  plain.steps.dy = p.dense_steps();
  const auto offer = [&](Direction direction) {
    plain.direction = direction;
    plain.wide_gradients = direction == Direction::kKernelGrad && SizeOf(p.type) == 2;
    return family.offer(plain, gpu);
  };
  // The family's limits on sizes, which this checks, are those of the plan too.
  const Offer dkernel = offer(Direction::kKernelGrad);
  if (dkernel.cannot) return dkernel;
  const DivisorGrad plan(p, gpu);
  plain.scratch_limit -= std::min(plan.end, p.scratch_limit);
  const Offer dx = offer(Direction::kInputGrad);
  if (dx.cannot) return dx;

  const auto launch = [p, plan, dx, dkernel](const Buffers& b, cudaStream_t stream) {
    RR_RETURN_IF_ERROR(plan.LaunchScaling(p, b, stream));
    char* scratch = static_cast<char*>(b.scratch);
    Buffers of_products = b;
    of_products.dy = scratch;
    of_products.dkernel = scratch + plan.products;
    of_products.scratch = scratch + plan.end;
    if (b.dx != nullptr) RR_RETURN_IF_ERROR(dx.launch(of_products, stream));
    if (b.dkernel == nullptr) return cudaSuccess;
    RR_RETURN_IF_ERROR(dkernel.launch(of_products, stream));
    return plan.LaunchSubtraction(p, b, stream);
  };
  return {plan.end + std::max(dx.scratch_bytes, dkernel.scratch_bytes), launch,
          dx.slower ? dx.slower : dkernel.slower};
}

}  // namespace

Family WithCounts(const Family& family) {
  const auto make_offer = [family](const Problem& p, const Gpu& gpu) {
    return p.normalize == Normalize::kCount ? OfferWithCounts(family, p, gpu)
                                            : family.make_offer(p, gpu);
  };
  return {family.name, make_offer, family.options | kCounting, family.tuned};
}

Family WithDivisorGrad(const Family& family) {
  const auto make_offer = [family](const Problem& p, const Gpu& gpu) {
    return p.has_quotients ? OfferWithDivisorGrad(family, p, gpu) : family.make_offer(p, gpu);
  };
  return {family.name, make_offer, family.options | kQuotients, family.tuned};
}

}  // namespace rrconv
