// The plans of all the launches that a problem takes.
#pragma once

#include <optional>

#include "cuda/family.h"
#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::gemm {

template <typename ForGather, typename ForGrad>
struct Plans {
  std::vector<ForGather> gathers;  // in the order of `MapAxes`
  std::optional<ForGrad> grad;

  bool empty() const { return gathers.empty() && !grad; }
};

template <typename Plan>
using Planner = std::optional<Plan> (*)(const Problem&, const Gpu&, const AxisMaps&);

// Empty if any launch has no plan.
template <typename ForGather, typename ForGrad>
Plans<ForGather, ForGrad> MakePlans(const Problem& p, const Gpu& gpu, bool joins_phases,
                                    Planner<ForGather> plan_gather, Planner<ForGrad> plan_grad) {
  if (p.sums_over_batch()) return {{}, plan_grad(p, gpu, MapAxes(p, joins_phases)[0])};
  std::vector<ForGather> gathers;
  for (const AxisMaps& maps : MapAxes(p, joins_phases)) {
    const auto plan = plan_gather(p, gpu, maps);
    if (!plan) return {};
    gathers.push_back(*plan);
  }
  return {gathers, {}};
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
