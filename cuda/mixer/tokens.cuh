// What the mixer's kernels share: a thread's parameters, its ring, and the forward walk.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/mixer/mixer.h"

namespace rrconv::mixer {

template <typename T>
constexpr int kChannels = kVectorBytes / sizeof(T);  // of a thread

template <typename T>
using Vector = Packed<T, kChannels<T>>;

template <typename T>
using Floats = float[kChannels<T>];

template <typename T, typename F>
__device__ __forceinline__ void ForEachChannel(F f) {
#pragma unroll
  for (int c = 0; c < kChannels<T>; ++c) f(c);
}

template <typename T>
__device__ __forceinline__ T* Row(const Columns& array, int token, int channel) {
  return Advance(static_cast<T*>(array.data) + channel, token, array.width * sizeof(T));
}

__device__ __forceinline__ int PastCount(const PackedMixer& m) { return m.past ? m.window - 1 : 0; }

// Just after the row's inputs in `past`, or their gradients.
template <typename T>
__device__ __forceinline__ T* EndOfPast(const PackedMixer& m, const void* past, int row,
                                        int channel) {
  return static_cast<T*>(const_cast<void*>(past)) + int64_t{row + 1} * PastCount(m) * m.channels +
         channel;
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
            Packed<float, 4>::LoadIf(i / 2 < kTaps || m.bias, first + index(i / 2) + i % 2 * 4);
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
        rows[row] =
            Vector<T>::LoadIf(row < kTaps || m.bias,
                              static_cast<const T*>(row < kTaps ? m.kernel : m.bias) + index(row));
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
template <typename T>
__device__ __forceinline__ void Convolve(const Parameters<T>& parameters, const TokenMasks& masks,
                                         int i, const Floats<T> (&inputs)[kTaps], Floats<T>& sums) {
  static_assert(kGroup == kTaps);
  ForEachChannel<T>([&](int c) { sums[c] = parameters.bias[c]; });
#pragma unroll
  for (int back = kTaps - 1; back >= 0; --back) {
    if (!TestBit(masks.counts[back], i)) continue;
    ForEachChannel<T>([&](int c) {
      sums[c] = fmaf(inputs[(i + kTaps - back) % kTaps][c], parameters.weights[back][c], sums[c]);
    });
  }
}

// A thread's tokens [begin, end) of a row whose first token is `first`. Groups are counted from
// `begin`, and group -1 has the inputs before it.
struct Span {
  int first, begin, end, channel;
};

template <typename T, int kGroups>
class Ring {
 public:
  // `past` points just after the inputs before the row, and there are `past_count` of them.
  __device__ __forceinline__ Ring(const Mixer& m, const RingLayout& layout, const Columns& last,
                                  const Span& span, int end, const T* past, int past_count)
      : m_(m), layout_(layout), last_(last), span_(span), end_(end) {
#pragma unroll
    for (int i = 1; i < kGroup; ++i) {
      const int token = span.begin - kGroup + i;
      const uint32_t slot = SharedAddress(Slot(-1, i));
      if (token >= 0) {
        StartInput(slot, token);
      } else if (-token <= past_count) {
        CopyAsyncTo<kVectorBytes>(slot, past + token * m.channels);
      }
    }
  }

  // Starts to load a group, in the place of the one kGroups before it. What lies past the end is
  // not loaded, and reads as anything.
  __device__ __forceinline__ void Start(int group) const {
    const uint32_t slot = SharedAddress(Slot(group, 0));
    const int token = span_.begin + group * kGroup;
    const auto start = [&](const Columns& array, int offset) {
      const T* first = Row<T>(array, span_.first + token, span_.channel);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const T* row = Advance(first, i, array.width * sizeof(T));
        if (token + i < end_) CopyAsyncTo<kVectorBytes>(slot + offset + i * kSlotBytes, row);
      }
    };
    start(m_.x, 0);
    if (layout_.in_gate) start(m_.in_gate, layout_.in_gate);
    if (layout_.out_gate) start(m_.out_gate, layout_.out_gate);
    if (layout_.last) start(last_, layout_.last);
  }

  __device__ __forceinline__ Vector<T> Read(int offset, int group, int i) const {
    return Vector<T>::template Load<true>(Shared<T>(Slot(group, i) + offset));
  }

  // The inputs before a row are gated already.
  template <bool kMayGate = true>
  __device__ __forceinline__ void ReadInput(int group, int i, Floats<T>& input) const {
    Vector<T> value = Read(0, group, i);
    if (kMayGate && m_.in_gate.data && span_.begin + group * kGroup + i >= 0)
      value = Product<T>(value, Read(layout_.in_gate, group, i));
    ForEachChannel<T>([&](int c) { input[c] = value[c]; });
  }

 private:
  static constexpr int kSlotBytes = kThreads * kVectorBytes;

  static __device__ __forceinline__ int Slot(int group, int i) {
    return (unsigned(group + 1) % kGroups * kGroup + i) * kSlotBytes + threadIdx.x * kVectorBytes;
  }
  __device__ __forceinline__ void StartInput(uint32_t slot, int token) const {
    CopyAsyncTo<kVectorBytes>(slot, Row<T>(m_.x, span_.first + token, span_.channel));
    if (layout_.in_gate)
      CopyAsyncTo<kVectorBytes>(slot + layout_.in_gate,
                                Row<T>(m_.in_gate, span_.first + token, span_.channel));
  }

  const Mixer& m_;
  const RingLayout& layout_;
  const Columns& last_;
  const Span& span_;
  const int end_;
};

// `next_masks()` gives those of the span's next 32 tokens. A thread that is not `active` only
// votes.
template <typename T, typename NextMasks>
__device__ __forceinline__ void WalkForward(const Mixer& m, const RingLayout& layout,
                                            const Span& span, bool active, const T* past,
                                            int past_count, NextMasks next_masks) {
  const Ring<T, kForwardGroups> ring(m, layout, m.skip, span, span.end, past, past_count);
#pragma unroll
  for (int group = 0; group < kForwardGroups - 1; ++group) {
    ring.Start(group);
    CommitCopies();
  }
  const Parameters<T> parameters(m, span.channel);
  TokenMasks masks = next_masks();
  Floats<T> inputs[kTaps];
  AwaitCommitted<kForwardGroups - 2>();
#pragma unroll
  for (int i = 1; i < kGroup; ++i) ring.ReadInput(-1, i, inputs[i]);

#pragma unroll 1
  for (int group = 0; span.begin + group * kGroup < span.end; ++group, masks.Drop(kGroup)) {
    ring.Start(group + kForwardGroups - 1);
    CommitCopies();
    if (group > 0 && group % (32 / kGroup) == 0) masks = next_masks();
    AwaitCommitted<kForwardGroups - 1>();
    Floats<T> sums[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      ring.ReadInput(group, i, inputs[i]);
      Convolve<T>(parameters, masks, i, inputs, sums[i]);
    }
    Activate<kGroup * kChannels<T>>(m.activation, sums[0]);
    const auto combine = [&](int offset, auto f) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const Vector<T> values = ring.Read(offset, group, i);
        ForEachChannel<T>([&](int c) { sums[i][c] = f(sums[i][c], values[c]); });
      }
    };
    if (m.out_gate.data) combine(layout.out_gate, [](float sum, float gate) { return sum * gate; });
    if (m.skip.data) combine(layout.last, [](float sum, float skip) { return sum + skip; });
    T* first = Row<T>({m.y, m.channels}, span.first + span.begin + group * kGroup, span.channel);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Vector<T> y = TestBit(masks.counts[0], i) ? Vector<T>::Round(sums[i]) : Vector<T>{};
      y.StoreIf(TestBit(active ? masks.stored : 0, i), Advance(first, i, m.channels * sizeof(T)));
    }
  }
}

// The first channel of a thread of a slice. One past the last channels repeats them.
template <typename T>
__device__ __forceinline__ int ThreadChannel(const Mixer& m, int slice, bool& active) {
  const int channel = (slice * kThreads + threadIdx.x) * kChannels<T>;
  active = channel < m.channels;
  return Min(channel, m.channels - kChannels<T>);
}

template <typename... Params, typename... Args>
cudaError_t EnqueueRings(void (*kernel)(Params...), int64_t blocks, const RingLayout& layout,
                         cudaStream_t stream, const Args&... args) {
  if (layout.bytes > 48 << 10) {
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kPortableSharedBytes));
  }
  return Enqueue(kernel, blocks, kThreads, layout.bytes, stream, args..., layout);
}

}  // namespace rrconv::mixer
