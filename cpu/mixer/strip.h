// What the mixer's kernels do with one token of a *strip*, which is a range of the channels. They
// go through the tokens in order, and keep the latest inputs widened and gated in the cache.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/kernels/activation.h"
#include "cpu/pass.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
class Strip {
 public:
  using V = Vector<T>;
  // The vectors that a step works on side by side.
  static constexpr int kTogether = 4;
  using Group = V[kTogether];

  // Rows of the strip's channels, padded to whole groups. They start as zeros.
  class Rows {
   public:
    Rows(const Strip& strip, int64_t count) : vectors_(strip.vectors_), values_(count * vectors_) {}
    V* operator[](int64_t row) { return values_.data() + row * vectors_; }
    const V* operator[](int64_t row) const { return values_.data() + row * vectors_; }

   private:
    int vectors_;
    std::vector<V> values_;
  };

  // A tap that counts: its place in the window, and the row that it multiplies.
  struct Tap {
    int index;
    const V* values;
  };
  using Taps = std::vector<Tap>;

  Strip(const Mixer& mixer, int first, int count)
      : m_(mixer),
        first_(first),
        count_(count),
        vectors_(CeilDiv(count, kTogether * kLanes<T>) * kTogether),
        weights_(*this, m_.window + 1) {
    for (int tap = 0; tap < m_.window; ++tap) LoadParameters(m_.kernel, tap, weights_[tap]);
    if (m_.bias) LoadParameters(m_.bias, 0, weights_[m_.window]);
  }

  // The strip's part of a row: of some columns, or of an array with just the mixer's channels.
  T* At(Columns columns, int64_t row) const {
    return columns.data ? static_cast<T*>(columns.data) + row * columns.width + first_ : nullptr;
  }
  template <typename P = T>
  P* At(const void* array, int64_t row) const {
    return static_cast<P*>(const_cast<void*>(array)) + row * m_.channels + first_;
  }

  void Clear(T* row) const {
    if (row) std::memset(row, 0, count_ * sizeof(T));
  }

  // P is T, or a float type that is at least as wide as the sums.
  template <typename P>
  void LoadRow(const P* from, V* to) const {
    if constexpr (std::is_same_v<P, T>) {
      for (int c = 0, count = count_; c < count; c += kLanes<T>) *to++ = Load(from + c, count - c);
    } else {
      std::copy_n(from, count_, reinterpret_cast<Sum<T>*>(to));
    }
  }

  template <typename P>
  void StoreRow(const V* from, P* to) const {
    if constexpr (std::is_same_v<P, T>) {
      for (int c = 0, count = count_; c < count; c += kLanes<T>) Store(*from++, to + c, count - c);
    } else {
      std::copy_n(reinterpret_cast<const Sum<T>*>(from), count_, to);
    }
  }

  // A gated input is rounded as a state may round it, so that it does not matter where a sequence
  // is cut into calls.
  void LoadInput(int64_t token, V* to) const {
    const T *x = At(m_.x, token), *gate = At(m_.in_gate, token);
    if (gate == nullptr) return LoadRow(x, to);
    for (int c = 0, count = count_; c < count; c += kLanes<T>) {
      *to++ = Rounded<T>(Load(x + c, count - c) * Load(gate + c, count - c));
    }
  }

  // Calls `f(first, each)` for the groups, where `first` numbers a group's first vector. `each(g)`
  // calls `g(v, channel, left)` for those of its vectors that hold channels, of which `left` are
  // from `channel` on. In a whole group that is a constant, so loads and stores check nothing.
  template <typename F>
  RR_INLINE void ForEachGroup(F f) const {
    const int count = count_, whole = count / (kTogether * kLanes<T>)*kTogether;
    for (int first = 0; first < whole; first += kTogether) {
      f(first, [=](auto g) RR_INLINE_LAMBDA {
        RR_UNROLL
        for (int v = 0; v < kTogether; ++v) g(v, (first + v) * kLanes<T>, kLanes<T>);
      });
    }
    if (whole == vectors_) return;
    f(whole, [=](auto g) RR_INLINE_LAMBDA {
      for (int v = 0, c = whole * kLanes<T>; c < count; ++v, c += kLanes<T>) g(v, c, count - c);
    });
  }

  RR_INLINE void AddProducts(const Taps& taps, int first, Group& sums) const {
    for (const Tap& tap : taps) {
      const V *values = tap.values + first, *weights = weights_[tap.index] + first;
      RR_UNROLL
      for (int v = 0; v < kTogether; ++v) sums[v] += values[v] * weights[v];
    }
  }

  // `sums` must be zeros. The bias comes last, as in the depthwise method.
  RR_INLINE void Preactivations(const Taps& taps, int first, Group& sums) const {
    AddProducts(taps, first, sums);
    RR_UNROLL
    for (int v = 0; v < kTogether; ++v) sums[v] += weights_[m_.window][first + v];
  }

  // Not inlined, so that the compiler cannot round it differently for training and for serving.
  [[gnu::noinline]] void WriteOutput(int64_t token, const Taps& taps) const {
    const T *gate = At(m_.out_gate, token), *skip = At(m_.skip, token);
    T* const y = At(m_.y, token);
    ForEachGroup([&](int first, auto each) RR_INLINE_LAMBDA {
      Group sums = {};
      Preactivations(taps, first, sums);
      Activate(m_.activation, sums);
      each([&](int v, int c, int left) RR_INLINE_LAMBDA {
        if (gate) sums[v] *= Load(gate + c, left);
        if (skip) sums[v] += Load(skip + c, left);
        Store(sums[v], y + c, left);
      });
    });
  }

 private:
  void LoadParameters(const void* array, int64_t row, V* to) const {
    if (!m_.wide_parameters) return LoadRow(At(array, row), to);
    const Sum<T>* from = At<Sum<T>>(array, row);
    for (int c = 0; c < count_; c += kLanes<T>) *to++ = Rounded<T>(Load(from + c, count_ - c));
  }

  const Mixer& m_;
  const int first_, count_, vectors_;
  Rows weights_;  // a row for each tap, and last the bias
};

}  // namespace rrconv::cpu::RRCONV_ISA
