// A lane's sums for the rows that the window spans, and the step that adds a source row to them.
#pragma once

#include "cuda/depthwise/pixels/rolling/ring.cuh"

namespace rrconv::rolling {

// Row j of each array belongs to the destination that meets the source through kernel row j, so row
// 0 is the newest.
template <Mode kMode, typename A, typename L, int kDepth, int kSide>
class RollingSums {
 public:
  static constexpr Window kWindow = {kDepth, kSide};
  static constexpr int kColumns = kQuad + kSide - 1;

  A sums[kSide][kQuad] = {}, divisors[kSide][kQuad] = {};
  L labels[kSide][kQuad] = {};

  __device__ __forceinline__ RollingSums(const Plan& plan, const Lane& lane, const Track& track)
      : plan_(plan),
        label_place_(lane.quad * kQuad * sizeof(L)),
        value_place_(lane.quad * kQuad * sizeof(A) + lane.plane * plan.line_bytes),
        factor_place_(lane.quad * kQuad * sizeof(A) + lane.plane * plan.factor_line_bytes),
        own_columns_(track.Inside(plan, lane.quad * kQuad, 1)) {
#pragma unroll 1
    for (int m = 0; m < kColumns; ++m) {
      columns_ |= uint32_t{track.SourceColumn(plan, lane.quad * kQuad + m) >= 0} << m;
    }
    if constexpr (SumsTaps(kMode)) Silence<kSide>();
  }

  // Drops the oldest row and begins a new one, which `exists` unless the track has ended.
  __device__ __forceinline__ void Roll(const char* stage, bool exists) {
#pragma unroll
    for (int i = kSide * kQuad - 1; i >= 0; --i) {
      const int j = i / kQuad, q = i % kQuad;
      sums[j][q] = j == 0 ? 0 : sums[Max(j - 1, 0)][q];
      divisors[j][q] = j == 0 ? 0 : divisors[Max(j - 1, 0)][q];
      labels[j][q] = j == 0 ? 0 : labels[Max(j - 1, 0)][q];
      own_[j][q] = j == 0 ? 0 : own_[Max(j - 1, 0)][q];
    }
    if (exists && plan_.p.labelled())
      ReadQuad(reinterpret_cast<const L*>(stage + label_place_), labels[0]);
    live_ = live_ << kQuad | (exists ? own_columns_ : 0);
    if constexpr (SumsTaps(kMode)) {
      if (exists)
        ReadQuad(reinterpret_cast<const A*>(stage + plan_.own_values + value_place_), own_[0]);
      if ((live_ & 15) != 15) Silence<1>();
    }
#pragma unroll
    for (int q = 0; q < kQuad; ++q) is_blank_checked_ &= labels[0][q] != blank_;
    if constexpr (kSkipsComparisons) {
      const L first = __shfl_sync(kAllLanes, labels[0][0], 0);
      L differences = 0;
#pragma unroll
      for (int q = 0; q < kQuad; ++q) differences |= labels[0][q] ^ first;
      const bool alike = __all_sync(kAllLanes, differences == 0 && (live_ & 15) == 15);
      rows_alike_ = !alike ? 0 : first == one_label_ ? rows_alike_ + 1 : 1;
      one_label_ = first;
    }
  }

  __device__ __forceinline__ void Add(const char* row, const A* weights,
                                      A (&tap_sums)[kSide * kSide]) {
    const Problem& p = plan_.p;
    Source source;
    Read(row + value_place_, source.values);
    if (p.labelled()) Read(row + plan_.labels + label_place_, source.labels);
    source.columns = columns_;
    if (kMode >= Mode::kBackward && p.given_factors()) {
      A factors[kColumns];
      Read(row + plan_.factors + factor_place_, factors);
      if constexpr (kMode == Mode::kQuotientBackward)
        Read(row + plan_.quotients + value_place_, source.quotients);
      // Nothing comes back from an empty window, even if its cotangent or its quotient is NaN.
#pragma unroll
      for (int m = 0; m < kColumns; ++m) {
        source.values[m] = factors[m] == 0 ? 0 : source.values[m] * factors[m];
        if (kMode == Mode::kQuotientBackward && factors[m] == 0) source.quotients[m] = 0;
      }
    }
    if (SumsTaps(kMode) && p.has_pad_label) {
#pragma unroll
      for (int m = 0; m < kColumns; ++m)
        source.columns &= ~(uint32_t{source.labels[m] == p.pad_label} << m);
    }
    if constexpr (kSkipsComparisons) {
      L differences = 0;
#pragma unroll
      for (int m = 0; m < kColumns; ++m) differences |= source.labels[m] ^ one_label_;
      const bool matches = differences == 0 && source.columns == (1 << kColumns) - 1;
      if (__all_sync(kAllLanes, matches && rows_alike_ >= kSide)) {
        return AddProducts<false>(source, weights, tap_sums);
      }
    }
    if (source.columns != (1 << kColumns) - 1) Blank(source);
    if (SumsTaps(kMode) && (~live_ & (1 << kSide * kQuad) - 1) != 0) {
      const auto has_unused = [&] {
        bool found = false;
#pragma unroll
        for (int m = 0; m < kColumns; ++m) found |= source.labels[m] == unused_;
        return found;
      };
      while (has_unused()) {
        unused_ = NextCandidate(unused_);
        is_blank_checked_ = false;
        Silence<kSide>();
      }
    }
    AddProducts<true>(source, weights, tap_sums);
  }

 private:
  // With few taps that saves nothing. With many and all their sums, the second copy of the step
  // would not fit in the instruction cache.
  static constexpr bool kSkipsComparisons =
      kWindow.taps() > 9 && !(SumsTaps(kMode) && kWindow.taps() > 64);

  struct Source {
    A values[kColumns], quotients[kColumns];
    L labels[kColumns] = {};
    uint32_t columns;  // a bit for each that may count
  };

  template <typename V>
  static __device__ __forceinline__ void Read(const char* from, V (&columns)[kColumns]) {
    V quads[3 * kQuad];
#pragma unroll
    for (int i = 0; i < 3 * kQuad; i += kQuad)
      ReadQuad(reinterpret_cast<const V*>(from) + i, quads + i);
#pragma unroll
    for (int m = 0; m < kColumns; ++m) columns[m] = quads[kWindow.margin() + m];
  }

  // Pixels that are not the track's must add nothing to the kernel gradient. They get a label that
  // no source has, which `Add` sees to.
  template <int kRows>
  __device__ __forceinline__ void Silence() {
#pragma unroll
    for (int i = 0; i < kRows * kQuad; ++i) {
      if (!TestBit(live_, i)) labels[i / kQuad][i % kQuad] = unused_;
    }
  }

  // Gives the columns that may not count a label that none of the lane's pixels has.
  __device__ __forceinline__ void Blank(Source& source) {
    const auto has_blank = [&] {
      bool found = false;
#pragma unroll
      for (int i = 0; i < kSide * kQuad; ++i) found |= labels[i / kQuad][i % kQuad] == blank_;
      return found;
    };
    if (!is_blank_checked_) {
      while (has_blank()) blank_ = NextCandidate(blank_);
      is_blank_checked_ = true;
    }
#pragma unroll
    for (int m = 0; m < kColumns; ++m) {
      if (!TestBit(source.columns, m)) source.labels[m] = blank_;
    }
  }

  template <bool kCompares>
  __device__ __forceinline__ void AddProducts(const Source& source, const A* weights_in,
                                              A (&tap_sums)[kSide * kSide]) {
    constexpr bool kDivides = kMode == Mode::kNormalizedGather;
    A weights[kWindow.plane_weights()], terms[kWindow.plane_weights()];
    // A kernel row at a time keeps few weights in registers.
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int i = RoundUp(j * kSide, kQuad); i < (j + 1) * kSide; i += kQuad) {
        if (kMode != Mode::kKernelGrad) ReadQuad(weights_in + i, weights + i);
        if (kDivides && kCompares) ReadQuad(weights_in + plan_.terms + i, terms + i);
      }
      if constexpr (kDivides && !kCompares) {
        const A row_sum = weights_in[2 * plan_.terms + j];
#pragma unroll
        for (A& divisor : divisors[j]) divisor += row_sum;
      }
#pragma unroll
      for (int m = 0; m < kColumns; ++m) {
#pragma unroll
        for (int q = 0; q < kQuad; ++q) {
          if (!InRange(m - q, kSide)) continue;
          const int tap = j * kSide + m - q;
          A own = own_[j][q];
          if constexpr (kMode == Mode::kQuotientBackward) own -= source.quotients[m];
          if (kCompares && source.labels[m] != labels[j][q]) continue;
          if constexpr (kMode != Mode::kKernelGrad)
            sums[j][q] = fma(source.values[m], weights[tap], sums[j][q]);
          if constexpr (kDivides && kCompares) divisors[j][q] += terms[tap];
          if constexpr (SumsTaps(kMode)) tap_sums[tap] = fma(source.values[m], own, tap_sums[tap]);
        }
      }
    }
  }

  const Plan& plan_;
  const int label_place_, value_place_, factor_place_;
  const uint32_t own_columns_;  // a bit for each pixel of the quad that lies in the image
  uint32_t columns_ = 0;        // and for each source column that is not padding
  uint32_t live_ = 0;           // and for each pixel of the rows that is the track's
  A own_[kSide][kQuad] = {};    // x or dy, whichever the source is not
  int unused_ = INT32_MAX, blank_ = INT32_MIN;
  bool is_blank_checked_ = false;  // against all the rows
  L one_label_ = 0;
  int rows_alike_ = 0;  // the newest rows in which the whole warp has that label
};

}  // namespace rrconv::rolling
