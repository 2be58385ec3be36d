// A custom call as XLA or Python describes it, and its translation into a checked Problem.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/problem.h"

namespace rrconv {

struct ArrayType {
  std::string dtype;  // NumPy's name
  std::vector<int64_t> shape;
};

// Exported programs hold these fields as attributes, so their names and meanings are permanent.
// docs/architecture.md lists them.
struct Call {
  std::string direction, activation, family;
  std::vector<int64_t> strides, dilation, padding;  // three each; the padding before each axis
  std::vector<int64_t> pad_label;                   // one or none
  std::map<std::string, ArrayType> arrays;          // operands and results by role

  // A program may leave these out, which is the same as leaving them empty.
  std::string precision, pool;
  std::vector<int64_t> pool_input, pool_window, pool_strides,
      pool_padding;  // three each, if pooled
};

// Throws std::invalid_argument unless the arrays and attributes agree with each other, so that a
// kernel given the result stays inside its buffers.
Problem Describe(const Call& call);

}  // namespace rrconv
