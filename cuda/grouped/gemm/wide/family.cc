// Decides what the wide family takes, and launches it.
#include "cuda/family.h"

#include "cuda/grouped/gemm/plans.h"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv {

namespace wide {
namespace {

using WidePlans = Plans<WideGather, WideGrad>;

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

const char* PlanLimits(const Problem& p, const WidePlans& plans) {
  if (plans.empty()) return "cannot fit a tile in shared memory";
  for (const WideGather& gather : plans.gathers) {
    if (int64_t{p.sets} * gather.tiles * gather.slices > 1 << 30) {
      return "takes at most 2^30 tiles";
    }
  }
  return MaskLimits(p, plans.grad ? plans.grad->tiling : plans.gathers[0].tiling);
}

cudaError_t Launch(const Problem& p, const Gpu& gpu, const WidePlans& plans, const Buffers& b,
                   cudaStream_t stream) {
  if (plans.skips_phases) RR_RETURN_IF_ERROR(ClearSkippedPhases(p, b, stream));
  for (const WideGather& gather : plans.gathers) {
    GatherArgs args;
    RR_RETURN_IF_ERROR(PrepareGather(p, b, gather, stream, args));
    RR_RETURN_IF_ERROR(LaunchWideGather(args, gather, gpu, stream));
  }
  if (!plans.grad) return cudaSuccess;
  const GradPlan& plan = *plans.grad;
  GradArgs args = {{p, b}, plan, {}, static_cast<float4*>(b.scratch)};
  char* rest = static_cast<char*>(b.scratch) + plan.partial_bytes();
  RR_RETURN_IF_ERROR(LaunchLabelMasks(p, args.g, plan.tiling, rest, stream, args.masks));
  return LaunchWideGrad(args, *plans.grad, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu, bool joins_phases) {
  if (const char* limit = Limits(p, gpu)) return Offer::Cannot(limit);
  const WidePlans plans = MakePlans(p, gpu, joins_phases, PlanWideGather, PlanWideGrad);
  if (const char* limit = PlanLimits(p, plans)) return Offer::Cannot(limit);
  const auto launch = [p, gpu, plans](const Buffers& b, cudaStream_t stream) {
    return Launch(p, gpu, plans, b, stream);
  };
  return WithRepair(p, gpu, {plans.scratch_bytes(p), launch, plans.work(p)});
}

}  // namespace
}  // namespace wide

extern const Family kWideFamily = {"wide", gemm::JoinPhasesIfTheyFit<wide::MakeOffer>,
                                   kPixelFactors | kInputGradEpilogue | kKeptSums};

}  // namespace rrconv
