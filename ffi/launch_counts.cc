#include "ffi/launch_counts.h"

#include <mutex>

namespace rrconv {
namespace {

std::mutex mutex;
int64_t plans = 0;
std::map<std::pair<std::string, std::string>, std::atomic<int64_t>> launches;

}  // namespace

std::atomic<int64_t>& CountPlan(const std::string& family, const std::string& direction) {
  const std::lock_guard lock(mutex);
  ++plans;
  return launches[{family, direction}];
}

int64_t CountedPlans() {
  const std::lock_guard lock(mutex);
  return plans;
}

std::map<std::pair<std::string, std::string>, int64_t> CountedLaunches() {
  const std::lock_guard lock(mutex);
  return {launches.begin(), launches.end()};
}

}  // namespace rrconv
