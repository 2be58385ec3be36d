// What a handler keeps for one custom call of a compiled program.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>

#include "ffi/launch_counts.h"
#include "ffi/request.h"

namespace rrconv {

// XLA makes one in the FFI's instantiate stage, and hands it to each execution of that call. The
// device is not known until then, so the first execution on a device parses and plans the call.
template <typename Choice>
class CallSite {
 public:
  static inline xla::ffi::TypeId id = {};  // XLA fills this in when the type is registered

  struct Planned {
    Request request;
    Choice choice;
    std::atomic<int64_t>& launches;
  };

  static xla::ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(xla::ffi::RemainingArgs,
                                                                  xla::ffi::RemainingRets,
                                                                  xla::ffi::Dictionary) {
    return std::make_unique<CallSite>();
  }

  // `choose(request)` gives the Choice. Throws std::invalid_argument if the call cannot run.
  template <typename Choose>
  const Planned& On(int device, xla::ffi::RemainingArgs args, xla::ffi::RemainingRets rets,
                    const xla::ffi::Dictionary& attributes, Choose choose) {
    const std::lock_guard lock(mutex_);
    if (const auto found = planned_.find(device); found != planned_.end()) return found->second;
    const Request request = ReadRequest(args, rets, attributes);
    const Choice choice = choose(request);
    if (choice.family == nullptr) throw std::invalid_argument(NoKernelMessage(choice.refusals));
    const Planned planned = {request, choice, CountPlan(choice.family->name, request.direction)};
    return planned_.emplace(device, planned).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<int, Planned> planned_;
};

}  // namespace rrconv
