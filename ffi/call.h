// A custom call as XLA or Python describes it, and its translation into a checked Problem.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/problem.h"

namespace rrconv {

// Positions along an axis, batch indices and channel indices are 32-bit in every kernel.
constexpr int64_t kMaxExtent = int64_t{1} << 30;

struct ArrayType {
  std::string dtype;  // NumPy's name
  std::vector<int64_t> shape;
};

// Exported programs hold these fields as attributes, so their names and meanings are permanent.
// docs/formats.md lists them.
struct Call {
  std::string direction, activation, family;
  std::vector<int64_t> strides, dilation, padding;  // three each; the padding before each axis
  std::vector<int64_t> pad_label;                   // one or none
  std::map<std::string, ArrayType> arrays;          // operands and results by role

  // A program may leave these out, which is the same as leaving them empty.
  std::string precision, pool, normalize, reduction, layout;
  std::string padding_mode;  // three names, separated by spaces
  std::vector<int64_t> pool_input, pool_window, pool_strides,
      pool_padding;  // three each, if pooled
};

// Calls `f(name, field, whether a program must have it)` for each attribute.
template <typename F>
void ForEachAttribute(Call& call, F f) {
  f("direction", call.direction, true);
  f("activation", call.activation, true);
  f("family", call.family, true);
  f("strides", call.strides, true);
  f("dilation", call.dilation, true);
  f("padding", call.padding, true);
  f("pad_label", call.pad_label, true);
  f("precision", call.precision, false);
  f("normalize", call.normalize, false);
  f("reduction", call.reduction, false);
  f("layout", call.layout, false);
  f("padding_mode", call.padding_mode, false);
  f("pool", call.pool, false);
  f("pool_input", call.pool_input, false);
  f("pool_window", call.pool_window, false);
  f("pool_strides", call.pool_strides, false);
  f("pool_padding", call.pool_padding, false);
}

// These throw std::invalid_argument if there is none.
Activation ActivationNamed(std::string_view name);
ValueType ValueTypeNamed(const std::string& name);

// Throws std::invalid_argument unless the arrays and attributes agree with each other, so that a
// kernel given the result stays inside its buffers.
Problem Describe(const Call& call);

}  // namespace rrconv
