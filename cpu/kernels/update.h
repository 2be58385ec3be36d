// Serves every request of an Update, for one range of channels. The requests take turns, so even
// two in one slot give the same bits each time.
#pragma once

#include <algorithm>
#include <vector>

#include "core/mixer.h"
#include "cpu/kernels/activation.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
class PoolUpdater {
 public:
  PoolUpdater(const Update& update, int first, int count)
      : u_(update),
        first_(first),
        count_(count),
        vectors_((count + kStep - 1) / kStep * kTogether),
        chunk_(std::min(u_.tokens, std::max(u_.history, 16))),
        weights_(int64_t{u_.window + 1} * vectors_),
        inputs_(int64_t{u_.history + chunk_} * vectors_) {
    for (int64_t tap = 0; tap < u_.window; ++tap) {
      LoadRow(static_cast<const T*>(u_.kernel) + tap * u_.channels + first_, row(weights_, tap));
    }
    if (u_.bias) LoadRow(static_cast<const T*>(u_.bias) + first_, row(weights_, u_.window));
  }

  void Run() {
    const auto bound = [&](int i, int least) {
      return u_.cumulative_lengths ? std::clamp(u_.cumulative_lengths[i], least, u_.tokens) : i;
    };
    int begin = bound(0, 0);
    ZeroOutputs(0, begin);
    for (int request = 0; request < u_.requests; ++request) {
      const int end = bound(request + 1, begin), slot = u_.slots[request];
      if (slot < 0 || slot >= u_.capacity) {
        ZeroOutputs(begin, end);
      } else if (begin < end) {
        Serve(request, slot, begin, end);
      }
      begin = end;
    }
    ZeroOutputs(begin, u_.tokens);
  }

 private:
  using V = Vector<T>;
  using S = Sum<T>;
  static constexpr int kTogether = 4, kStep = kTogether * kLanes<T>;

  V* row(std::vector<V>& rows, int64_t index) const { return rows.data() + index * vectors_; }
  const T* at(Columns columns, int token) const {
    return static_cast<const T*>(columns.data) + token * columns.width + first_;
  }
  T* output(int64_t token) const { return static_cast<T*>(u_.y) + token * u_.channels + first_; }

  void ZeroOutputs(int begin, int end) const {
    for (int token = begin; token < end; ++token) std::memset(output(token), 0, count_ * sizeof(T));
  }

  template <typename P>
  void LoadRow(const P* from, V* to) const {
    if constexpr (std::is_same_v<P, T>) {
      for (int c = 0; c < count_; c += kLanes<T>) *to++ = Load(from + c, count_ - c);
    } else {
      std::copy_n(from, count_, reinterpret_cast<S*>(to));
    }
  }

  template <typename P>
  void StoreRow(const V* from, P* to) const {
    if constexpr (std::is_same_v<P, T>) {
      for (int c = 0; c < count_; c += kLanes<T>) Store(*from++, to + c, count_ - c);
    } else {
      std::copy_n(reinterpret_cast<const S*>(from), count_, to);
    }
  }

  // Calls f with a row of a slot, as a pointer to the pool's type.
  template <typename F>
  void WithState(int64_t slot, int index, F f) const {
    const int64_t offset = (slot * u_.history + index) * u_.channels + first_;
    if (u_.pool_type == u_.type) return f(static_cast<T*>(u_.pool) + offset);
    if (u_.pool_type == ValueType::kF32) return f(static_cast<float*>(u_.pool) + offset);
    f(static_cast<double*>(u_.pool) + offset);
  }

  // The first `history` rows of inputs_ are always the latest inputs, and new ones follow them.
  void Serve(int request, int slot, int begin, int end) {
    int dropped = u_.rejected ? std::clamp(u_.rejected[request], 0, u_.history - u_.window + 1) : 0;
    if (u_.has_state && !u_.has_state[request]) dropped = u_.history;
    std::fill(row(inputs_, 0), row(inputs_, dropped), V{});
    for (int i = dropped; i < u_.history; ++i) {
      WithState(slot, i - dropped, [&](const auto* state) { LoadRow(state, row(inputs_, i)); });
    }
    for (int size; begin < end; begin += size) {
      size = std::min(chunk_, end - begin);
      for (int i = 0; i < size; ++i) Step(begin + i, row(inputs_, u_.history + i));
      std::copy(row(inputs_, size), row(inputs_, size + u_.history), row(inputs_, 0));
    }
    for (int i = 0; i < u_.history; ++i) {
      WithState(slot, i, [&](auto* state) { StoreRow(row(inputs_, i), state); });
    }
  }

  // Writes a token's input to `newest`, and its output.
  void Step(int token, V* newest) {
    LoadRow(at(u_.x, token), newest);
    for (int c = 0; u_.in_gate.data && c < count_; c += kLanes<T>) {
      // Rounded as the pool may round it, so that how a request is cut into steps does not matter.
      T rounded[kLanes<T>];
      Store(newest[c / kLanes<T>] * Load(at(u_.in_gate, token) + c, count_ - c), rounded);
      newest[c / kLanes<T>] = Load(rounded);
    }
    const V* const oldest = newest - int64_t{u_.window - 1} * vectors_;
    for (int first = 0; first < vectors_; first += kTogether) {
      V sums[kTogether];
      std::copy_n(row(weights_, u_.window) + first, kTogether, sums);
      for (int64_t tap = 0, i = first; tap < u_.window; ++tap, i += vectors_) {
        RR_UNROLL
        for (int v = 0; v < kTogether; ++v) sums[v] += oldest[i + v] * weights_[i + v];
      }
      Activate(u_.activation, sums);
      RR_UNROLL
      for (int v = 0; v < kTogether; ++v) {
        const int c = (first + v) * kLanes<T>, left = count_ - c;
        if (left <= 0) break;
        if (u_.out_gate.data) sums[v] *= Load(at(u_.out_gate, token) + c, left);
        if (u_.skip.data) sums[v] += Load(at(u_.skip, token) + c, left);
        Store(sums[v], output(token) + c, left);
      }
    }
  }

  const Update& u_;
  const int first_, count_, vectors_, chunk_;
  std::vector<V> weights_;  // a row for each tap, and last the bias
  std::vector<V> inputs_;
};

template <typename T>
void UpdateChannels(const Update& update, int first, int count) {
  PoolUpdater<T>(update, first, count).Run();
}

}  // namespace rrconv::cpu::RRCONV_ISA
