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

// The families that this processor can run, with its best instruction set first.
const std::vector<const Family*>& Families();

// A nonempty `only` names the one candidate.
Ranking Rank(const Problem& problem, std::string_view only);

// The kernels for packed mixers, or the one for pools of states, on an instruction set. They take
// every such call.
struct MixerFamily {
  std::string name;
  const InstructionSet* instructions;
};
const std::vector<MixerFamily>& MixerFamilies();  // fastest first
const std::vector<MixerFamily>& UpdateFamilies();

}  // namespace rrconv::cpu
