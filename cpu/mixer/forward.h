// The mixer's forward pass on packed rows, for one strip and one run of tokens.
#pragma once

#include "cpu/mixer/strip.h"

namespace rrconv::cpu::RRCONV_ISA {

// One strand of a packed row.
class PackedRow : public Strand {
 public:
  PackedRow(const PackedMixer& m, int index)
      : Strand(m.StrandOf(index / m.dilation, index % m.dilation)), m_(m) {}

  int First() const { return -m_.past_count(); }
  // In a ring with a row for each tap.
  int Slot(int position) const { return (position + m_.window - 1) % m_.window; }

  bool IsPadding(int position) const { return m_.has_pad_label && Label(position) == m_.pad_label; }
  bool Meet(int position, int other) const {
    return First() <= other && other < length && Label(other) == Label(position);
  }

 private:
  int64_t Label(int position) const {
    const int64_t i = LabelIndex(position);
    if (m_.labels == LabelType::kNone) return 0;
    if (m_.labels == LabelType::kInt64) return static_cast<const int64_t*>(m_.regions)[i];
    return static_cast<const int32_t*>(m_.regions)[i];
  }

  const PackedMixer& m_;
};

// Calls `f(row, begin, end)` with the task's positions in each strand, which may be none.
template <typename F>
void ForEachRow(const PackedMixer& m, const MixerTask& task, F f) {
  const int longest = m.longest_strand();
  for (int index = task.begin / longest; index * longest < task.end; ++index) {
    const PackedRow row(m, index);
    const int start = index * longest;
    f(row, std::max(task.begin - start, 0), std::min(task.end - start, row.length));
  }
}

// The ring of inputs that a window covers as it slides along a row.
template <typename T>
class SlidingWindow {
 public:
  SlidingWindow(const PackedMixer& m, const Strip<T>& strip)
      : m_(m), strip_(strip), inputs_(strip, m.window) {}

  // Loads what comes before a position.
  void Begin(const PackedRow& row, int position) {
    for (int i = std::max(position + 1 - m_.window, row.First()); i < position; ++i) Take(row, i);
  }

  // Moves on to a position that is not padding, and lists the taps that count there.
  const typename Strip<T>::Taps& Advance(const PackedRow& row, int position) {
    Take(row, position);
    taps_.clear();
    for (int tap = 0, other = position + 1 - m_.window; tap < m_.window; ++tap, ++other) {
      if (row.Meet(position, other))
        taps_.emplace_back(tap, row.Token(position), inputs_[row.Slot(other)]);
    }
    return taps_;
  }

 private:
  void Take(const PackedRow& row, int position) {
    Vector<T>* slot = inputs_[row.Slot(position)];
    if (position < 0) return strip_.LoadRow(strip_.At(m_.past, row.PastRow(position)), slot);
    strip_.LoadInput(row.Token(position), slot);
  }

  const PackedMixer& m_;
  const Strip<T>& strip_;
  typename Strip<T>::Rows inputs_;
  typename Strip<T>::Taps taps_;
};

template <typename T>
void MixForward(const PackedMixer& m, const MixerTask& task) {
  Strip<T> strip(m, task);
  SlidingWindow<T> window(m, strip);
  ForEachRow(m, task, [&](const PackedRow& row, int begin, int end) {
    window.Begin(row, begin);
    for (int position = begin; position < end; ++position) {
      if (row.IsPadding(position)) {
        strip.Clear(strip.Output(row.Token(position)));
      } else {
        strip.WriteOutput(row.Token(position), window.Advance(row, position));
      }
    }
  });
}

}  // namespace rrconv::cpu::RRCONV_ISA
