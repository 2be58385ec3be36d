// The CPU's kernel families, and the choice between them.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "cpu/job.h"

namespace rrconv::cpu {

// A method on an instruction set, such as "depthwise-avx2".
struct Family {
  const char* name;
  Method method;
  const InstructionSet* instructions;
};

// The families that this processor can run, fastest first.
const std::vector<const Family*>& Families();

struct Choice {
  const Family* family = nullptr;  // null if every candidate refused
  size_t scratch_bytes = 0;
  std::vector<std::pair<const char*, const char*>> refusals;  // family name and reason
};

// The first family that takes the problem. A nonempty `only` names the one candidate.
Choice Choose(const Problem& problem, std::string_view only = {});

}  // namespace rrconv::cpu
