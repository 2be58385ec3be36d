// The stages of work that compute a problem.
#pragma once

#include <functional>
#include <vector>

#include "cpu/pass.h"

namespace rrconv::cpu {

enum class Method { kPixel, kDepthwise, kGrouped, kMaximum };

// A stage is split further until it has this many tasks.
constexpr int64_t kEnoughTasks = 32;
// Vector operations that take about as long as waking a thread.
constexpr double kWorkPerThread = 3e4;

// Tasks that may run in any order and on any threads. No two write the same memory.
struct Stage {
  std::function<void(int64_t task)> run;
  int64_t tasks;
};

// A stage starts when the one before it has ended.
struct Job {
  std::vector<Stage> stages;
  size_t scratch_bytes = 0;
  int64_t useful_threads = 1;  // more would take longer to wake than to do their share
};

// Of the forward pass, or if `transposed` of the input gradient.
Blocking BlockingOf(const Problem& problem, Method method, bool transposed, int vector_bytes);

Job MakeJob(const Problem& problem, const Buffers& buffers, Method method,
            const InstructionSet& instructions);

// Enough for every instruction set, so that a compiled program can move to another machine.
size_t ScratchBytes(const Problem& problem, Method method);

}  // namespace rrconv::cpu
