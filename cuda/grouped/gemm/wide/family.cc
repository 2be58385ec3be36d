// Decides what the wide family takes, and launches it.
#include "cuda/family.h"

#include "cuda/grouped/gemm/plans.h"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv {

namespace wide {
namespace {

const char* Limits(const Problem& p, const Gpu& gpu) {
  if (!gpu.runs_wgmma) return "needs a Hopper GPU, and a build for sm_90";
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (!UsesTensorCores(p)) return "takes only bfloat16, float16, TF32 and int8";
  if (p.pooled()) return "does not pool";
  const int multiple = p.type == ValueType::kI8 ? 16 : 8;
  if (p.in_per_group % multiple != 0 || p.out_per_group % multiple != 0) {
    return "needs groups with a multiple of 8 channels, or in int8 of 16";
  }
  return ProblemLimits(p);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu, bool joins_phases) {
  if (const char* limit = Limits(p, gpu)) return Offer::Cannot(limit);
  const auto plans = MakePlans(p, gpu, joins_phases, PlanWideGather, PlanWideGrad);
  if (plans.empty()) return Offer::Cannot("cannot fit a tile in shared memory");
  for (const WideGather& gather : plans.gathers) {
    if (gather.pieces(p) > 1 << 30) return Offer::Cannot("takes at most 2^30 tiles");
  }
  if (const char* limit = plans.MaskLimits(p)) return Offer::Cannot(limit);
  return plans.OfferWith(p, gpu, LaunchWideGather, LaunchWideGrad);
}

}  // namespace
}  // namespace wide

extern const Family kWideFamily = {"wide", gemm::JoinPhasesIfTheyFit<wide::MakeOffer>,
                                   kPixelFactors | kInputGradEpilogue | kKeptSums};

}  // namespace rrconv
