// Plans the gemm family's launches.
#include "cuda/family.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <utility>

#include "cuda/grouped/gemm/plans.h"

namespace rrconv {
namespace gemm {
namespace {

const char* ShapeLimits(const Problem& p) {
  constexpr int64_t kMaxPixels = int64_t{1} << 30;
  if (std::max(p.in_pixels(), p.out_pixels()) > kMaxPixels / p.batch()) {
    return "takes at most 2^30 pixels in a batch";
  }
  if (std::max(p.in_channels(), p.out_channels()) > 1 << 20 || p.kernel_size() > 1 << 30) {
    return "takes at most 2^20 channels and 2^30 weights";
  }
  int64_t remainders = 1;
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (std::max(axis.stride, axis.dilation) > 1 << 18) {
      return "takes strides and dilation up to 2^18";
    }
    if (int64_t{axis.taps} * axis.dilation > 1 << 28) {
      return "takes windows that span at most 2^28 positions";
    }
    remainders *= std::min(axis.stride, axis.in);
  }
  if (p.direction == Direction::kInputGrad && remainders > 256) {
    return "takes strides whose product is at most 256 in an input gradient";
  }
  int64_t pool_window_rows = 1;
  for (const Axis& pool : {p.pooling.depth, p.pooling.height, p.pooling.width}) {
    if (pool.stride < pool.taps) return "cannot fuse pooling windows that overlap";
    pool_window_rows *= p.has_output ? pool.stride : pool.taps;
    if (pool_window_rows > kMaxPoolTaps) return "fuses pooling windows of at most 64 positions";
    if (!InRange(pool.pad, pool.taps) || (pool.out - 1) * pool.stride - pool.pad >= pool.in) {
      return "cannot fuse pooling windows that lie in the padding";
    }
  }
  return nullptr;
}

const char* BackwardLimits(const Problem& p, const GradPlan& plan) {
  if (p.has_pad_label) return "has no fused backward pass with a pad label";
  const bool relu = p.activation == Activation::kRelu;
  for (const BatchSteps& steps : {p.steps.dy, relu ? p.steps.output : p.steps.dy,
                                  p.pooled() ? p.steps.winners : p.steps.dy}) {
    if (!p.HasEveryImage(steps)) {
      return "needs an output and a cotangent for each image in a fused backward pass";
    }
  }
  if (plan.dy.alignment != kVectorBytes) {
    return "needs output channels in runs of 16 bytes in a fused backward pass";
  }
  if (plan.shape.shares_columns()) {
    return "has no fused backward pass for groups this wide";
  }
  return nullptr;
}

template <bool kDivides>
cudaError_t LaunchFloats(const GatherArgs& args, cudaStream_t stream) {
  if (args.p.type == ValueType::kF16) return LaunchGather<__half, true, kDivides>(args, stream);
  if (args.p.type == ValueType::kBF16)
    return LaunchGather<__nv_bfloat16, true, kDivides>(args, stream);
  return args.p.tf32 ? LaunchGather<float, true, kDivides>(args, stream)
                     : LaunchGather<float, false, kDivides>(args, stream);
}

cudaError_t LaunchTypedGather(const GatherArgs& args, const GatherPlan&, cudaStream_t stream) {
  if (args.p.type == ValueType::kI8) return LaunchGather<int8_t, true>(args, stream);
  return args.p.normalize == Normalize::kWeight ? LaunchFloats<true>(args, stream)
                                                : LaunchFloats<false>(args, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu, bool joins_phases) {
  if (const char* limit = ProblemLimits(p)) return Offer::Cannot(limit);
  const auto plans = MakePlans(p, gpu, joins_phases, PlanGather, PlanKernelGrad);
  if (plans.empty()) return Offer::Cannot("cannot fit a pooling window in a tile");
  const char* limit = plans.MaskLimits(p);
  if (!limit && p.has_output) limit = BackwardLimits(p, *plans.grad);
  return limit ? Offer::Cannot(limit)
               : plans.OfferWith(p, gpu, LaunchTypedGather, LaunchKernelGrad);
}

// A call that keeps its sums runs twice, without the activation and with it. That is for programs
// which were exported with the wide family in mind, and run on a GPU that lacks it.
Offer OfferAnyCall(const Problem& p, const Gpu& gpu) {
  if (!p.keeps_sums) return JoinPhasesIfTheyFit<MakeOffer>(p, gpu);
  Problem activated = p;
  activated.keeps_sums = false;
  Problem linear = activated;
  linear.activation = Activation::kNone;
  const Offer first = OfferAnyCall(linear, gpu);
  Offer offer = OfferAnyCall(activated, gpu);
  if (offer.cannot) return offer;
  for (auto& count : offer.work.counts) count.second *= 2;
  offer.launch = [first = first.launch, second = offer.launch](Buffers b, cudaStream_t stream) {
    void *y = b.y, *sums = std::exchange(b.sums, nullptr);
    b.y = sums;
    RR_RETURN_IF_ERROR(first(b, stream));
    b.y = y;
    return second(b, stream);
  };
  return offer;
}

}  // namespace

const char* ProblemLimits(const Problem& p) {
  if (p.direction == Direction::kBackward && !p.has_output) {
    return "has no backward pass that recomputes the output";
  }
  if (p.has_output && !p.gives_dz) return "has a fused backward pass only as far as dz";
  if (p.type == ValueType::kF64) return "has no float64 kernels";
  if (p.steps.bias.per_image || p.steps.scale.per_image || p.steps.out_scale.per_image ||
      p.steps.empty_value.per_image) {
    return "needs one bias, scale and empty value for all images that share a kernel";
  }
  if (p.given_factors() && p.images > 1 && p.steps.factors.per_image == 0) {
    return "needs factors for each image";
  }
  if (const char* limit = ShapeLimits(p)) return limit;
  if (p.type == ValueType::kI8 && LargestInt8Sum(p) > INT_MAX) {
    return "takes fewer than 2^17 products for an int8 result, whose sum could leave int32";
  }
  return nullptr;
}

}  // namespace gemm

extern const Family kGemmFamily = {
    "gemm", gemm::OfferAnyCall,
    kPixelFactors | kChannelFactors | kWeighing | kInputGradEpilogue | kKeptSums | kFromRelu};

}  // namespace rrconv
