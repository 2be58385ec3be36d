// How kernels read the pixels of one image.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/pass.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
struct Image {
  const T *values, *end;
  int64_t channels;

  Image(const void* batch, int64_t index, int64_t pixels, int64_t channels)
      : values(static_cast<const T*>(batch) + index * pixels * channels),
        end(values + pixels * channels),
        channels(channels) {}

  static Image Source(const Pass& pass, int set, int image) {
    const auto& steps = pass.problem.steps;
    return {pass.transposed ? pass.buffers.dy : pass.buffers.x,
            (pass.transposed ? steps.dy : steps.x)(set, image), pass.source_pixels(),
            pass.source_channels()};
  }

  // Image `index` of an array that is laid out like y.
  static Image Output(const Pass& pass, const void* batch, int64_t index) {
    return {batch, index, pass.problem.out_pixels(), pass.problem.out_channels()};
  }

  // The same image, counting pixels and channels from these.
  Image From(int64_t pixel, int channel) const {
    Image shifted = *this;
    shifted.values += pixel * channels + channel;
    return shifted;
  }

  const T* operator[](int64_t pixel) const { return values + pixel * channels; }

  RR_INLINE void Prefetch(int64_t first, int64_t count) const {
    const int64_t last = std::min<int64_t>(first + count, end - values);
    for (int64_t i = first; i < last; i += 64 / sizeof(T)) __builtin_prefetch(values + i, 0, 2);
  }

  // Vector v of the `vectors` at `from`. The last may run on into other channels or pixels, whose
  // lanes are never stored, but it stops at the end of the image.
  RR_INLINE Vector<T> Read(const T* from, int v, int vectors) const {
    from += v * kLanes<T>;
    return v + 1 < vectors ? Load(from) : Load(from, end - from);
  }

  // The same for a block of destination channels, of which a folded one has a vector for each.
  RR_INLINE Vector<T> Read(Feed feed, int64_t pixel, int v, int vectors) const {
    return feed == Feed::kFolded ? Broadcast((*this)[pixel][v]) : Read((*this)[pixel], v, vectors);
  }
};

// For the shuffled feed: the lane of the source vector where each lane's group starts.
template <typename T>
Indices<T> GroupStarts(const Blocking& blocking) {
  Indices<T> starts = {};
  if (blocking.feed != Feed::kShuffled) return starts;
  for (int i = 0; i < blocking.channels; ++i) starts[i] = i / blocking.outs * blocking.ins;
  return starts;
}

}  // namespace rrconv::cpu::RRCONV_ISA
