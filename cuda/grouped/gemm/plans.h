// Planning takes longer than many a launch, so each problem is planned once.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "cuda/grouped/gemm/tiling.h"

namespace rrconv::gemm {

template <typename ForGather, typename ForGrad>
struct Plans {
  std::vector<ForGather> gathers;  // a launch for each walk; none if one does not fit
  std::optional<ForGrad> grad;
};

// All that a plan may depend on.
inline std::vector<int> PlanKey(const Problem& p) {
  std::vector<int> key = {static_cast<int>(p.direction),
                          static_cast<int>(p.type),
                          p.tf32,
                          p.sets,
                          p.images,
                          p.groups,
                          p.in_per_group,
                          p.out_per_group,
                          p.labelled(),
                          p.has_pad_label,
                          p.pooled(),
                          p.has_output};
  for (const Axis& a :
       {p.depth, p.height, p.width, p.pooling.depth, p.pooling.height, p.pooling.width}) {
    key.insert(key.end(), {a.in, a.out, a.taps, a.stride, a.dilation, a.pad});
  }
  return key;
}

template <typename Plan>
using Planner = std::optional<Plan> (*)(const Problem&, const Walks&);

// Each pair of plan types has one memory, so it must come with one pair of planners.
template <typename ForGather, typename ForGrad>
const Plans<ForGather, ForGrad>& FindPlans(const Problem& p, Planner<ForGather> plan_gather,
                                           Planner<ForGrad> plan_grad) {
  const auto make = [&]() -> Plans<ForGather, ForGrad> {
    if (p.sums_over_batch()) return {{}, plan_grad(p, FindWalks(p)[0])};
    std::vector<ForGather> gathers;
    for (const Walks& walks : FindWalks(p)) {
      const auto plan = plan_gather(p, walks);
      if (!plan) return {};
      gathers.push_back(*plan);
    }
    return {gathers, {}};
  };
  static std::mutex mutex;
  static std::map<std::vector<int>, Plans<ForGather, ForGrad>> known;
  const std::vector<int> key = PlanKey(p);
  const std::lock_guard lock(mutex);
  const auto found = known.find(key);
  return found != known.end() ? found->second : known.emplace(key, make()).first->second;
}

}  // namespace rrconv::gemm
