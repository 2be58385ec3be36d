#include "ffi/launch_counts.h"

#include <mutex>

namespace rrconv {
namespace {

std::mutex mutex;
std::atomic<int64_t> plans = 0;
std::map<std::pair<std::string, std::string>, std::atomic<int64_t>> launches;

}  // namespace

std::atomic<int64_t>& LaunchCounter(const std::string& family, const std::string& direction) {
  const std::lock_guard lock(mutex);
  return launches[{family, direction}];
}

std::atomic<int64_t>& CountPlan(const std::string& family, const std::string& direction) {
  ++plans;
  return LaunchCounter(family, direction);
}

int64_t CountedPlans() { return plans; }

std::map<std::pair<std::string, std::string>, int64_t> CountedLaunches() {
  const std::lock_guard lock(mutex);
  return {launches.begin(), launches.end()};
}

}  // namespace rrconv
