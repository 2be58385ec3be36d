// The gather kernel's copy of the weights, in which a thread's taps lie side by side. One load then
// fetches several, and needs neither an address of its own nor a condition.
//
// A *line* is the taps of one row of one chunk, for all channels. The copy is made of 16-byte
// vectors, numbered (set, depth tap, row tap, line of the row, vector / 32, load, vector % 32).
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/strip/strip.h"

namespace rrconv::strip {

// A thread's taps of one line, to be loaded in order. Those that do not exist are zero.
template <typename T, int kVector>
struct WeightLine {
  const uint4* first;
  uint32_t words[4];

  template <bool kWhole>
  __device__ __forceinline__ Packed<T, kVector> Load(int tap) {
    constexpr int kBytes = Packed<T, kVector>::kBytes;
    const int byte = tap * kBytes % 16;
    if (byte == 0) {
      asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "l"(first + tap * kBytes / 16 * 32));
    }
    if constexpr (kBytes == 8) {
      return {{words[byte / 4], words[byte / 4 + 1]}};
    } else {
      return {{words[byte / 4] >> byte % 4 * 8}};
    }
  }
};

// The first vector of a vector of channels, within a line.
__device__ __forceinline__ int FirstUnit(const Plan& plan, int vector) {
  return vector / 32 * 32 * plan.line_loads + vector % 32;
}

// Fills one vector of the copy, 16 bits at a time so that one kernel serves every type.
__device__ __forceinline__ void CopyWeights(const Plan& plan, const Pass& pass, int unit) {
  const Problem& p = plan.p;
  int rest = unit / 32;
  const int load = plan.line_loads.DivMod(rest),
            vector = plan.line_slices.DivMod(rest) * 32 + unit % 32;
  int x = plan.line_phases.DivMod(rest);
  x += plan.chunk_blocks.DivMod(rest) * plan.chunk_width * abs(plan.across.tap);
  const int row = plan.kernel_rows.DivMod(rest), set = pass.first_set + rest;
  if (rest >= pass.sets || vector >= plan.split.vectors) return;
  if (plan.g.transposed) x = p.width.taps - 1 - x;

  const int value_halves = p.type == ValueType::kF32 ? 2 : 1, halves = value_halves * plan.vector;
  const int64_t first_tap = p.steps.kernel(set, 0) * p.taps() + row * p.width.taps;
  const uint16_t* kernel = static_cast<const uint16_t*>(plan.b.kernel) + int64_t{vector} * halves;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int tap = x + (8 * load + i >> halves / 2) * plan.across.tap;
    if (!InRange(tap, p.width.taps)) continue;
    const uint32_t half =
        __ldg(kernel + (first_tap + tap) * p.groups * value_halves + (i & halves - 1));
    words[i / 2] |= half << i % 2 * 16;
  }
  plan.weights[unit] = {words[0], words[1], words[2], words[3]};
}

}  // namespace rrconv::strip
