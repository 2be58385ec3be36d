// One row of one chunk: the inner loop that all directions of the strip family share.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/strip/strip.h"

namespace rrconv::strip {

// Loads element i of a line only if bit i of `wanted` is set. The others keep stale values, which
// no mask selects.
template <typename T, int kVector, int N>
__device__ __forceinline__ void LoadLine(const T* first, int step_bytes, uint32_t wanted,
                                         Packed<T, kVector> (&line)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T* address = Advance(first, i, step_bytes);
    if (TestBit(wanted, i)) line[i] = Packed<T, kVector>::Load(address);
  }
}

__device__ __forceinline__ Entry LoadEntry(const Entry* address) {
  const uint4* halves = reinterpret_cast<const uint4*>(address);
  const uint4 bits[2] = {__ldg(halves), __ldg(halves + 1)};
  Entry entry;
  memcpy(&entry, bits, sizeof(entry));
  return entry;
}

template <int kWidth>
struct RowMasks {
  uint32_t words[4 * MaskVectors(kWidth)];  // two columns each

  __device__ __forceinline__ explicit RowMasks(const uint4* address) {
#pragma unroll
    for (int v = 0; v < MaskVectors(kWidth); ++v) {
      const uint4 bits = __ldg(address + v);
      words[4 * v] = bits.x, words[4 * v + 1] = bits.y;
      words[4 * v + 2] = bits.z, words[4 * v + 3] = bits.w;
    }
  }
};

// Calls `f(pixel, tap, channel, source value)` for each matching pair. The calls become predicated
// instructions, and groups of columns without a match are branched over. Going column by column
// lets the source value sit in the operand reuse cache, without which the register file cannot feed
// one multiply-add a cycle.
template <int kWidth, typename T, int kVector, typename F>
__device__ __forceinline__ void ForEachMatch(const RowMasks<kWidth>& masks,
                                             const Packed<T, kVector> (&columns)[Columns(kWidth)],
                                             F f) {
  constexpr int kGroup = 8;
#pragma unroll
  for (int group = 0; group < Columns(kWidth); group += kGroup) {
    if constexpr (kGroup < Columns(kWidth)) {
      uint32_t any = 0;
#pragma unroll
      for (int i = group; i < group + kGroup && i < Columns(kWidth); i += 2)
        any |= masks.words[i / 2];
      if (any == 0) continue;
    }
#pragma unroll
    for (int i = group; i < group + kGroup && i < Columns(kWidth); ++i) {
      float value[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) value[c] = columns[i][c];
#pragma unroll
      for (int t = 0; t < kStrip; ++t) {
        if (!InRange(i - t, kWidth)) continue;
        if (TestBit(masks.words[i / 2], 16 * (i % 2) + SpreadBit(t - FirstPixel(kWidth, i)))) {
#pragma unroll
          for (int c = 0; c < kVector; ++c) f(t, i - t, c, value[c]);
        }
      }
    }
  }
}

// Calls `launch(T{}, vector, chunk width)` with the plan's values as constants.
template <typename Launch>
cudaError_t WithShape(const Plan& plan, Launch launch) {
  return WithTunedType(plan.p.type, [&](auto zero) {
    if (plan.vector == 2) {
      return WithConstant<RR_STRIP_PAIR_WIDTHS>(plan.chunk_width, [&](auto width) {
        return launch(zero, std::integral_constant<int, 2>{}, width);
      });
    }
    return WithConstant<RR_STRIP_SINGLE_WIDTHS>(plan.chunk_width, [&](auto width) {
      return launch(zero, std::integral_constant<int, 1>{}, width);
    });
  });
}

}  // namespace rrconv::strip
