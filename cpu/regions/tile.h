// A few positions of a strip, copied to buffers in the accumulator's type and with the channels
// last.
//
// So the arithmetic knows nothing of types and layouts, and an activation fills its vectors with
// any number of channels. What depends on the label goes position by position, in whole vectors:
// one that reaches past a position's channels leaves values that the next position replaces.
#pragma once

#include <algorithm>

#include "cpu/kernels/activation.h"
#include "cpu/regions/job.h"

namespace rrconv::cpu::RRCONV_ISA {

// An activation takes this many vectors at a time.
constexpr int kActivatedVectors = 4;
// The positions that may be summed in the accumulator's type before float64 takes over.
constexpr int kLongestRun = 128;

template <typename A>
struct alignas(kVectorBytes) Buffer {
  A values[kStatisticTile + kActivatedVectors * kLanes<A>] = {};

  A* operator+(int index) { return values + index; }
};

template <typename T>
class Tile {
 public:
  using A = Sum<T>;

  int row, chunk, strip, first_channel, channels;
  int pitch;  // of a position in a buffer
  const int32_t* labels = nullptr;
  int positions = 0;

  // It lies before the task's first position.
  Tile(const StatisticPlan& p, int64_t task) : p_(p) {
    strip = DivMod(task, p.strips), chunk = DivMod(task, p.chunks), row = task;
    first_channel = strip * p.strip, channels = std::min(p.strip, p.channels - first_channel);
    pitch = p.channels_first ? p.strip : channels;
    const Share share(p.positions, p.chunks, chunk);
    first_ = share.begin, end_ = share.end;
  }

  // Moves on, unless the chunk has ended. Only `SumRun` can read a tile that is not buffered.
  bool Advance(bool is_buffered = true) {
    first_ += positions;
    positions = std::min(is_buffered ? kStatisticTile / p_.strip : kLongestRun, end_ - first_);
    labels = p_.labels + int64_t{row} * p_.positions + first_;
    offset_ =
        row * p_.row_pitch() + first_ * p_.position_pitch() + first_channel * p_.channel_pitch();
    return positions > 0;
  }

  int size() const { return positions * pitch; }
  bool HasRegion() const {
    return std::any_of(labels, labels + positions, [&](int label) { return p_.IsRegion(label); });
  }

  // Planes are interleaved like a deck of cards: each riffle of its halves doubles the channels
  // that lie together.
  void Read(const void* array, Buffer<A>& to) {
    const T* from = static_cast<const T*>(array) + offset_;
    if (!p_.channels_first) return Copy(from, to + 0, size());
    A *deck = to + 0, *next = spare_ + 0;
    if (__builtin_ctz(pitch) % 2) std::swap(deck, next);
    for (int c = 0; c < channels; ++c)
      Copy(from + c * p_.channel_pitch(), deck + c * positions, positions);
    for (int together = 1, half = size() / 2; together < pitch;
         together *= 2, std::swap(deck, next)) {
#pragma omp simd
      for (int i = 0; i < half; ++i) next[2 * i] = deck[i], next[2 * i + 1] = deck[half + i];
    }
  }

  // Gives the buffer one position, the sum of those from `begin` to `end`. Channels must be last.
  // A vector's sum stays in a register for a short block only, so that memory is read in order.
  void SumRun(const void* array, int begin, int end, Buffer<A>& to) const {
    constexpr int kBlockValues = 256, kValuesAhead = 1024;
    const T* from = static_cast<const T*>(array) + offset_;
    const int count = channels, step = p_.channels, limit = (positions - 1) * step + count;
    const int block = std::max(kBlockValues / step, 1) * step;
    for (int c = 0; c < count; c += kLanes<A>) Store(Vector<T>{}, to + c);
    for (int first = begin * step; first < end * step; first += block) {
      const int last = std::min(first + block, end * step);
      for (int c = 0; c < count; c += kLanes<A>) {
        Vector<T> sum = Load(to + c);
        for (int i = first + c; i < last; i += step) {
          __builtin_prefetch(from + i + kValuesAhead, 0, 2);
          sum += Load(from + i, limit - i);
        }
        Store(sum, to + c);
      }
    }
  }

  // Positions in no region get zeros. It leaves anything in `from`.
  void Write(Buffer<A>& from, void* array) {
    for (int i = 0; i < positions; ++i) {
      if (!p_.IsRegion(labels[i])) std::fill_n(from + i * pitch, channels, 0);
    }
    T* to = static_cast<T*>(array) + offset_;
    if (!p_.channels_first) return Copy(from + 0, to, size());
    A *deck = from + 0, *next = spare_ + 0;
    for (int together = pitch, half = size() / 2; together > 1;
         together /= 2, std::swap(deck, next)) {
#pragma omp simd
      for (int i = 0; i < half; ++i) next[i] = deck[2 * i], next[half + i] = deck[2 * i + 1];
    }
    for (int c = 0; c < channels; ++c)
      Copy(deck + c * positions, to + c * p_.channel_pitch(), positions);
  }

  // Calls `f(index in a buffer, index in a table)` for each vector of the positions that have a
  // region. The table has `width` entries for each region, and begins with its channels.
  template <typename F>
  RR_INLINE void ForEachVector(int64_t width, F f) const {
    const int64_t origin = p_.Entry(row, 0, 1) * width + first_channel;
    const int count = positions, strip = channels, step = pitch, regions = p_.regions;
    for (int i = 0; i < count; ++i) {
      const int label = labels[i];
      if (unsigned(label) >= unsigned(regions)) continue;
      for (int c = 0; c < strip; c += kLanes<A>) f(i * step + c, origin + label * width + c);
    }
  }

 private:
  template <typename From, typename To>
  static void Copy(const From* from, To* to, int count) {
    int i = 0;
    for (; i + kLanes<A> <= count; i += kLanes<A>) {
      __builtin_prefetch(from + i + count, 0, 2);  // the next tile's
      Store(Load(from + i), to + i);
    }
    if (i < count) Store(Load(from + i, count - i), to + i, count - i);
  }

  const StatisticPlan& p_;
  int first_, end_;
  int64_t offset_ = 0;
  Buffer<A> spare_;
};

}  // namespace rrconv::cpu::RRCONV_ISA
