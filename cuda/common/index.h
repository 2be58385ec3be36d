// Integer helpers for launch planning and thread indexing.
#pragma once

#include <algorithm>
#include <climits>

#include "cuda/common/problem.h"

namespace rrconv {

RR_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
RR_HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
RR_HOST_DEVICE constexpr int Min(int a, int b) { return a < b ? a : b; }
RR_HOST_DEVICE constexpr int Max(int a, int b) { return a < b ? b : a; }
RR_HOST_DEVICE constexpr bool InRange(int i, int size) {
  return static_cast<unsigned>(i) < static_cast<unsigned>(size);
}

// Division of a nonnegative int by a positive one that is known at launch, as a multiplication.
class FastDivisor {
 public:
  FastDivisor(int64_t value = 1) : value_(static_cast<int>(value)) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    magic_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  RR_HOST_DEVICE operator int() const { return value_; }

  // Returns n % divisor and leaves n / divisor in n. Repeated calls split a flat index into its
  // coordinates, innermost first.
  RR_HOST_DEVICE int DivMod(int& n) const {
    const uint32_t high = static_cast<uint32_t>(uint64_t{magic_} * static_cast<uint32_t>(n) >> 32);
    const int quotient = static_cast<int>((high + static_cast<uint32_t>(n)) >> shift_);
    const int remainder = n - quotient * value_;
    n = quotient;
    return remainder;
  }

 private:
  int value_;
  uint32_t magic_, shift_ = 0;
};

// How a depthwise kernel spreads channels over threads: `lanes` neighbouring threads cover one
// slice of a pixel's channel vectors, and a block has `rows` such groups of threads.
struct ChannelSplit {
  int vectors;
  FastDivisor lanes, slices;
  int rows;

  ChannelSplit() = default;
  ChannelSplit(int vectors, int max_lanes, int threads) : vectors(vectors) {
    // A power of two that divides the vectors keeps every group inside one cache line.
    const int aligned = std::min(vectors & -vectors, max_lanes);
    lanes = 4 * aligned >= max_lanes ? aligned : CeilDiv(vectors, CeilDiv(vectors, max_lanes));
    slices = CeilDiv(vectors, lanes);
    rows = threads / lanes;
  }

  int threads() const { return lanes * rows; }
};

// The integers of [begin, end).
struct Range {
  int begin, end;

  // Those i for which `first + i * step` lies in [0, size).
  RR_HOST_DEVICE Range Inside(int first, int step, int size) const {
    if (step < 0) first = size - 1 - first, step = -step;
    if (first >= size) return {0, 0};
    uint32_t before = Max(-first, 0), last = uint32_t(size - 1) - first;
    if (step > 1) before = (before + step - 1) / step, last /= step;
    const int new_end = last < uint32_t(end) ? last + 1 : end;
    return {Min(Max(begin, before), new_end), new_end};
  }

  RR_HOST_DEVICE uint32_t Bits() const { return (1u << end) - (1u << begin); }
};

// Hands out offsets in shared or scratch memory.
template <typename Offset>
struct Arena {
  Offset size = 0;

  Offset Take(int64_t bytes, int alignment = 128) {
    const Offset offset = RoundUp(size, alignment);
    size = offset + RoundUp(bytes, alignment);
    return offset;
  }

  // Points `array` at room for `count` elements. Null `memory` serves to find the size.
  template <typename T>
  void Place(T*& array, void* memory, int64_t count, int alignment = 128) {
    const Offset offset = Take(count * sizeof(T), alignment);
    array = memory ? reinterpret_cast<T*>(static_cast<char*>(memory) + offset) : nullptr;
  }
};

// The most that the products of one int8 result can add up to.
RR_HOST_DEVICE int64_t LargestInt8Sum(const Problem& p) {
  return 128 * 128 * p.taps() * p.in_per_group;
}

// A call's scratch memory stays under one activation plus 64 MB. Partial sums may take this much,
constexpr int64_t kPartialSumBytes = 24 << 20;

// and this much is left for tables with an entry for each pixel.
inline int64_t TableBudget(const Problem& p) {
  const int64_t in = p.in_pixels() * p.in_channels(), out = p.out_pixels() * p.out_channels();
  const int64_t result = p.direction == Direction::kInputGrad ? in : out;
  const int64_t values = p.depthwise() ? result : std::max(in, out);
  return p.batch() * values * SizeOf(p.type) + (32 << 20) - p.scratch_taken;
}

}  // namespace rrconv
