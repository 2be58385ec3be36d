// Between pixels whose channels are adjacent, as in memory, and one plane for each channel.
#pragma once

#include <memory>

#include "cpu/kernels/image.h"
#include "cpu/pixel/halo.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename V>
RR_INLINE V LoadLanes(const LaneOf<V>* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// Planes of lanes. Each has a vector to spare at its end, which a copy may overrun into.
template <typename V>
class Planes {
 public:
  Planes(int count, int64_t size)
      : vectors_(CeilDiv(size, sizeof(V) / sizeof(LaneOf<V>)) + 1),
        data_(new V[count * vectors_]()) {}

  LaneOf<V>* operator[](int plane) const {
    return reinterpret_cast<LaneOf<V>*>(data_.get() + plane * vectors_);
  }

 private:
  int64_t vectors_;
  std::unique_ptr<V[]> data_;
};

template <typename T>
RR_INLINE Indices<T> LaneNumbers() {
  Indices<T> numbers = {};
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

// Each lane of the result is the one that `indices` names, counting through `count` vectors.
template <typename V, typename I>
RR_INLINE V Pick(const V* vectors, int count, I indices) {
  constexpr LaneOf<I> kWidth = sizeof(V) / sizeof(LaneOf<V>);
  const I lanes = indices % kWidth, owners = indices / kWidth;
  V picked = Shuffle(vectors[0], lanes);
  RR_UNROLL_4
  for (int i = 1; i < count; ++i) {
    picked = owners == static_cast<LaneOf<I>>(i) ? Shuffle(vectors[i], lanes) : picked;
  }
  return picked;
}

// Calls f with a count, as a constant if it is as small as those of photographs.
template <typename F>
RR_INLINE void WithSmallConstant(int64_t count, F f) {
  count <= 4 ? WithConstant<4>(count, f) : f(count);
}

// Copies the spans of an image into its planes, in the accumulator's type. Positions outside the
// spans keep whatever they held.
template <typename T>
void SplitChannels(const Image<T> image, const std::vector<Halo::Span>& spans, int step,
                   const Planes<Vector<T>>& planes) {
  using Index = LaneOf<Indices<T>>;
  constexpr int kWidth = kLanes<T>;
  const int channels = image.channels;
  const int64_t plane = planes[1] - planes[0];
  // The values from one position to the next.
  WithSmallConstant(image.channels * step, [&](auto constant) {
    const int64_t period = constant;
    const Indices<T> starts = LaneNumbers<T>() * static_cast<Index>(period);
    Vector<T> loaded[kWidth] = {};
    for (const Halo::Span& span : spans) {
      const T* const from = image[span.pixel];
      // Rows are too short for the processor's prefetcher to learn.
      const T* const next = image[std::min(&span + 1, &spans.back())->pixel];
      auto* const to = planes[0] + span.position;
      const int count = span.count;
      int i = 0;
      // A last, partial vector is moved back to overlap the one before it.
      for (; period <= kWidth && count >= kWidth && i < count; i += kWidth) {
        const int at = std::min(i, count - kWidth);
        const T* const values = from + at * period;
        if (image.end - values < period * kWidth) break;
        RR_UNROLL_4
        for (int v = 0; v < period; ++v) {
          loaded[v] = Load(values + v * kWidth);
          __builtin_prefetch(next + at * period + v * kWidth);
        }
        RR_UNROLL_4
        for (int c = 0; c < period; ++c) {
          if (c == channels) break;
          const Vector<T> picked =
              period == 1 ? loaded[0] : Pick(loaded, period, starts + static_cast<Index>(c));
          std::memcpy(to + c * plane + at, &picked, sizeof picked);
        }
      }
      for (; i < count; ++i) {
        for (int c = 0; c < channels; ++c) to[c * plane + i] = Broadcast(from[i * period + c])[0];
      }
    }
  });
}

// The other way, from groups of one vector a channel.
template <typename T>
class ChannelJoiner {
 public:
  explicit ChannelJoiner(int channels) : channels_(channels) {
    for (int i = 0; i < channels * kLanes<T>; ++i) {
      indices_[i / kLanes<T>][i % kLanes<T>] = i % channels * kLanes<T> + i / channels;
    }
  }

  // Both hold `vectors` times the channels.
  void operator()(const Vector<T>* __restrict planar, int vectors,
                  Vector<T>* __restrict joined) const {
    WithSmallConstant(channels_, [&](auto constant) {
      const int channels = constant;
      for (int i = 0; i < vectors * channels; i += channels) {
        RR_UNROLL_4
        for (int v = 0; v < channels; ++v) joined[i + v] = Pick(planar + i, channels, indices_[v]);
      }
    });
  }

 private:
  int channels_;
  Indices<T> indices_[kMostPixelChannels] = {};
};

}  // namespace rrconv::cpu::RRCONV_ISA
