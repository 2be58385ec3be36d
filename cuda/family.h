// Kernel families, and the choice between them.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "cuda/common/problem.h"

namespace rrconv {

// A family never sees an empty problem. Its launcher only enqueues work on the stream (no
// allocation, no waiting), writes every element of every result, and sums in a fixed order.
struct Family {
  const char* name;
  // Why the family cannot run the problem, or should leave it to a later one. Null takes it.
  const char* (*refusal)(const Problem&);
  size_t (*scratch_bytes)(const Problem&);
  cudaError_t (*launch)(const Problem&, const Buffers&, cudaStream_t);
};

// Every family, fastest first.
const std::vector<const Family*>& Families();

struct Choice {
  const Family* family = nullptr;  // null if every candidate refused
  size_t scratch_bytes = 0;
  std::vector<std::pair<const char*, const char*>> refusals;  // family name and reason
};

// The first family that takes the problem. A nonempty `only` names the one candidate.
Choice Choose(const Problem& problem, std::string_view only = {});

}  // namespace rrconv
