// What a module of kernels offers to Python: what its handlers will choose.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ffi/call.h"
#include "ffi/plan_cache.h"

namespace rrconv {

using Arrays = std::map<std::string, std::pair<std::string, std::vector<int64_t>>>;

// From the NumPy name of each role's type and its shape, and the attributes of the custom call.
inline Call MakeCall(const Arrays& arrays, const nanobind::dict& attributes) {
  Call call;
  for (const auto& [role, array] : arrays) call.arrays[role] = {array.first, array.second};
  ForEachAttribute(call, [&](const char* name, auto& value, bool /*required*/) {
    using Value = std::decay_t<decltype(value)>;
    if (attributes.contains(name)) value = nanobind::cast<Value>(attributes[name]);
  });
  return call;
}

// The family or None, whether it is tuned, its scratch bytes, and for each candidate before it the
// name, the reason, and whether that is only a matter of speed.
template <typename Choice>
auto Report(const Choice& choice) {
  std::vector<std::tuple<const char*, const char*, bool>> refusals;
  for (const Refusal& r : choice.refusals) {
    refusals.emplace_back(r.family, r.reason, r.kind == Refusal::kSlower);
  }
  std::optional<std::string> name;
  if (choice.family != nullptr) name = choice.family->name;
  return std::make_tuple(name, name && choice.family->tuned, choice.offer.scratch_bytes, refusals);
}

// What both modules have. Each adds its handlers and its own `choose`.
template <auto kFamilies>
void DefineModule(nanobind::module_& m) {
  m.attr("FFI_API_VERSION") = std::pair<int, int>(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("families", [] {
    std::vector<std::string> names;
    for (const auto* family : kFamilies()) names.emplace_back(family->name);
    return names;
  });
  m.def("launch_counts", CountedLaunches);
  m.def("plan_count", CountedPlans);
}

}  // namespace rrconv
