// Splits the calls of a token mixer into tasks.
#pragma once

#include "cpu/job.h"

namespace rrconv::cpu {

Job MakeJob(const Update& update, const InstructionSet& instructions);

// Throws std::invalid_argument if a backward pass has too little scratch memory for one run.
Job MakeJob(const PackedMixer& mixer, const InstructionSet& instructions);

// What a backward pass can use.
size_t ScratchBytes(const PackedMixer& mixer);

}  // namespace rrconv::cpu
