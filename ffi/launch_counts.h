// How often a module's handler has planned a call, and launched each (family, direction). A launch
// that XLA records in a command buffer counts once, however often it is replayed.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace rrconv {

inline std::atomic<int64_t> plan_count = 0;
inline std::mutex launch_counts_mutex;
inline std::map<std::pair<std::string, std::string>, std::atomic<int64_t>> launch_counts;

inline std::atomic<int64_t>& LaunchCounter(const std::string& family,
                                           const std::string& direction) {
  const std::lock_guard lock(launch_counts_mutex);
  return launch_counts[{family, direction}];
}

inline std::map<std::pair<std::string, std::string>, int64_t> CountedLaunches() {
  const std::lock_guard lock(launch_counts_mutex);
  return {launch_counts.begin(), launch_counts.end()};
}

}  // namespace rrconv
