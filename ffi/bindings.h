// What a module of kernels offers to Python: its handler, and what that handler will choose.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ffi/call.h"
#include "ffi/launch_counts.h"
#include "xla/ffi/api/c_api.h"

namespace rrconv {

using Ints = std::vector<int64_t>;

template <auto kChoose>
auto ChooseFor(const std::map<std::string, std::pair<std::string, Ints>>& arrays,
               const std::string& direction, const Ints& strides, const Ints& dilation,
               const Ints& padding, const Ints& pad_label, const std::string& activation,
               const std::string& family, const std::string& precision, const std::string& pool,
               const Ints& pool_input, const Ints& pool_window, const Ints& pool_strides,
               const Ints& pool_padding) {
  Call call = {direction, activation, family, strides,    dilation,    padding,      pad_label,
               {},        precision,  pool,   pool_input, pool_window, pool_strides, pool_padding};
  for (const auto& [role, array] : arrays) call.arrays[role] = {array.first, array.second};
  const auto choice = kChoose(Describe(call), family);
  std::optional<std::string> name;
  if (choice.family != nullptr) name = choice.family->name;
  return std::make_tuple(name, choice.scratch_bytes, choice.refusals);
}

template <auto kFamilies, auto kChoose>
void DefineModule(nanobind::module_& m, XLA_FFI_Handler* handler) {
  using namespace nanobind::literals;
  m.attr("FFI_API_VERSION") = std::pair<int, int>(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.def("handler", [handler] { return nanobind::capsule(reinterpret_cast<void*>(handler)); });
  const Ints none;
  m.def("choose", ChooseFor<kChoose>, "arrays"_a, "direction"_a, "strides"_a, "dilation"_a,
        "padding"_a, "pad_label"_a, "activation"_a, "family"_a, "precision"_a = "", "pool"_a = "",
        "pool_input"_a = none, "pool_window"_a = none, "pool_strides"_a = none,
        "pool_padding"_a = none,
        "Returns the family (None if all refuse), its scratch bytes, and the refusals before it.");
  m.def("families", [] {
    std::vector<std::string> names;
    for (const auto* family : kFamilies()) names.emplace_back(family->name);
    return names;
  });
  m.def("launch_counts", CountedLaunches);
}

}  // namespace rrconv
