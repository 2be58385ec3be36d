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

  // A tap that counts: its place in the window, the token whose output it is for, and the row that
  // it multiplies.
  struct Tap {
    int index = 0, token = 0;
    const V* values = nullptr;

    Tap() = default;
    // For emplace_back. Copying a temporary would stall until its three stores reach the cache.
    Tap(int index, int token, const V* values) : index(index), token(token), values(values) {}
  };
  using Taps = std::vector<Tap>;

  Strip(const Mixer& mixer, const MixerTask& task)
      : m_(mixer),
        part_(mixer.parts[task.part]),
        first_(task.first_channel),
        count_(task.channels),
        vectors_(CeilDiv(count_, kTogether * kLanes<T>) * kTogether),
        weights_(*this, m_.window + 1),
        kernel_(*this, m_.token_kernel ? m_.window : 0),
        unscaled_(*this, part_.head ? 2 : 0) {
    Rows& shared = m_.token_kernel ? kernel_ : weights_;
    for (int tap = 0; m_.kernel && tap < m_.window; ++tap)
      LoadParameters(m_.kernel, tap, shared[tap]);
    if (m_.bias) LoadParameters(m_.bias, 0, weights_[m_.window]);
  }

  bool has_heads() const { return part_.head != 0; }
  // In a backward pass, its cotangent.
  T* Output(int token) const { return At(part_.columns(sizeof(T)), token); }

  static Sum<T>* Scalars(V* row) { return reinterpret_cast<Sum<T>*>(row); }
  // The sum of two rows' products, over `count` channels from `first`.
  static Sum<T> Dot(const V* a, const V* b, int first, int count) {
    const Sum<T>*u = reinterpret_cast<const Sum<T>*>(a) + first,
          *v = reinterpret_cast<const Sum<T>*>(b) + first;
    V sums = {};
    for (int c = 0; c < count; c += kLanes<T>)
      sums += Load(u + c, count - c) * Load(v + c, count - c);
    Sum<T> total = 0;
#pragma omp simd reduction(+ : total)
    for (int lane = 0; lane < kLanes<T>; ++lane) total += sums[lane];
    return total;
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

  // Makes the weights of these taps those of their tokens.
  void Weigh(const Taps& taps) {
    if (m_.token_kernel == nullptr) return;
    const int size = m_.channels / m_.token_heads;
    for (const Tap& tap : taps) {
      const T* own = static_cast<const T*>(m_.token_kernel) +
                     (int64_t{tap.token} * m_.window + tap.index) * m_.token_heads + first_ / size;
      const Sum<T>* shared = Scalars(kernel_[tap.index]);
      Sum<T>* weights = Scalars(weights_[tap.index]);
      for (int c = 0, end = size - first_ % size; c < count_; end += size) {
        const V extra = Broadcast(*own++);
        for (end = std::min(end, count_); c < end; c += kLanes<T>)
          Store(Load(shared + c, end - c) + extra, weights + c, end - c);
        c = end;
      }
    }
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

  void WriteOutput(int token, const Taps& taps) {
    Weigh(taps);
    if (!has_heads()) return Mix(token, taps, Output(token));
    V* const y = unscaled_[0];
    Mix(token, taps, Scalars(y));
    T* const output = Output(token);
    for (int first = 0; first < count_; first += part_.head) {
      const Sum<T> factor = 1 / std::sqrt(Dot(y, y, first, part_.head) + Sum<T>(m_.epsilon));
      for (int c = first, end = first + part_.head; c < end; c += kLanes<T>)
        Store(Load(Scalars(y) + c, end - c) * factor, output + c, end - c);
    }
  }

  // Writes the cotangent that an output has before its heads are scaled. The taps are weighed.
  void PullBackHeads(int token, const Taps& taps, T* cotangent) {
    V *const y = unscaled_[0], *const dy = unscaled_[1];
    Mix(token, taps, Scalars(y));
    LoadRow(Output(token), dy);
    for (int first = 0; first < count_; first += part_.head) {
      const Sum<T> factor = 1 / std::sqrt(Dot(y, y, first, part_.head) + Sum<T>(m_.epsilon));
      const Sum<T> along = Dot(y, dy, first, part_.head) * factor * factor;
      for (int c = first, end = first + part_.head; c < end; c += kLanes<T>) {
        const V across = Load(Scalars(dy) + c, end - c) - Load(Scalars(y) + c, end - c) * along;
        Store(across * factor, cotangent + c, end - c);
      }
    }
  }

 private:
  // Not inlined, so that the compiler cannot round it differently for training and for serving.
  template <typename P>
  [[gnu::noinline]] void Mix(int token, const Taps& taps, P* y) const {
    const T *gate = At(m_.out_gate, token), *skip = At(m_.skip, token);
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

  void LoadParameters(const void* array, int64_t row, V* to) const {
    if (!m_.wide_parameters) return LoadRow(At(array, row), to);
    const Sum<T>* from = At<Sum<T>>(array, row);
    for (int c = 0; c < count_; c += kLanes<T>) *to++ = Rounded<T>(Load(from + c, count_ - c));
  }

  const Mixer& m_;
  const Part& part_;
  const int first_, count_, vectors_;
  Rows weights_;   // a row for each tap, and last the bias
  Rows kernel_;    // beside a token_kernel, the weights that all tokens share
  Rows unscaled_;  // an output before its heads are scaled, and a cotangent
};

}  // namespace rrconv::cpu::RRCONV_ISA
