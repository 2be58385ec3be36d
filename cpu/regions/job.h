// Statistics within regions, split into tasks.
//
// A task takes a *chunk* of a row's positions and a *strip* of the channels. In a reduction it has
// tallies of its own for every region, in float64, which a second stage merges in a fixed order.
#pragma once

#include "core/statistics.h"
#include "cpu/job.h"

namespace rrconv::cpu {

// The values that a task works on at a time, which stay in the L1 cache.
constexpr int kStatisticTile = 2048;
// Tables are aligned and padded to this many bytes, the longest vector.
constexpr int kLongestVector = 64;

// It depends on the call alone, and keeps within `scratch_bytes` if it can.
struct StatisticPlan : Statistic {
  int chunks, strips, strip, padded_channels;
  // In scratch memory: a norm's coefficients, (rows, regions, 5, channels); the positions that each
  // task found of each region; and the tallies, (rows, chunks, regions, padded channels).
  size_t sizes_offset, tallies_offset, needed_bytes;

  explicit StatisticPlan(const Statistic& call);

  bool has_coefficients() const { return IsOfNorm(step) && step != Step::kMoments; }
  template <typename E>
  E* Scratch(size_t offset) const {
    const uintptr_t start = CeilDiv(reinterpret_cast<uintptr_t>(scratch), kLongestVector);
    return reinterpret_cast<E*>(start * kLongestVector + offset);
  }
};

// The first and the last take a range of (rows, regions), and the other (rows, chunks, strips).
struct StatisticKernels {
  void (*find_coefficients)(const StatisticPlan&, Share);
  void (*walk)(const StatisticPlan&, int64_t task);
  void (*finish)(const StatisticPlan&, Share);
};

Job MakeJob(const Statistic& call, const InstructionSet& instructions);

}  // namespace rrconv::cpu
