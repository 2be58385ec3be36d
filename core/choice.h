// Kernel families, and the one ranking that chooses between them, on a CPU or a GPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string_view>
#include <vector>

#include "core/cost.h"
#include "core/options.h"

namespace rrconv {

// A family's answer to a problem.
template <typename Launch>
struct BasicOffer {
  size_t scratch_bytes = 0;
  Launch launch;  // holds the plan, so that running it plans nothing
  Work work;
  // Why the family cannot run the problem, in words that follow its name. The other members are
  // then empty.
  const char* cannot = nullptr;

  static BasicOffer Cannot(const char* reason) { return {0, {}, {}, reason}; }
};

// A family never sees an empty problem. `Device` holds the facts that it plans with.
template <typename Device, typename Launch>
struct BasicFamily {
  using Offer = BasicOffer<Launch>;

  const char* name;
  std::function<Offer(const Problem&, const Device&)> make_offer;
  unsigned options = 0;

  Offer offer(const Problem& problem, const Device& device) const {
    const char* missing = MissingOption(problem, options);
    return missing ? Offer::Cannot(missing) : make_offer(problem, device);
  }
};

template <typename Family>
struct BasicChoice {
  const Family* family;
  typename Family::Offer offer;
  double microseconds;  // as estimated; infinite if the family cannot
};

// Each family's offer, the cheapest first. A nonempty `only` names the one candidate.
template <typename Family, typename Device>
std::vector<BasicChoice<Family>> RankAmong(const std::vector<const Family*>& families,
                                           const Problem& p, const Device& device,
                                           std::string_view only) {
  std::vector<BasicChoice<Family>> ranking;
  for (const Family* family : families) {
    if (!only.empty() && only != family->name) continue;
    auto offer = family->offer(p, device);
    if (offer.scratch_bytes > p.scratch_limit) {
      offer = offer.Cannot("needs more scratch memory than the program reserved");
    }
    double microseconds = INFINITY;
    if (!offer.cannot) {
      offer.work = WithCommonWork(p, offer.scratch_bytes, offer.work);
      microseconds = Estimate(KernelName(family->name, p.sums_over_batch()), offer.work,
                              device.architecture, device.multiprocessors);
    }
    ranking.push_back({family, offer, microseconds});
  }
  std::stable_sort(ranking.begin(), ranking.end(),
                   [](auto& a, auto& b) { return a.microseconds < b.microseconds; });
  return ranking;
}

}  // namespace rrconv
