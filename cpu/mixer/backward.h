// The mixer's backward pass, for one strip and one run of tokens. It computes each pre-activation z
// again, and keeps the latest cotangents dz in a second ring. An input's gradient is written once
// the window has passed it, so a task also finds dz for the few tokens after its run.
//
// The gradients of the kernel and the bias go to scratch memory, as (runs, window + 1, channels),
// and a second stage adds up the runs in order.
#pragma once

#include "cpu/mixer/forward.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
class MixerBackward {
 public:
  MixerBackward(const PackedMixer& m, const MixerTask& task)
      : m_(m),
        task_(task),
        strip_(m, task),
        window_(m, strip_),
        cotangents_(strip_, m.window),
        sums_(strip_, m.window + 1),
        unscaled_(strip_.has_heads() ? int64_t{m.window} * task.channels : 0) {}

  void Run() {
    const int reach = m_.window - 1;
    ForEachRow(m_, task_, [&](const PackedRow& row, int begin, int end) {
      window_.Begin(row, begin);
      const int first = begin == 0 ? row.First() : begin;
      for (int position = begin; position < end + reach; ++position) {
        if (position < row.length) FindCotangent(row, position, /*is_own=*/position < end);
        if (position - reach >= first) WriteInputGradient(row, position - reach);
      }
    });
    for (int64_t i = 0; i <= m_.window; ++i) {
      strip_.StoreRow(sums_[i],
                      strip_.template At<Sum<T>>(m_.scratch, task_.run * (reach + 2) + i));
    }
  }

 private:
  using V = Vector<T>;
  using Group = typename Strip<T>::Group;
  static constexpr int kTogether = Strip<T>::kTogether;

  bool SkipIsInput() const { return m_.dskip == m_.dx; }

  // Of an output before its heads are scaled.
  T* Cotangent(const PackedRow& row, int position) {
    if (!strip_.has_heads()) return strip_.Output(row.Token(position));
    return unscaled_.data() + int64_t{row.Slot(position)} * task_.channels;
  }

  // Each strip clears the same share of the gaps as it has of the channels.
  void ClearGaps(int64_t token) const {
    for (const auto& [columns, channels] : m_.gaps) {
      if (channels == 0) return;
      const int64_t begin = int64_t{channels} * task_.first_channel / m_.channels,
                    end = int64_t{channels} * (task_.first_channel + task_.channels) / m_.channels;
      T* row = static_cast<T*>(columns.data) + token * columns.width;
      std::memset(row + begin, 0, (end - begin) * sizeof(T));
    }
  }

  // For a token of the task's own, also the gradients that need no later token.
  void FindCotangent(const PackedRow& row, int position, bool is_own) {
    const int64_t token = row.Token(position);
    T* const dgate = is_own ? strip_.At(m_.dout_gate, token) : nullptr;
    T* const dskip = is_own && !SkipIsInput() ? strip_.At(m_.dskip, token) : nullptr;
    if (is_own) ClearGaps(token);
    if (row.IsPadding(position)) {
      strip_.Clear(dgate);
      strip_.Clear(dskip);
      if (is_own) WriteTokenGradient(token, {}, nullptr);
      return;
    }
    T *const dy = Cotangent(row, position), *const gate = strip_.At(m_.out_gate, token);
    const auto& taps = window_.Advance(row, position);
    strip_.Weigh(taps);
    if (strip_.has_heads()) strip_.PullBackHeads(token, taps, dy);
    if (dskip) std::copy_n(dy, task_.channels, dskip);
    V* const kept = cotangents_[row.Slot(position)];
    const Activation activation = m_.activation;
    strip_.ForEachGroup([&](int first, auto each) RR_INLINE_LAMBDA {
      Group z = {}, dz = {};
      each([&](int v, int c, int left) RR_INLINE_LAMBDA { dz[v] = Load(dy + c, left); });
      if (dgate || activation != Activation::kNone) strip_.Preactivations(taps, first, z);
      if (dgate) {
        Group activated;
        RR_UNROLL
        for (int v = 0; v < kTogether; ++v) activated[v] = z[v];
        Activate(activation, activated);
        each([&](int v, int c, int left)
                 RR_INLINE_LAMBDA { Store(dz[v] * activated[v], dgate + c, left); });
      }
      if (gate)
        each([&](int v, int c, int left) RR_INLINE_LAMBDA { dz[v] *= Load(gate + c, left); });
      Differentiate(activation, z);
      RR_UNROLL
      for (int v = 0; v < kTogether; ++v) {
        kept[first + v] = dz[v] = TimesSlope(activation, dz[v], z[v]);
      }
      if (is_own) AddToParameters(taps, first, dz);
    });
    if (is_own) WriteTokenGradient(token, taps, kept);
  }

  void WriteTokenGradient(int64_t token, const typename Strip<T>::Taps& taps, const V* dz) const {
    if (m_.token_kernel == nullptr) return;
    const int size = m_.channels / m_.pieces, count = task_.channels / size;
    const auto row = [&](int tap) {
      return static_cast<Sum<T>*>(m_.dtoken_kernel) + (token * m_.window + tap) * m_.pieces +
             task_.first_channel / size;
    };
    for (int tap = 0; tap < m_.window; ++tap) std::fill_n(row(tap), count, 0);
    for (const auto& tap : taps) {
      for (int i = 0; i < count; ++i)
        row(tap.index)[i] = strip_.Dot(dz, tap.values, i * size, size);
    }
  }

  RR_INLINE void AddToParameters(const typename Strip<T>::Taps& taps, int first, const Group& dz) {
    for (const auto& tap : taps) {
      const V* values = tap.values + first;
      V* sums = sums_[tap.index] + first;
      RR_UNROLL
      for (int v = 0; v < kTogether; ++v) sums[v] += dz[v] * values[v];
    }
    if (m_.dbias == nullptr) return;
    V* sums = sums_[m_.window] + first;
    RR_UNROLL
    for (int v = 0; v < kTogether; ++v) sums[v] += dz[v];
  }

  void WriteInputGradient(const PackedRow& row, int position) {
    const int64_t token = row.Token(position);
    const bool is_past = position < 0;
    T* const dx = is_past ? strip_.At(m_.dpast, row.PastRow(position)) : strip_.At(m_.dx, token);
    T* const dgate = is_past ? nullptr : strip_.At(m_.din_gate, token);
    if (row.IsPadding(position)) {
      strip_.Clear(dx);
      strip_.Clear(dgate);
      return;
    }
    readers_.clear();
    for (int tap = 0, other = position + m_.window - 1; tap < m_.window; ++tap, --other) {
      if (other >= 0 && row.Meet(position, other))
        readers_.emplace_back(tap, row.Token(other), cotangents_[row.Slot(other)]);
    }
    strip_.Weigh(readers_);
    const T* const x = dgate ? strip_.At(m_.x, token) : nullptr;
    const T* const gate = dgate ? strip_.At(m_.in_gate, token) : nullptr;
    const T* const dy = !is_past && SkipIsInput() ? Cotangent(row, position) : nullptr;
    strip_.ForEachGroup([&](int first, auto each) RR_INLINE_LAMBDA {
      Group sums = {};
      strip_.AddProducts(readers_, first, sums);
      each([&](int v, int c, int left) RR_INLINE_LAMBDA {
        if (dgate) {
          Store(sums[v] * Load(x + c, left), dgate + c, left);
          sums[v] *= Load(gate + c, left);
        }
        if (dy) sums[v] += Load(dy + c, left);
        Store(sums[v], dx + c, left);
      });
    });
  }

  const PackedMixer& m_;
  const MixerTask& task_;
  Strip<T> strip_;
  SlidingWindow<T> window_;
  typename Strip<T>::Rows cotangents_;
  typename Strip<T>::Rows sums_;  // a row for each tap, and last the bias
  std::vector<T> unscaled_;       // a third ring, for `Cotangent`
  typename Strip<T>::Taps readers_;
};

template <typename T>
void MixBackward(const PackedMixer& m, const MixerTask& task) {
  MixerBackward<T>(m, task).Run();
}

// The second stage, for one strip.
template <typename T>
void AddUpRuns(const PackedMixer& m, const MixerTask& task, int runs) {
  const int64_t channels = m.channels, rows = m.window + 1,
                end = task.first_channel + task.channels;
  for (int64_t row = 0; row < m.window + (m.dbias != nullptr); ++row) {
    void* const result = row < m.window ? m.dkernel : m.dbias;
    for (int64_t c = task.first_channel; c < end; c += kLanes<T>) {
      const Sum<T>* partial = static_cast<const Sum<T>*>(m.scratch) + row * channels + c;
      Vector<T> sum = {};
      for (int run = 0; run < runs; ++run) sum += Load(partial + run * rows * channels, end - c);
      const int64_t offset = row % m.window * channels + c;
      if (m.wide_parameters) {
        Store(sum, static_cast<Sum<T>*>(result) + offset, end - c);
      } else {
        Store(sum, static_cast<T*>(result) + offset, end - c);
      }
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
