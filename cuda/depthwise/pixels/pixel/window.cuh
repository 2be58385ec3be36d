// Slides the window over a thread's run, in the halo that shared memory holds.
#pragma once

#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/pixel/tile.cuh"

namespace rrconv::pixel {

// The bitwise or of f(label) over this lane's share of its warp's halo.
template <typename L, typename F>
__device__ __forceinline__ L ScanHalo(const Plan& plan, const Seat& seat, F f) {
  const int lane = threadIdx.x % 32;
  const int height = plan.halo.height - plan.tile.height + kWarpHeight;
  const int width = plan.halo.width - plan.tile.width + kWarpWidth;
  const L* labels =
      Shared<L>(plan.labels.offset) + seat.warp_row * plan.halo.pitch + seat.warp_column;
  L found = 0;
  const auto scan = [&](int row, int column) {
    L quad[kQuad];
    ReadQuad(labels + row * plan.halo.pitch + column, quad);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) found |= f(quad[i]);
  };
#pragma unroll 1
  for (int row = lane; row < height; row += 32) {
#pragma unroll
    for (int column = 0; column < kWarpWidth; column += kQuad) scan(row, column);
#pragma unroll 1
    for (int column = kWarpWidth; column < width; column += kQuad) scan(row, column);
  }
  return found;
}

// Whether this warp's pixels and their halo all have one label. Finding that out costs about as
// much as it saves on a small window, for which the answer is always no.
template <typename L>
__device__ __forceinline__ bool SeesOneLabel(const Plan& plan, const Seat& seat, const Pass& pass,
                                             const Run<L>& run) {
  constexpr int kFewestTaps = 12;
  if (pass.rows.count * pass.columns.count < kFewestTaps) return false;
  const L first = __shfl_sync(kAllLanes, run.labels[0], 0);
  L differences = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) differences |= run.labels[i] ^ first;
  if (__any_sync(kAllLanes, differences != 0)) return false;
  return !__any_sync(kAllLanes,
                     ScanHalo<L>(plan, seat, [&](L label) { return label ^ first; }) != 0);
}

// Gives the pixels that are not live a label that is nowhere in their warp's halo.
template <typename L>
__device__ __forceinline__ void SilenceDeadPixels(const Plan& plan, const Seat& seat, Run<L>& run) {
  int unused = INT32_MAX;
  const auto is_unused = [&](L label) { return label == unused; };
  while (__any_sync(kAllLanes, ScanHalo<L>(plan, seat, is_unused))) unused = NextCandidate(unused);
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.labels[i] = TestBit(run.live, i) ? run.labels[i] : unused;
}

// Returns the warp's total of sums[lane / (32 / N)]. At each step a lane keeps one half of its
// values and hands its partner the other, so N totals take little more than N shuffles.
template <int N, int kDistance = 16, typename A>
__device__ __forceinline__ A SumOverLanes(A* sums) {
  if constexpr (kDistance == 0) {
    return sums[0];
  } else if constexpr (N == 1) {
    sums[0] += __shfl_xor_sync(kAllLanes, sums[0], kDistance);
    return SumOverLanes<1, kDistance / 2>(sums);
  } else {
    const bool upper = threadIdx.x & kDistance;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const A low = sums[i], high = sums[i + N / 2];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    }
    return SumOverLanes<N / 2, kDistance / 2>(sums);
  }
}

constexpr int kLanesPerTotal = 32 / kQuad;

// What a thread holds for its run, besides the labels. Each mode uses some.
template <typename A>
struct RunValues {
  A sums[kRun] = {}, divisors[kRun] = {};
  A own[kRun];  // x or dy, whichever the halo does not hold
};

// Where a thread is in the halo and among the weights, as shared addresses. The compiler keeps them
// in registers instead of working them out again for each row.
struct Cursor {
  uint32_t values, labels, weights, totals;

  template <typename V>
  static __device__ __forceinline__ V* At(uint32_t& address) {
    asm volatile("" : "+r"(address));
    return static_cast<V*>(__cvta_shared_to_generic(address));
  }
};

// One row of a chunk of the window, in which tap k of output i reads source i + k. Without
// kCompares every pair matches.
template <Mode kMode, bool kCompares, typename A, typename L>
class ChunkRow {
 public:
  // Longer chunks would load less, but their code would not fit in the instruction cache.
  static constexpr int kTaps = sizeof(A) == 8 || sizeof(L) == 8 ? kQuad
                               : kMode >= Mode::kBackward       ? 2 * kQuad
                                                                : 4 * kQuad;

  __device__ __forceinline__ ChunkRow(const Plan& plan, const Run<L>& run, RunValues<A>& mine,
                                      Cursor& cursor)
      : plan_(plan),
        run_(run),
        mine_(mine),
        values_in_(Cursor::At<A>(cursor.values)),
        labels_in_(kCompares ? Cursor::At<L>(cursor.labels) : nullptr),
        weights_(kMode != Mode::kKernelGrad ? Cursor::At<A>(cursor.weights) : nullptr),
        totals_(SumsTaps(kMode) ? Cursor::At<A>(cursor.totals) : nullptr) {}

  // Adds taps [begin, end), of which the first is in the first quad. Without kCompares all outputs
  // have the same divisor, which goes to `divisor`.
  __device__ __forceinline__ void Add(int begin, int end, A& divisor) {
#pragma unroll
    for (int i = 0; i < kRun; i += kQuad) Read(i);
    A weights[kQuad], sums[kQuad] = {};
    if (kMode != Mode::kKernelGrad) ReadQuad(weights_, weights);
    Read(kRun);
    if (kWholeQuads) AddTaps<kQuad>(0, weights, sums, divisor);
#pragma unroll
    for (int k = 0; !kWholeQuads && k < kQuad; ++k) {
      if (k >= begin && k < end) AddTaps(k, weights + k, sums + k, divisor);
    }
    AddToTotals(AddFrom<kQuad>(end, sums, divisor), sums);
  }

 private:
  // The kernel gradient alone may sum taps that the window lacks, since nothing reads their totals.
  static constexpr bool kWholeQuads = kMode == Mode::kKernelGrad;

  // Whole quads of taps have no branch between them. `sums` are those of the quad before, whose
  // shuffles overlap this one's products. Returns the first tap of the quad whose sums it leaves
  // there.
  template <int k>
  __device__ __forceinline__ int AddFrom(int end, A (&sums)[kQuad], A& divisor) {
    if constexpr (k < kTaps) {
      A weights[kQuad];
      const auto start = [&] {
        if (kMode != Mode::kKernelGrad) ReadQuad(weights_ + k, weights);
        AddToTotals(k - kQuad, sums);
#pragma unroll
        for (A& sum : sums) sum = 0;
      };
      if (kWholeQuads ? k < end : k + kQuad <= end) {
        Read(kRun + k);
        start();
        AddTaps<kQuad>(k, weights, sums, divisor);
        return AddFrom<k + kQuad>(end, sums, divisor);
      }
      if (!kWholeQuads && k < end) {
        start();
        AddTaps(k, weights, sums, divisor);
        if (k + 1 < end) {
          Read(kRun + k);
          AddTaps(k + 1, weights + 1, sums + 1, divisor);
          if (k + 2 < end) AddTaps(k + 2, weights + 2, sums + 2, divisor);
        }
        return k;
      }
    }
    return k - kQuad;
  }

  __device__ __forceinline__ void Read(int i) {
    ReadQuad(values_in_ + i, values_ + i);
    if constexpr (kCompares) ReadQuad(labels_in_ + i, labels_ + i);
    if constexpr (kMode == Mode::kQuotientBackward) {
      const char* quotients = reinterpret_cast<const char*>(values_in_) + plan_.quotients.offset;
      ReadQuad(reinterpret_cast<const A*>(quotients) + i, quotients_ + i);
    }
  }

  // Adds kCount taps from k on. A tap's sum is a chain of dependent operations, so the taps take
  // turns.
  template <int kCount = 1>
  __device__ __forceinline__ void AddTaps(int k, const A* weights, A* tap_sums, A& divisor) {
    constexpr bool kDivides = kMode == Mode::kNormalizedGather;
    A terms[kCount];
#pragma unroll
    for (int j = 0; kDivides && j < kCount; ++j) {
      terms[j] = DivisorTerm(plan_.p, weights[j]);
      if (!kCompares) divisor += terms[j];
    }
#pragma unroll
    for (int pair = 0; pair < kRun * kCount; ++pair) {
      const int i = pair / kCount, j = pair % kCount;
      const A value = values_[i + k + j];
      A own = 0;
      if constexpr (SumsTaps(kMode)) own = mine_.own[i];
      if constexpr (kMode == Mode::kQuotientBackward) own -= quotients_[i + k + j];
      if constexpr (kCompares && kMode >= Mode::kBackward && sizeof(A) == 4 && sizeof(L) == 4) {
        // As one statement, or the compiler parts the two and has to store the comparisons.
        asm("{ .reg .pred equal; setp.eq.s32 equal, %2, %3;"
            "  @equal fma.rn.f32 %0, %4, %5, %0; @equal fma.rn.f32 %1, %4, %6, %1; }"
            : "+f"(mine_.sums[i]), "+f"(tap_sums[j])
            : "r"(labels_[i + k + j]), "r"(run_.labels[i]), "f"(value), "f"(weights[j]), "f"(own));
      } else if (!kCompares || labels_[i + k + j] == run_.labels[i]) {
        if constexpr (kMode != Mode::kKernelGrad)
          mine_.sums[i] = fma(value, weights[j], mine_.sums[i]);
        if constexpr (kDivides && kCompares) mine_.divisors[i] += terms[j];
        if constexpr (SumsTaps(kMode)) tap_sums[j] = fma(value, own, tap_sums[j]);
      }
    }
  }

  __device__ __forceinline__ void AddToTotals(int k, A* sums) const {
    if constexpr (SumsTaps(kMode)) {
      const A total = SumOverLanes<kQuad>(sums);
      if (threadIdx.x % kLanesPerTotal == 0) totals_[k] += total;
    }
  }

  const Plan& plan_;
  const Run<L>& run_;
  RunValues<A>& mine_;
  const A* values_in_;
  const L* labels_in_;
  const A* weights_;
  A* totals_;
  A values_[kRun + kTaps], quotients_[kRun + kTaps];
  L labels_[kRun + kTaps];
};

// Passes are numbered by `index`.
template <Mode kMode, bool kCompares, typename A, typename L>
__device__ __forceinline__ void AddPass(const Plan& plan, const Seat& seat, const Pass& pass,
                                        int index, const Run<L>& run, RunValues<A>& mine) {
  using Row = ChunkRow<kMode, kCompares, A, L>;
  A divisor = 0;
#pragma unroll 1
  for (int column = 0; column < plan.shift + pass.columns.count; column += Row::kTaps) {
    const auto weight = [&](int owner) {
      return ((owner * plan.passes + index) * plan.pass_weights + column) * sizeof(A);
    };
    Cursor cursor = {
        SharedAddress((seat.OwnPlace(plan.halo) + column) * sizeof(A)),
        SharedAddress(plan.labels.offset + (seat.Place(plan.halo) + column) * sizeof(L)),
        SharedAddress(plan.weights_offset + weight(seat.plane)),
        SharedAddress(plan.totals_offset + weight(threadIdx.x / 32)) +
            threadIdx.x % 32 / kLanesPerTotal * unsigned{sizeof(A)}};
    const int begin = plan.shift - column, end = begin + pass.columns.count;
#pragma unroll 1
    for (int rows = pass.rows.count; rows > 0; --rows) {
      Row(plan, run, mine, cursor).Add(begin, end, divisor);
      cursor.values += plan.halo.pitch * sizeof(A);
      cursor.labels += plan.halo.pitch * sizeof(L);
      cursor.weights += plan.weight_pitch * sizeof(A);
      cursor.totals += plan.weight_pitch * sizeof(A);
    }
  }
  if constexpr (kMode == Mode::kNormalizedGather && !kCompares) {
#pragma unroll
    for (A& own : mine.divisors) own += divisor;
  }
}

}  // namespace rrconv::pixel
