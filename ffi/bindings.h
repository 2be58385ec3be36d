// What a module of kernels offers to Python: what its handlers will choose.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/cost.h"
#include "ffi/mixer_call.h"
#include "ffi/plan_cache.h"
#include "ffi/statistic_call.h"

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

// The step, the type, whether the channels come first; rows, positions, channels, regions and
// groups.
using StatisticSizes = std::tuple<std::string, std::string, bool, int, int, int, int, int>;

// A step of a statistic with all that decides its plan, and room for any scratch memory.
inline Statistic SketchStatistic(const StatisticSizes& sizes) {
  Statistic s;
  std::string step, dtype;
  std::tie(step, dtype, s.channels_first, s.rows, s.positions, s.channels, s.regions, s.groups) =
      sizes;
  s.step = StepNamed(step), s.type = ValueTypeNamed(dtype), s.scratch_bytes = SIZE_MAX;
  return s;
}

// For each family its name, why it cannot run the call or None, its estimate, scratch bytes, counts
// and traits.
template <typename Ranking>
auto Report(const Ranking& ranking) {
  std::vector<std::tuple<const char*, std::optional<std::string>, double, size_t, Figures, Figures>>
      rows;
  for (const auto& [family, offer, microseconds] : ranking) {
    const auto cannot = offer.cannot ? std::optional<std::string>(offer.cannot) : std::nullopt;
    rows.emplace_back(family->name, cannot, microseconds, offer.scratch_bytes, offer.work.counts,
                      offer.work.traits);
  }
  return rows;
}

// What both modules have. Each adds its own `rank`. The `handlers` are those of a convolution, a
// mixer, an update and a statistic, and `suffix` ends the names of the fastest families.
template <auto kFamilies>
void DefineModule(nanobind::module_& m, nanobind::tuple handlers, const std::string& suffix) {
  m.attr("HANDLERS") = handlers;
  m.attr("FAMILY_SUFFIX") = suffix;
  m.attr("FFI_API_VERSION") = std::pair<int, int>(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("families", [] {
    std::vector<std::string> names;
    for (const auto* family : kFamilies()) names.emplace_back(family->name);
    return names;
  });
  m.def("set_costs",
        [](int architecture, const Costs& costs) { FittedCosts()[architecture] = costs; });
  m.def("kernel_name", KernelName);
  m.def("estimate", [](const std::string& kernel, const Figures& counts, const Figures& traits,
                       int architecture, int processors) {
    return Estimate(kernel, {counts, traits}, architecture, processors);
  });
  m.def("launch_counts", CountedLaunches);
  m.def("plan_count", [] { return plan_count.load(); });
}

}  // namespace rrconv
