// The CPU's kernel families, and the choice between them.
#pragma once

#include <string>

#include "core/choice.h"
#include "cpu/mixer/job.h"

namespace rrconv::cpu {

// A family is a method on an instruction set, such as "depthwise-avx2". No plan depends on any
// other fact about the processor, so results have the same bits with any number of threads.
struct Processor {
  static constexpr int architecture = 0, multiprocessors = 1;
};
using Family = BasicFamily<Processor, std::function<Job(const Buffers&)>>;
using Ranking = std::vector<BasicChoice<Family>>;

struct SupportedSet {
  std::string suffix;  // of its families' names, such as "-avx2"
  const InstructionSet* instructions;
};

// The instruction sets of this processor, best first.
const std::vector<SupportedSet>& SupportedSets();

// The families that this processor can run, with its best instruction set first.
const std::vector<const Family*>& Families();

// A nonempty `only` names the one candidate.
Ranking Rank(const Problem& problem, std::string_view only);

}  // namespace rrconv::cpu
