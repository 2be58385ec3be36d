// How often a module's handler has planned a call, and launched each (family, direction). A launch
// that XLA records in a command buffer counts once, however often it is replayed.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace rrconv {

std::atomic<int64_t>& LaunchCounter(const std::string& family, const std::string& direction);

// Counts a plan, and returns the counter for its launches.
std::atomic<int64_t>& CountPlan(const std::string& family, const std::string& direction);

int64_t CountedPlans();
std::map<std::pair<std::string, std::string>, int64_t> CountedLaunches();

}  // namespace rrconv
