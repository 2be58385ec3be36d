// The plans of all the launches that a problem takes.
#pragma once

#include <cmath>
#include <optional>

#include "cuda/family.h"
#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::gemm {

template <typename ForGather, typename ForGrad>
struct Plans {
  std::vector<ForGather> gathers;  // in the order of `MapAxes`
  std::optional<ForGrad> grad;
  bool skips_phases = false;  // which `ClearSkippedPhases` then writes

  bool empty() const { return gathers.empty() && !grad; }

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
             {"pointwise", p.taps() == 1}}};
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
    const auto plan = planner(p, gpu, maps);
    if (!plan) return {};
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

inline cudaError_t ClearSkippedPhases(const Problem& p, const Buffers& b, cudaStream_t stream) {
  const size_t bytes = p.batch() * p.in_pixels() * p.in_channels() * SizeOf(p.type);
  return cudaMemsetAsync(b.dx, 0, bytes, stream);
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

// Why a tiling's label masks are too large, or null.
const char* MaskLimits(const Problem& p, const Tiling& tiling);

}  // namespace rrconv::gemm
