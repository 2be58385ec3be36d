// What a warp does for rows of packed documents, whether or not it has a ring.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/mixer/tokens.cuh"

namespace rrconv::mixer {

// Gives the masks of a strand's positions from `begin` on, 32 at a time. Those from `end` on have
// no taps.
class LabelReader {
 public:
  __device__ __forceinline__ LabelReader(const PackedMixer& m, const Strand& strand, int begin,
                                         int end)
      : m_(m),
        strand_(strand),
        token_(begin + threadIdx.x % 32),
        end_(end),
        earlier_(Load(token_ - 32)),
        own_(Load(token_)) {}

  __device__ __forceinline__ TokenMasks operator()() {
    const int lane = threadIdx.x % 32;
    const bool live = token_ < end_ && !(m_.has_pad_label && own_ == m_.pad_label);
    TokenMasks masks;
    masks.stored = __ballot_sync(kAllLanes, token_ < end_);
    masks.counts[0] = __ballot_sync(kAllLanes, live);
#pragma unroll
    for (int back = 1; back < kTaps; ++back) {
      const int64_t other =
          __shfl_sync(kAllLanes, lane + back < 32 ? own_ : earlier_, (lane - back) & 31);
      masks.counts[back] = __ballot_sync(kAllLanes, live && other == own_ && back < m_.window &&
                                                        token_ - back >= -m_.past_count());
    }
    earlier_ = own_;
    own_ = Load(token_ += 32);
    return masks;
  }

 private:
  __device__ __forceinline__ int64_t Load(int token) const {
    const bool exists = m_.regions && token >= -m_.past_count() && token < end_;
    return exists ? LoadLabel(m_.labels, m_.regions, strand_.LabelIndex(token)) : 0;
  }

  const PackedMixer& m_;
  const Strand strand_;
  int token_;
  const int end_;
  int64_t earlier_, own_;
};

// `index` numbers the (row, run, phase).
template <bool kMayDilate>
__device__ __forceinline__ Span FindSpan(const PackedMixer& m, const Runs& runs, int index) {
  const int phase = kMayDilate ? runs.phases.DivMod(index) : 0, run = runs.per_strand.DivMod(index);
  return Span(kMayDilate ? m.StrandOf(index, phase) : WholeRow(m, index), run * runs.length,
              runs.length);
}

// Clears the gradient of the columns that no operand reads, for up to a group of tokens that lie
// `step` apart. A warp for each slice takes its share.
template <typename T>
__device__ __forceinline__ void ClearGaps(const PackedMixer& m, int slices, int slice, int token,
                                          int step, int count) {
#pragma unroll 1
  for (int g = 0; g < PackedMixer::kMostGaps && m.gaps[g].channels > 0; ++g) {
#pragma unroll 1
    for (int channel = (slice * 32 + threadIdx.x % 32) * kChannels<T>; channel < m.gaps[g].channels;
         channel += slices * 32 * kChannels<T>) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        Vector<T>{}.StoreIf(i < count, Row<T>(m.gaps[g].columns, token + i * step, channel));
    }
  }
}

// Where a split's gradients go: of the weights that reach this far back, or at kTaps of the bias.
__device__ __forceinline__ float* PartialSums(const PackedMixer& m, int split, int back) {
  const int row = back == kTaps ? m.window : m.window - 1 - back;
  return static_cast<float*>(m.scratch) + (int64_t{split} * (m.window + 1) + row) * m.channels;
}

}  // namespace rrconv::mixer
