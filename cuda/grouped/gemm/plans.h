// The plans of all the launches that a problem takes.
#pragma once

#include <cmath>
#include <optional>

#include "cuda/common/reduce.h"
#include "cuda/family.h"
#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::gemm {

template <typename ForGather, typename ForGrad>
struct Plans {
  std::vector<ForGather> gathers;  // in the order of `MapAxes`
  std::optional<ForGrad> grad;
  bool skips_phases = false;  // whose part of dx is then cleared

  bool empty() const { return gathers.empty() && !grad; }

  // Why the label masks are too large, or null.
  const char* MaskLimits(const Problem& p) const {
    const size_t masks = LabelMaskBytes(p, grad ? grad->tiling : gathers[0].tiling);
    const size_t kept = p.normalize == Normalize::kWeight ? KeptWeights::BitBytes(p) : 0;
    if (int64_t(masks + kept) <= TableBudget(p)) return nullptr;
    return "would need more memory for the labels of so large a window than for the values";
  }

  // A family supplies the launches of its products, each as `launch(args, plan, stream)`.
  template <typename LaunchGather, typename LaunchGrad>
  Offer OfferWith(const Problem& p, const Gpu& gpu, LaunchGather of_gather,
                  LaunchGrad of_grad) const {
    const auto launch = [=, plans = *this](const Buffers& b, cudaStream_t stream) {
      return plans.grad ? plans.LaunchSums(p, b, stream, of_grad)
                        : plans.LaunchGathers(p, b, stream, of_gather);
    };
    return WithRepair(p, gpu, {scratch_bytes(p), launch, work(p)});
  }

  template <typename Launch>
  cudaError_t LaunchGathers(const Problem& p, const Buffers& b, cudaStream_t stream,
                            Launch launch) const {
    const size_t dx_bytes = p.batch() * p.in_pixels() * p.in_channels() * SizeOf(p.type);
    if (skips_phases) RR_RETURN_IF_ERROR(cudaMemsetAsync(b.dx, 0, dx_bytes, stream));
    for (const ForGather& plan : gathers) {
      GatherArgs args;
      RR_RETURN_IF_ERROR(PrepareGather(p, b, plan, stream, args));
      RR_RETURN_IF_ERROR(launch(args, plan, stream));
    }
    return cudaSuccess;
  }

  template <typename Launch>
  cudaError_t LaunchSums(const Problem& p, Buffers b, cudaStream_t stream, Launch launch) const {
    char* rest = static_cast<char*>(b.scratch) + grad->partial_bytes();
    float4* partials = static_cast<float4*>(b.scratch);
    OutputGrad output_grad = {};
    if (p.has_output) {
      const int64_t pixels = p.pooled() ? p.pooling.pixels() : p.out_pixels();
      output_grad = {b.dy, b.output, p.images * pixels * p.out_channels(),
                     reinterpret_cast<float*>(rest)};
      b.dy = b.dz;
    }
    GradArgs args = {p, b, Gather(p, b, false), *grad, {}, partials, output_grad};
    RR_RETURN_IF_ERROR(LaunchLabelMasks(p, args.g, grad->tiling, rest + BiasPartialBytes(p, *grad),
                                        stream, args.masks));
    RR_RETURN_IF_ERROR(launch(args, *grad, stream));
    if (b.dbias == nullptr) return cudaSuccess;
    return ReducePartials({p.gradient_type(), rest, p.sets, grad->splits, p.out_channels()},
                          b.dbias, nullptr, stream);
  }

  // The launches take turns in it.
  size_t scratch_bytes(const Problem& p) const {
    size_t bytes = grad ? ScratchBytes(p, *grad) : 0;
    for (const ForGather& gather : gathers) bytes = std::max(bytes, ScratchBytes(p, gather));
    return bytes;
  }

  // The planners have their own estimates of the cycles on a multiprocessor.
  Work work(const Problem& p) const {
    double cycles = grad ? grad->cycles : 0;
    for (const ForGather& gather : gathers) cycles += gather.cycles;
    const double pixels = 1. * p.batch() * p.out_pixels();
    const double rows = p.direction == Direction::kInputGrad ? p.batch() * p.in_pixels() : pixels;
    return {{{"start", std::max<size_t>(gathers.size(), 1)},
             {"values", pixels * p.out_channels()},
             {"table", rows * p.labelled()},
             {"products", pixels * p.kernel_size()},
             {"steps", cycles}},
            {{"scalar", !UsesTensorCores(p)},
             {"depthwise", p.in_per_group == 1},
             {"pointwise", p.taps() == 1},
             {"split", !grad && gathers[0].splits > 1},
             {"sorted", (grad ? grad->tiling : gathers[0].tiling).sorts}}};
  }
};

template <typename Plan>
using Planner = std::optional<Plan> (*)(const Problem&, const Gpu&, const AxisMaps&);

// Empty if any launch has no plan.
template <typename Plan>
std::vector<Plan> PlanLaunches(const Problem& p, const Gpu& gpu,
                               const std::vector<AxisMaps>& launches, Planner<Plan> planner) {
  std::vector<Plan> plans;
  for (const AxisMaps& maps : launches) {
    auto plan = planner(p, gpu, maps);
    if (!plan) return {};
    // With a multiprocessor for each block, skipping some saves nothing.
    if (plan->pieces(p) * plan->splits <= gpu.multiprocessors && !p.forced) {
      plan->tiling.sorts = plan->tiling.may_list_rows = false;
    }
    plans.push_back(*plan);
  }
  return plans;
}

// Each launch takes time to prepare and to start, and reads the whole source from memory.
template <typename Plan>
double TotalCycles(const Problem& p, const Gpu& gpu, const std::vector<Plan>& plans) {
  constexpr double kLaunchCycles = 6000, kBytesPerCycle = 12;  // the latter of a multiprocessor
  const double bytes = 1. * p.batch() * p.out_pixels() * p.out_channels() * SizeOf(p.type);
  double cycles = plans.empty() ? INFINITY : 0;
  for (const Plan& plan : plans) {
    cycles += kLaunchCycles + std::max(plan.cycles, bytes / kBytesPerCycle / gpu.multiprocessors);
  }
  return cycles;
}

template <typename ForGather, typename ForGrad>
Plans<ForGather, ForGrad> MakePlans(const Problem& p, const Gpu& gpu, bool joins_phases,
                                    Planner<ForGather> plan_gather, Planner<ForGrad> plan_grad) {
  auto launches = MapAxes(p, joins_phases ? Joining::kEqualPhases : Joining::kNone);
  if (p.sums_over_batch()) return {{}, plan_grad(p, gpu, launches[0])};
  const auto fewer = MapAxes(p, Joining::kPaddedPhases);
  const bool may_pad = joins_phases && fewer.size() < launches.size();
  const bool skips_phases = !p.finishes_input_grad() && DropUnreachedPhases(launches);
  const auto gathers = PlanLaunches(p, gpu, launches, plan_gather);
  if (may_pad) {
    const auto padded = PlanLaunches(p, gpu, fewer, plan_gather);
    if (TotalCycles(p, gpu, padded) < TotalCycles(p, gpu, gathers)) return {padded, {}};
  }
  return {gathers, {}, skips_phases};
}

// Stride phases that share a launch fill the GPU better, but need their scratch memory all at once.
template <Offer (*kMakeOffer)(const Problem&, const Gpu&, bool joins_phases)>
Offer JoinPhasesIfTheyFit(const Problem& p, const Gpu& gpu) {
  const Offer joined = kMakeOffer(p, gpu, true);
  const bool fits = !joined.cannot && joined.scratch_bytes <= p.scratch_limit;
  return fits ? joined : kMakeOffer(p, gpu, false);
}

// Why no plan is even tried for a problem, or null.
const char* ProblemLimits(const Problem& p);

}  // namespace rrconv::gemm
