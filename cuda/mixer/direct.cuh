// A small call would end before a ring is under way. In the *direct* kernels a thread takes four
// channels of one group of tokens, and loads all that they need at once. The arithmetic is that of
// the rings, in the same order. They take no call that `has_options`.
#pragma once

#include "cuda/mixer/tokens.cuh"

namespace rrconv::mixer {

constexpr int kReach = kTaps - 1, kInputs = kReach + kGroup;

template <typename T>
using Quad = Packed<T, kDirectChannels>;  // of neighbouring channels

// The weights by how far back they reach, with zeros past the window, and then the bias. They are
// rounded to the type of the values.
template <typename T, typename Stored>
__device__ __forceinline__ void LoadParameters(const Mixer& m, int channel,
                                               Quad<T> (&parameters)[kTaps + 1]) {
  const auto load = [](bool wanted, const void* array, int index) {
    const auto stored = Quad<Stored>::LoadIf(wanted, static_cast<const Stored*>(array) + index);
    if constexpr (std::is_same_v<T, Stored>) {
      return stored;
    } else {
      return Quad<T>::Round(reinterpret_cast<const float*>(stored.words));
    }
  };
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    parameters[back] =
        load(back < m.window, m.kernel, (m.window - 1 - back) * m.channels + channel);
  }
  parameters[kTaps] = load(m.bias, m.bias, channel);
}

// Loads a thread's tokens. Bit i and input i stand for token `begin - kReach + i` of the row.
template <typename T>
class GroupLoader {
 public:
  __device__ __forceinline__ GroupLoader(const PackedMixer& m, int row, int begin, int channel)
      : m_(m),
        begin_(begin),
        first_(row * m.length + begin),
        channel_(channel),
        in_row_(Range{kReach - Min(m.window - 1, begin), kReach + Min(kGroup, m.length - begin)}
                    .Bits()) {
    Load(inputs_, m.x);
    if (exist() != in_row_) {
      Load(inputs_, EndOfPast<T>(m, m.past, WholeRow(m, row), channel) - kReach * m.channels,
           m.channels, exist() ^ in_row_);
    }
    Load(in_gates_, m.in_gate);
  }

  // The inputs that the group's windows reach, in the row or its past.
  __device__ __forceinline__ uint32_t exist() const {
    return in_row_ | Range{kReach - m_.past_count(), kReach}.Bits();
  }

  // Of token i of the group.
  __device__ __forceinline__ T* Address(const Columns& array, int i) const {
    return Row<T>(array, first_ + i, channel_);
  }
  __device__ __forceinline__ void Store(const Columns& array, int i, const Quad<T>& values) const {
    values.StoreIf(TestBit(in_row_, kReach + i), Address(array, i));
  }

  // Starts to load the last N of the tokens, if there is such an array.
  template <int N>
  __device__ __forceinline__ void Load(Quad<T> (&to)[N], const Columns& array) const {
    if (array.data) Load(to, Address(array, kGroup - N), array.width, in_row_ >> (kInputs - N));
  }

  // Waits for the inputs, and gates those that are not from the past.
  __device__ __forceinline__ void ReadInputs(float (&values)[kInputs][kDirectChannels]) {
    if (m_.in_gate.data) {
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        if (i >= kReach || begin_ > 0) inputs_[i] = Product(inputs_[i], in_gates_[i]);
      }
    }
    Widen(inputs_, values);
  }

 private:
  template <int N>
  static __device__ __forceinline__ void Load(Quad<T> (&to)[N], const T* start, int width,
                                              uint32_t wanted) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T* address = Advance(start, i, width * sizeof(T));
      if (TestBit(wanted, i)) to[i] = Quad<T>::Load(address);
    }
  }

  const PackedMixer& m_;
  const int begin_, first_, channel_;
  const uint32_t in_row_;
  Quad<T> inputs_[kInputs] = {}, in_gates_[kInputs] = {};
};

template <typename F>
__device__ __forceinline__ void ForEachOfQuad(F f) {
#pragma unroll
  for (int c = 0; c < kDirectChannels; ++c) f(c);
}

// `counts(i, back)` says whether the input that far back counts for token i.
template <typename Counts>
__device__ __forceinline__ void ConvolveGroup(const float (&parameters)[kTaps + 1][kDirectChannels],
                                              const float (&inputs)[kInputs][kDirectChannels],
                                              Counts counts,
                                              float (&sums)[kGroup][kDirectChannels]) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    ForEachOfQuad([&](int c) { sums[i][c] = parameters[kTaps][c]; });
#pragma unroll
    for (int back = kReach; back >= 0; --back) {
      if (!counts(i, back)) continue;
      ForEachOfQuad([&](int c) {
        sums[i][c] = fmaf(inputs[kReach + i - back][c], parameters[back][c], sums[i][c]);
      });
    }
  }
}

}  // namespace rrconv::mixer
