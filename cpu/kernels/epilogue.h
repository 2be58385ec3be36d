// What happens between a block's sums and memory.
#pragma once

#include "cpu/kernels/activation.h"
#include "cpu/pass.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
class Epilogue {
 public:
  // Pixels are counted from `first`.
  Epilogue(const Pass& pass, int set, int image, int64_t first)
      : channels_(pass.channels()), activation_(pass.problem.activation) {
    const Problem& p = pass.problem;
    const Buffers& b = pass.buffers;
    const auto offset = [&](BatchSteps steps) {
      return (steps(set, image) * pass.pixels() + first) * channels_;
    };
    result_ = static_cast<T*>(pass.result) + offset(p.dense_steps());
    if (p.has_bias) bias_ = static_cast<const T*>(b.bias) + p.steps.bias(set, image) * channels_;
    if (p.has_residual) residual_ = static_cast<const T*>(b.residual) + offset(p.steps.residual);
    if (pass.slopes) dy_ = static_cast<const T*>(b.dy) + offset(p.steps.dy);
    plain_ = !p.has_bias && !p.has_residual && activation_ == Activation::kNone;
  }

  template <int kVectors>
  RR_INLINE void Finish(const Block& block, int pixel, const Vector<T> (&sums)[kVectors]) const {
    const int64_t at = pixel * channels_ + block.channel;
    if (plain_ && block.channels == kVectors * kLanes<T>) {
      T* const to = result_ + at;
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v) Store(sums[v], to + v * kLanes<T>);
      return;
    }
    Vector<T> spilled[kVectors];  // a copy, so that the sums themselves can stay in registers
    RR_UNROLL
    for (int v = 0; v < kVectors; ++v) spilled[v] = sums[v];
    FinishAny(block, at, spilled);
  }

  void Zero(const Block& block, int pixel) const {
    std::memset(result_ + pixel * channels_ + block.channel, 0, block.channels * sizeof(T));
  }

 private:
  // Calls f with each vector of the `count` values at `from`, and its index.
  template <typename F>
  RR_INLINE static void ForEach(const T* from, int count, F f) {
    int v = 0;
    for (; count >= kLanes<T>; count -= kLanes<T>, from += kLanes<T>) f(v++, Load(from));
    if (count > 0) f(v, Load(from, count));
  }

  [[gnu::noinline]] void FinishAny(const Block block, int64_t at, Vector<T>* sums) const {
    const auto add = [sums](int v, Vector<T> term) { sums[v] += term; };
    if (bias_ != nullptr) ForEach(bias_ + block.channel, block.channels, add);
    if (residual_ != nullptr) ForEach(residual_ + at, block.channels, add);
    if (dy_ == nullptr) {
      Activate(activation_, sums, block.vectors);
    } else {
      Differentiate(activation_, sums, block.vectors);
      // As in jax.nn, nothing passes a closed ReLU, not even NaN.
      ForEach(dy_ + at, block.channels,
              [sums, relu = activation_ == Activation::kRelu](int v, Vector<T> dy) {
                sums[v] = !relu ? sums[v] * dy : sums[v] > 0 ? dy : Vector<T>{};
              });
    }
    T* const to = result_ + at;
    for (int c = 0; c < block.channels; c += kLanes<T>) Store(*sums++, to + c, block.channels - c);
  }

  int64_t channels_;
  Activation activation_;
  T* result_;
  const T *bias_ = nullptr, *residual_ = nullptr, *dy_ = nullptr;
  bool plain_;
};

}  // namespace rrconv::cpu::RRCONV_ISA
