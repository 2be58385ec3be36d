// One row of one chunk: the inner loop that all directions of the strip family share.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/strip/strip.h"

namespace rrconv::strip {

// Values that lie `step_bytes` apart, of which those with a bit in `wanted` may be loaded.
template <typename T, int kVector>
struct StridedValues {
  const T* first;
  int step_bytes;
  uint32_t wanted;

  // No multiply-add uses a value that is not wanted, so it is left undefined. A value of 8 bytes is
  // loaded into the registers of its own address. Otherwise the compiler reuses a few address
  // registers, and each load waits for the one before.
  template <bool kWhole>
  __device__ __forceinline__ Packed<T, kVector> Load(int i) const {
    using Vector = Packed<T, kVector>;
    const T* address = Advance(first, i, step_bytes);
    if (kWhole) return Vector::Load(address);
    Vector value;
#define RR_LOAD(operands)                                                          \
  "{ .reg .pred p; .reg .b32 bit; and.b32 bit, %1, %2; setp.ne.b32 p, bit, 0; @p " \
  "ld.global.nc." operands "; }"
    if constexpr (Vector::kBytes == 8) {
      asm volatile(RR_LOAD("b64 %0, [%0]") : "+l"(address) : "r"(wanted), "r"(1u << i));
      memcpy(&value, &address, sizeof(value));
    } else if constexpr (Vector::kBytes == 4) {
      asm volatile(RR_LOAD("b32 %0, [%3]")
                   : "=r"(value.words[0])
                   : "r"(wanted), "r"(1u << i), "l"(address));
    } else {
      asm volatile(RR_LOAD("u16 %0, [%3]")
                   : "=r"(value.words[0])
                   : "r"(wanted), "r"(1u << i), "l"(address));
    }
#undef RR_LOAD
    return value;
  }
};

// Whether to take the path without masks. It gives the same bits, so a warp takes it only as one.
__device__ __forceinline__ bool AllWhole(const Entry& entry) {
  return __all_sync(__activemask(), entry.whole());
}

__device__ __forceinline__ Entry LoadEntry(const Entry* address) {
  const uint4* halves = reinterpret_cast<const uint4*>(address);
  const uint4 bits[2] = {__ldg(halves), __ldg(halves + 1)};
  Entry entry;
  memcpy(&entry, bits, sizeof(entry));
  return entry;
}

// Calls `f(pixel, tap, channel, source value, factor)` for each matching pair of a row. The factors
// are the taps or, if kByPixel, the pixels' cotangents. If kWhole, every pair matches.
//
// The calls become predicated instructions, and groups of eight columns without a match are
// branched over. Going column by column lets the source value sit in the operand reuse cache,
// without which the register file cannot feed one multiply-add a cycle.
template <int kWidth, bool kByPixel, bool kWhole, typename T, int kVector, typename Factors,
          typename F>
__device__ __forceinline__ void ForEachMatch(const uint4* row_masks,
                                             const StridedValues<T, kVector>& source,
                                             Factors factor_line, F f) {
  constexpr int kFactors = kByPixel ? kStrip : kWidth, kGroups = MaskVectors(kWidth);
  constexpr int kAtOnce =
      InHalves(sizeof(T) * kVector, kWidth) ? 2 : 4;  // groups that load together
  uint4 masks[kGroups];
  Packed<T, kVector> columns[Columns(kWidth)], packed[kFactors];
  float factors[kFactors][kVector];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
#pragma unroll
    for (int next = group; group % kAtOnce == 0 && next < group + kAtOnce && next < kGroups;
         ++next) {
      masks[next] = kWhole ? uint4{} : __ldg(row_masks + next);
#pragma unroll
      for (int i = 8 * next; i < 8 * next + 8; ++i) {
        if (i < kFactors) packed[i] = factor_line.template Load<kWhole>(i);
      }
#pragma unroll
      for (int i = 8 * next; i < 8 * next + 8; ++i) {
        if (i < Columns(kWidth)) columns[i] = source.template Load<kWhole>(i);
      }
    }
#pragma unroll
    for (int i = 8 * group; i < 8 * group + 8 && i < kFactors; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) factors[i][c] = packed[i][c];
    }
    const uint4& bits = masks[group];
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};  // two columns each
    if (!kWhole && (bits.x | bits.y | bits.z | bits.w) == 0) continue;
#pragma unroll
    for (int i = 8 * group; i < 8 * group + 8 && i < Columns(kWidth); ++i) {
      float value[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) value[c] = columns[i][c];
#pragma unroll
      for (int t = 0; t < kStrip; ++t) {
        if (!InRange(i - t, kWidth)) continue;
        if (kWhole ||
            TestBit(words[i / 2 % 4], 16 * (i % 2) + SpreadBit(t - FirstPixel(kWidth, i)))) {
#pragma unroll
          for (int c = 0; c < kVector; ++c)
            f(t, i - t, c, value[c], factors[kByPixel ? t : i - t][c]);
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
