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

// `choose(request)` gives the Choice. Throws std::invalid_argument if the call cannot run.
template <typename Choose>
const auto& FindPlan(int device, xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                     const xla::ffi::Dictionary& attributes, Choose choose) {
  using Planned = PlannedCall<std::invoke_result_t<Choose, Request>>;
  static std::mutex mutex;
  // Never destroyed, since XLA's threads may outlive this module's statics.
  static auto& plans = *new std::unordered_map<std::string, Planned>;

  const std::string key = CallKey(device, args, rets, attributes);
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  const Request request = ReadRequest(args, rets, attributes);
  const auto choice = choose(request);
  if (choice.family == nullptr) throw std::invalid_argument(NoKernelMessage(choice.refusals));
  const Planned planned = {request, choice, CountPlan(choice.family->name, request.direction)};
  return plans.emplace(key, planned).first->second;
}

}  // namespace rrconv
