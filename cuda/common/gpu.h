// The facts about a GPU that launches are planned with.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/common/problem.h"

namespace rrconv {

struct Gpu {
  const char* name;

  // These decide only what is fastest. A plan made with any values of them gives right results.
  int architecture;  // 90 for sm_90
  int multiprocessors, threads_per_multiprocessor, shared_per_multiprocessor;

  // These decide what can run.
  int shared_per_block;
  bool runs_wgmma;  // it is a Hopper GPU, and this build has code for sm_90a

  // This GPU's facts, limited to what another can run. A plan made with them runs on that one.
  Gpu Within(const Gpu& other) const {
    Gpu limited = *this;
    limited.shared_per_block = std::min(shared_per_block, other.shared_per_block);
    limited.runs_wgmma &= other.runs_wgmma;
    return limited;
  }

  int64_t threads() const { return int64_t{multiprocessors} * threads_per_multiprocessor; }

  // The blocks that a multiprocessor runs at once, if their registers allow `most`. The driver
  // takes 1 KB of shared memory for each.
  int Occupancy(int most, int shared_bytes) const {
    return std::clamp(shared_per_multiprocessor / (shared_bytes + 1024), 1, most);
  }
};

// The shared memory that every GPU from sm_80 on can give a block.
constexpr int kPortableSharedBytes = 99 << 10;

// The GPU that a program is planned for where none is at hand.
extern const Gpu kH100;

// One GPU of each architecture. A program reserves enough scratch memory for all of them.
const std::vector<Gpu>& KnownGpus();

// Throws std::runtime_error if the driver cannot tell.
Gpu QueryGpu(int ordinal);

}  // namespace rrconv
