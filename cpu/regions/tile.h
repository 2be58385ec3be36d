// A few positions of a strip, copied to buffers in the accumulator's type and with the channels last.
//
// So the arithmetic knows nothing of types and layouts, and an activation fills its vectors with any
// number of channels. What depends on the label goes position by position, in whole vectors: one
// that reaches past a position's channels leaves values that the next position replaces.
#pragma once

#include <algorithm>

#include "cpu/kernels/activation.h"
#include "cpu/regions/job.h"

namespace rrconv::cpu::RRCONV_ISA {

// An activation takes this many vectors at a time.
constexpr int kActivatedVectors = 4;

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
  const int32_t* labels = nullptr;
  int positions = 0;

  // It lies before the task's first position.
  Tile(const StatisticPlan& p, int64_t task) : p_(p) {
    strip = DivMod(task, p.strips), chunk = DivMod(task, p.chunks), row = task;
    first_channel = strip * p.strip, channels = std::min(p.strip, p.channels - first_channel);
    const Share share(p.positions, p.chunks, chunk);
    first_ = share.begin, end_ = share.end;
  }

  // Moves on, unless the chunk has ended.
  bool Advance() {
    first_ += positions;
    positions = std::min(kStatisticTile / p_.strip, end_ - first_);
    labels = p_.labels + int64_t{row} * p_.positions + first_;
    offset_ = row * p_.row_pitch() + first_ * p_.position_pitch() + first_channel * p_.channel_pitch();
    return positions > 0;
  }

  int size() const { return positions * channels; }
  bool HasRegion() const {
    return std::any_of(labels, labels + positions, [&](int label) { return p_.IsRegion(label); });
  }

  void Read(const void* array, Buffer<A>& to) const {
    const T* from = static_cast<const T*>(array) + offset_;
    if (IsContiguous()) return Copy(from, to + 0, size());
    A line[kStatisticTile];
    for (int c = 0; c < channels; ++c) {
      Copy(from + c * p_.channel_pitch(), line, positions);
      RR_UNROLL_4
      for (int i = 0; i < positions; ++i) to.values[i * channels + c] = line[i];
    }
  }

  // Positions in no region get zeros.
  void Write(Buffer<A>& from, void* array) const {
    for (int i = 0; i < positions; ++i) {
      if (!p_.IsRegion(labels[i])) std::fill_n(from + i * channels, channels, 0);
    }
    T* to = static_cast<T*>(array) + offset_;
    if (IsContiguous()) return Copy(from + 0, to, size());
    A line[kStatisticTile];
    for (int c = 0; c < channels; ++c) {
      RR_UNROLL_4
      for (int i = 0; i < positions; ++i) line[i] = from.values[i * channels + c];
      Copy(line, to + c * p_.channel_pitch(), positions);
    }
  }

  // Calls `f(index in a buffer, index in a table)` for each vector of the positions that have a
  // region. The table has `width` entries for each region, and begins with its channels.
  template <typename F>
  RR_INLINE void ForEachVector(int64_t width, F f) const {
    const int64_t origin = p_.Entry(row, 0, 1) * width + first_channel;
    const int count = positions, strip = channels, regions = p_.regions;
    for (int i = 0; i < count; ++i) {
      const int label = labels[i];
      if (unsigned(label) >= unsigned(regions)) continue;
      for (int c = 0; c < strip; c += kLanes<A>) f(i * strip + c, origin + label * width + c);
    }
  }

 private:
  bool IsContiguous() const { return !p_.channels_first || channels == 1; }

  template <typename From, typename To>
  static void Copy(const From* from, To* to, int count) {
    int i = 0;
    for (; i + kLanes<A> <= count; i += kLanes<A>) Store(Load(from + i), to + i);
    if (i < count) Store(Load(from + i, count - i), to + i, count - i);
  }

  const StatisticPlan& p_;
  int first_, end_;
  int64_t offset_ = 0;
};

}  // namespace rrconv::cpu::RRCONV_ISA
