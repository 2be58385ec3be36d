#include "ffi/launch_counts.h"

#include <mutex>

namespace rrconv {
namespace {

std::mutex mutex;
LaunchCounts counts;

}  // namespace

void CountLaunch(const std::string& family, const std::string& direction) {
  const std::lock_guard lock(mutex);
  ++counts[{family, direction}];
}

LaunchCounts CountedLaunches() {
  const std::lock_guard lock(mutex);
  return counts;
}

}  // namespace rrconv
