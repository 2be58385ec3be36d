// What the mixer's kernels share: a thread's parameters, its ring, and the forward walk.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/mixer/heads.cuh"

namespace rrconv::mixer {

template <typename T>
__device__ __forceinline__ T* Row(const Columns& array, int token, int channel) {
  return Advance(static_cast<T*>(array.data) + channel, token, array.width * sizeof(T));
}

// The one strand of a row without dilation.
__device__ __forceinline__ Strand WholeRow(const PackedMixer& m, int row) {
  const int before = m.past_count();
  return {row * m.length, 1, m.length, row * m.label_pitch + before, int64_t{row + 1} * before};
}

// Just after the strand's inputs in `past`, or their gradients.
template <typename T>
__device__ __forceinline__ T* EndOfPast(const Mixer& m, const void* past, const Strand& strand,
                                        int channel) {
  return static_cast<T*>(const_cast<void*>(past)) + strand.past_end * m.channels + channel;
}

// A gated input is rounded, as it is in a pool.
template <typename T, int kCount>
__device__ __forceinline__ Packed<T, kCount> Product(const Packed<T, kCount>& a,
                                                     const Packed<T, kCount>& b) {
  float products[kCount];
#pragma unroll
  for (int c = 0; c < kCount; ++c) products[c] = a[c] * b[c];
  return Packed<T, kCount>::Round(products);
}

template <typename T>
struct Parameters {
  Floats<T> weights[kTaps];  // by how far back they reach; those past the window must not be used
  Floats<T> bias;

  __device__ __forceinline__ Parameters(const Mixer& m, int channel) {
    const auto index = [&](int row) {
      return row < kTaps ? Max(m.window - 1 - row, 0) * m.channels + channel : channel;
    };
    Vector<T> rows[kTaps + 1];
    if (sizeof(T) == 2 && m.wide_parameters) {
      Packed<float, 4> halves[kTaps + 1][2];
#pragma unroll
      for (int i = 0; i < 2 * kTaps + 2; ++i) {
        const float* first = static_cast<const float*>(i / 2 < kTaps ? m.kernel : m.bias);
        halves[i / 2][i % 2] =
            Packed<float, 4>::LoadIf(first != nullptr, first + index(i / 2) + i % 2 * 4);
      }
#pragma unroll
      for (int row = 0; row <= kTaps; ++row) {
        Floats<T> values;
        ForEachChannel<T>([&](int c) { values[c] = halves[row][c / 4][c % 4]; });
        rows[row] = Vector<T>::Round(values);
      }
    } else {
#pragma unroll
      for (int row = 0; row <= kTaps; ++row) {
        const T* first = static_cast<const T*>(row < kTaps ? m.kernel : m.bias);
        rows[row] = Vector<T>::LoadIf(first != nullptr, first + index(row));
      }
    }
#pragma unroll
    for (int back = 0; back < kTaps; ++back)
      ForEachChannel<T>([&](int c) { weights[back][c] = rows[back][c]; });
    ForEachChannel<T>([&](int c) { bias[c] = rows[kTaps][c]; });
  }
};

// A bit for each of 32 tokens, the next one first.
struct TokenMasks {
  uint32_t counts[kTaps];  // the token this far back counts for it; 0 back, that it is not padding
  uint32_t stored;

  __device__ __forceinline__ void Drop(int tokens) {
#pragma unroll
    for (uint32_t& bits : counts) bits >>= tokens;
    stored >>= tokens;
  }
};

// Token i of a group is in slot i of `inputs`, and the three before it in the slots before,
// cyclically.
template <typename T, typename Taps>
__device__ __forceinline__ void Convolve(const Parameters<T>& parameters, const Taps& taps,
                                         const TokenMasks& masks, int i,
                                         const Floats<T> (&inputs)[kTaps], Floats<T>& sums) {
  static_assert(kGroup == kTaps);
  ForEachChannel<T>([&](int c) { sums[c] = parameters.bias[c]; });
#pragma unroll
  for (int back = kTaps - 1; back >= 0; --back) {
    if (!TestBit(masks.counts[back], i)) continue;
    ForEachChannel<T>([&](int c) {
      sums[c] = fmaf(inputs[(i + kTaps - back) % kTaps][c],
                     taps.AddedTo(parameters.weights[back][c], back), sums[c]);
    });
  }
}

// A thread's positions [begin, end) of a strand. Groups are counted from `begin`, and group -1 has
// the inputs before it.
struct Span : Strand {
  int begin, end;

  __device__ __forceinline__ Span(const Strand& strand, int begin, int most)
      : Strand(strand), begin(begin), end(Min(begin + most, strand.length)) {}

  __device__ __forceinline__ int Position(int group, int i) const {
    return begin + group * kGroup + i;
  }
};

template <typename T, int kGroups>
class Ring {
 public:
  // It loads positions before `end`, and the last `past_count` of `past`.
  __device__ __forceinline__ Ring(const Mixer& m, const RingLayout& layout, const Lane<T>& lane,
                                  const Span& span, int end, const void* past, int past_count)
      : m_(m), layout_(layout), lane_(lane), span_(span), end_(end) {
#pragma unroll
    for (int i = 1; i < kGroup; ++i) {
      const int position = span.Position(-1, i);
      const uint32_t slot = SharedAddress(Slot(-1, i));
      if (position >= 0) {
        StartInput(slot, span.Token(position));
      } else if (-position <= past_count) {
        CopyAsyncTo<kVectorBytes>(slot, Advance(EndOfPast<T>(m, past, span, lane.channel),
                                                position * span.step, m.channels * sizeof(T)));
      }
    }
  }

  // Starts to load a group, in the place of the one kGroups before it. What lies past the end is
  // not loaded, and reads as anything.
  __device__ __forceinline__ void Start(int group) const {
    const uint32_t slot = SharedAddress(Slot(group, 0));
    const int position = span_.Position(group, 0);
    const auto start = [&](const Columns& array, int offset) {
      const T* row = Row<T>(array, span_.Token(position), lane_.channel);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (i > 0) row = Advance(row, span_.step, array.width * sizeof(T));
        if (position + i < end_) CopyAsyncTo<kVectorBytes>(slot + offset + i * kSlotBytes, row);
      }
    };
    start(m_.x, 0);
    if (layout_.in_gate) start(m_.in_gate, layout_.in_gate);
    if (layout_.out_gate) start(m_.out_gate, layout_.out_gate);
    if (layout_.skip) start(m_.skip, layout_.skip);
    if (kGroups == kBackwardGroups) start(lane_.output, layout_.dy);
  }

  // Asks the L2 cache for the taps of two groups, which a forward pass would otherwise wait for.
  __device__ __forceinline__ void PrefetchTaps(int group) const {
    const int position = span_.Position(group, threadIdx.x / kTaps), tap = threadIdx.x % kTaps;
    if (position >= end_ || tap >= m_.window) return;
    const T* first = static_cast<const T*>(m_.token_kernel) + tap * m_.token_heads;
    Prefetch(Advance(first + lane_.token_head, span_.Token(position),
                     m_.window * m_.token_heads * sizeof(T)));
  }

  // The taps of a group's tokens are too small for the ring, so they wait in registers.
  template <typename Taps>
  __device__ __forceinline__ void StartTaps(int group, Taps (&taps)[kGroup]) const {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int position = span_.Position(group, i);
      taps[i].Load(m_, lane_, span_.Token(position), position < end_);
    }
  }

  __device__ __forceinline__ Vector<T> Read(int offset, int group, int i) const {
    return Vector<T>::template Load<true>(Shared<T>(Slot(group, i) + offset));
  }
  __device__ __forceinline__ void Write(int offset, int group, int i,
                                        const Vector<T>& values) const {
    values.Store(Shared<T>(Slot(group, i) + offset));
  }

  // The inputs before a row are gated already.
  template <bool kMayGate = true>
  __device__ __forceinline__ void ReadInput(int group, int i, Floats<T>& input) const {
    Vector<T> value = Read(0, group, i);
    if (kMayGate && m_.in_gate.data && span_.Position(group, i) >= 0)
      value = Product<T>(value, Read(layout_.in_gate, group, i));
    ForEachChannel<T>([&](int c) { input[c] = value[c]; });
  }

  // Applies the out_gate and the skip to the N tokens of a group from `first` on.
  template <int N>
  __device__ __forceinline__ void GateAndSkip(int group, int first, Floats<T>* values) const {
    const auto combine = [&](int offset, auto f) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Vector<T> others = Read(offset, group, first + i);
        ForEachChannel<T>([&](int c) { values[i][c] = f(values[i][c], others[c]); });
      }
    };
    if (m_.out_gate.data) combine(layout_.out_gate, [](float y, float gate) { return y * gate; });
    if (m_.skip.data) combine(layout_.skip, [](float y, float skip) { return y + skip; });
  }

 private:
  static_assert(kForwardGroups != kBackwardGroups);
  static constexpr int kSlotBytes = kThreads * kVectorBytes;

  static __device__ __forceinline__ int Slot(int group, int i) {
    return (unsigned(group + 1) % kGroups * kGroup + i) * kSlotBytes + threadIdx.x * kVectorBytes;
  }
  __device__ __forceinline__ void StartInput(uint32_t slot, int token) const {
    CopyAsyncTo<kVectorBytes>(slot, Row<T>(m_.x, token, lane_.channel));
    if (layout_.in_gate)
      CopyAsyncTo<kVectorBytes>(slot + layout_.in_gate, Row<T>(m_.in_gate, token, lane_.channel));
  }

  const Mixer& m_;
  const RingLayout& layout_;
  const Lane<T>& lane_;
  const Span& span_;
  const int end_;
};

// `next_masks()` gives those of the span's next 32 positions.
template <bool kHasTokenTaps, typename T, typename NextMasks>
__device__ __forceinline__ void WalkForward(const Mixer& m, const RingLayout& layout,
                                            const Lane<T>& lane, const Span& span, const void* past,
                                            int past_count, NextMasks next_masks) {
  const Ring<T, kForwardGroups> ring(m, layout, lane, span, span.end, past, past_count);
#pragma unroll
  for (int group = 0; group < kForwardGroups - 1; ++group) {
    ring.Start(group);
    CommitCopies();
  }
  TokenTaps<T, kHasTokenTaps> taps[kGroup];
  ring.StartTaps(0, taps);
  if (kHasTokenTaps) ring.PrefetchTaps(1);
  const Parameters<T> parameters(m, lane.channel);
  TokenMasks masks = next_masks();
  Floats<T> inputs[kTaps];
  AwaitCommitted<kForwardGroups - 2>();
#pragma unroll
  for (int i = 1; i < kGroup; ++i) ring.ReadInput(-1, i, inputs[i]);

#pragma unroll 1
  for (int group = 0; span.Position(group, 0) < span.end; ++group, masks.Drop(kGroup)) {
    ring.Start(group + kForwardGroups - 1);
    CommitCopies();
    if (group > 0 && group % (32 / kGroup) == 0) masks = next_masks();
    AwaitCommitted<kForwardGroups - 1>();
    Floats<T> sums[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      ring.ReadInput(group, i, inputs[i]);
      Convolve<T>(parameters, taps[i], masks, i, inputs, sums[i]);
    }
    ring.StartTaps(group + 1, taps);
    if (kHasTokenTaps) ring.PrefetchTaps(group + 2);
    Activate<kGroup * kChannels<T>>(m.activation, sums[0]);
    ring.template GateAndSkip<kGroup>(group, 0, sums);
    if (lane.has_head) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) lane.ScaleToUnitLength(m.epsilon, sums[i]);
    }
    T* row = Row<T>(lane.output, span.Token(span.Position(group, 0)), lane.channel);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (i > 0) row = Advance(row, span.step, lane.output.width * sizeof(T));
      const Vector<T> y = TestBit(masks.counts[0], i) ? Vector<T>::Round(sums[i]) : Vector<T>{};
      y.StoreIf(TestBit(lane.active ? masks.stored : 0, i), row);
    }
  }
}

}  // namespace rrconv::mixer
