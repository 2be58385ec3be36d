// How often a module's handler has launched each (family, direction). A launch that XLA records in
// a command buffer counts once, however often it is replayed.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

namespace rrconv {

using LaunchCounts = std::map<std::pair<std::string, std::string>, int64_t>;

void CountLaunch(const std::string& family, const std::string& direction);
LaunchCounts CountedLaunches();

}  // namespace rrconv
