// Decides what the wide family takes, and launches it.
#include "cuda/family.h"

#include "cuda/grouped/gemm/plans.h"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv {

// It runs this family's problems on GPUs other than Hopper.
extern const Family kGemmFamily;

namespace wide {
namespace {

const Plans<WideGather, WideGrad>& PlansFor(const Problem& p) {
  return FindPlans(p, PlanWideGather, PlanWideGrad);
}

const char* Refusal(const Problem& p) {
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (SizeOf(p.type) != 2) return "takes only bfloat16 and float16";
  if (p.pooled()) return "does not pool";
  if (p.in_per_group % 8 != 0 || p.out_per_group % 8 != 0) {
    return "needs groups with a multiple of 8 channels";
  }
  if (const char* refusal = kGemmFamily.refusal(p)) return refusal;
  const auto& plans = PlansFor(p);
  if (plans.gathers.empty() && !plans.grad) return "cannot fit a tile in shared memory";
  double cycles = plans.grad ? plans.grad->cycles : 0;
  for (const WideGather& gather : plans.gathers) {
    if (int64_t{p.sets} * gather.plan.tiles * gather.plan.slices > 1 << 30) {
      return "takes at most 2^30 tiles";
    }
    cycles += gather.cycles;
  }
  // The gemm family reaches about this many multiply-adds a cycle and multiprocessor.
  constexpr double kRivalRate = 450;
  const double work = static_cast<double>(p.batch()) * p.out_pixels() * p.kernel_size();
  const int columns = p.direction == Direction::kInputGrad ? p.in_per_group : p.out_per_group;
  if (!p.forced && (2 * columns <= kColumns || work < cycles * kMultiprocessors * kRivalRate)) {
    return "leaves narrow groups and small problems, which would not fill its tiles, to gemm";
  }
  return nullptr;
}

size_t ScratchBytes(const Problem& p) {
  const auto& plans = PlansFor(p);
  size_t bytes = kGemmFamily.scratch_bytes(p);
  for (const WideGather& gather : plans.gathers) {
    bytes = std::max(bytes, GatherScratchBytes(p, gather.plan));
  }
  if (!plans.grad) return bytes;
  const GradPlan& plan = plans.grad->plan;
  return std::max(bytes, plan.partial_bytes() + SurveyBytes(p, plan.tiling));
}

cudaError_t Launch(const Problem& p, const Buffers& b, cudaStream_t stream) {
  bool can_run;
  RR_RETURN_IF_ERROR(CanRun(can_run));
  if (!can_run) return kGemmFamily.launch(p, b, stream);
  const auto& plans = PlansFor(p);
  for (const WideGather& gather : plans.gathers) {
    GatherArgs args;
    RR_RETURN_IF_ERROR(PrepareGather(p, b, gather.plan, stream, args));
    RR_RETURN_IF_ERROR(LaunchWideGather(args, gather.layout, stream));
  }
  if (!plans.grad) return cudaSuccess;
  const GradPlan& plan = plans.grad->plan;
  GradArgs args = {p, b, Gather(p, b, false), plan, {}, static_cast<float4*>(b.scratch)};
  char* rest = static_cast<char*>(b.scratch) + plan.partial_bytes();
  RR_RETURN_IF_ERROR(LaunchSurvey(p, args.g, plan.tiling, rest, stream, args.survey));
  return LaunchWideGrad(args, plans.grad->layout, stream);
}

}  // namespace
}  // namespace wide

extern const Family kWideFamily = {"wide", wide::Refusal, wide::ScratchBytes, wide::Launch};

}  // namespace rrconv
