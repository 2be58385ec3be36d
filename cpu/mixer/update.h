// Serves every request of an Update, for one strip. The requests take turns, so even two in one
// slot give the same bits each time.
#pragma once

#include "cpu/mixer/strip.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
class PoolUpdater {
 public:
  PoolUpdater(const Update& update, const MixerTask& task)
      : u_(update),
        strip_(update, task),
        chunk_(u_.parents ? u_.window : std::min(u_.tokens, std::max(u_.history, 16))),
        inputs_(strip_, u_.history + chunk_),
        taps_(u_.window) {}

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
  void ZeroOutputs(int begin, int end) const {
    for (int token = begin; token < end; ++token) strip_.Clear(strip_.Output(token));
  }

  // Calls f with a row of a slot, as a pointer to the pool's type.
  template <typename F>
  void WithState(int64_t slot, int index, F f) const {
    const int64_t row = slot * u_.history + index;
    if (u_.pool_type == u_.type) return f(strip_.At(u_.pool, row));
    if (u_.pool_type == ValueType::kF32) return f(strip_.template At<float>(u_.pool, row));
    f(strip_.template At<double>(u_.pool, row));
  }

  // The first `history` rows of inputs_ are always the latest inputs, and new ones follow them.
  void Serve(int request, int slot, int begin, int end) {
    int dropped = u_.rejected ? std::clamp(u_.rejected[request], 0, u_.history - u_.reach()) : 0;
    if (u_.has_state && !u_.has_state[request]) dropped = u_.history;
    std::fill(inputs_[0], inputs_[dropped], Vector<T>{});
    for (int i = dropped; i < u_.history; ++i) {
      WithState(slot, i - dropped, [&](const auto* state) { strip_.LoadRow(state, inputs_[i]); });
    }
    if (u_.parents) return Verify(begin, end);
    for (int size; begin < end; begin += size) {
      size = std::min(chunk_, end - begin);
      for (int i = 0; i < size; ++i) Step(begin + i, u_.history + i);
      std::copy(inputs_[size], inputs_[size + u_.history], inputs_[0]);
    }
    for (int i = 0; i < u_.history; ++i) {
      WithState(slot, i, [&](auto* state) { strip_.StoreRow(inputs_[i], state); });
    }
  }

  // Writes a token's input to a row of inputs_, and its output.
  void Step(int token, int row) {
    strip_.LoadInput(token, inputs_[row]);
    for (int tap = 0; tap < u_.window; ++tap)
      taps_[tap] = {tap, token, inputs_[row - u_.reach() + tap * u_.dilation]};
    strip_.WriteOutput(token, taps_);
  }

  // Each token of a tree loads its own ancestors.
  void Verify(int begin, int end) {
    for (int token = begin; token < end; ++token) {
      for (int tap = u_.window - 1, position = token - begin; tap >= 0; --tap) {
        Vector<T>* const row = inputs_[u_.history + (position < 0 ? position : tap)];
        if (position >= 0) strip_.LoadInput(begin + position, row);
        taps_[tap] = {tap, token, row};
        position = u_.Before(begin, position, u_.dilation);
      }
      strip_.WriteOutput(token, taps_);
    }
  }

  const Update& u_;
  Strip<T> strip_;
  const int chunk_;
  typename Strip<T>::Rows inputs_;
  typename Strip<T>::Taps taps_;
};

template <typename T>
void UpdatePool(const Update& update, const MixerTask& task) {
  PoolUpdater<T>(update, task).Run();
}

}  // namespace rrconv::cpu::RRCONV_ISA
