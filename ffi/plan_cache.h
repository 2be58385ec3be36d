// Checks and plans each distinct custom call once in a process.
//
// The FFI can keep state for a call, but its type must be registered before the handler. JAX queues
// both until a backend starts, and its CPU backend then registers the handlers first and fails to
// start. So plans are found by the bytes of the call instead.
#pragma once

#include <mutex>
#include <stdexcept>
#include <unordered_map>

#include "ffi/launch_counts.h"
#include "ffi/request.h"

namespace rrconv {

template <typename Choice>
struct PlannedCall {
  Request request;
  Choice choice;
  std::atomic<int64_t>& launches;
};

// `rank(request)` gives the offers. Throws std::invalid_argument if the call cannot run.
template <typename Rank>
const auto& FindPlan(int device, Args args, Rets rets, const ffi::Dictionary& attributes,
                     Rank rank) {
  using Planned = PlannedCall<typename std::invoke_result_t<Rank, Request>::value_type>;
  static std::mutex mutex;
  // Never destroyed, since XLA's threads may outlive this module's statics.
  static auto& plans = *new std::unordered_map<std::string, Planned>;

  const std::string key = CallKey(device, args, rets, attributes);
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  const Request request = ReadRequest(args, rets, attributes);
  const auto ranking = rank(request);
  if (ranking.empty() || ranking[0].offer.cannot) {
    std::string message = "no kernel takes this call";
    for (const auto& c : ranking)
      message += std::string("; ") + c.family->name + " " + c.offer.cannot;
    throw std::invalid_argument(message);
  }
  const auto& choice = ranking[0];
  ++plan_count;
  const Planned planned = {request, choice, LaunchCounter(choice.family->name, request.direction)};
  return plans.emplace(key, planned).first->second;
}

}  // namespace rrconv
