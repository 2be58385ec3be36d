// What happens between a block's sums and memory.
#pragma once

#include <vector>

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

  // Whether sums are stored as they are.
  bool plain() const { return plain_; }

  // The bias of a row of pixels, for FinishRow.
  void RepeatBias(int pixels, std::vector<T>& repeated) const {
    repeated.resize(bias_ != nullptr ? pixels * channels_ : 0);
    for (T* to = repeated.data(); to != repeated.data() + repeated.size(); to += channels_) {
      std::copy_n(bias_, channels_, to);
    }
  }

  // Finishes all channels of `count` pixels that are `step` apart, from sums that are adjacent.
  // Only an input gradient has a step other than 1, and it is plain.
  void FinishRow(int pixel, int count, int step, const Vector<T>* sums, const T* bias) const {
    const int values = count * channels_;
    T* to = result_ + pixel * channels_;
    if (!plain_) {
      Epilogue row = *this;
      row.bias_ = bias_ != nullptr ? bias : nullptr;
      return row.FinishAny({0, values, 0, 0}, pixel * channels_, sums);
    }
    if (step == 1) {
      for (int i = 0; i < values; i += kLanes<T>) Store(*sums++, to + i, values - i);
      return;
    }
    for (int i = 0, channel = 0; i < values; i += kLanes<T>, ++sums) {
      T narrow[kLanes<T>];
      Store(*sums, narrow);
      for (int lane = 0; lane < std::min(kLanes<T>, values - i); ++lane) {
        to[channel] = narrow[lane];
        if (++channel == channels_) channel = 0, to += step * channels_;
      }
    }
  }

  void Zero(const Block& block, int pixel) const {
    std::memset(result_ + pixel * channels_ + block.channel, 0, block.channels * sizeof(T));
  }

 private:
  // Finishes N vectors, of whose values only the first `count` exist.
  template <int N>
  RR_INLINE void FinishVectors(const Vector<T>* sums, int channel, int64_t at, int count) const {
    Vector<T> values[N];
    const auto combine = [&](const T* from, auto f) RR_INLINE_LAMBDA {
      RR_UNROLL
      for (int v = 0; v < N; ++v)
        values[v] = f(values[v], Load(from + v * kLanes<T>, count - v * kLanes<T>));
    };
    RR_UNROLL
    for (int v = 0; v < N; ++v) values[v] = sums[v];
    const auto add = [](Vector<T> sum, Vector<T> term) { return sum + term; };
    if (bias_ != nullptr) combine(bias_ + channel, add);
    if (residual_ != nullptr) combine(residual_ + at, add);
    if (dy_ == nullptr) {
      Activate(activation_, values);
    } else {
      Differentiate(activation_, values);
      combine(dy_ + at, [activation = activation_](Vector<T> slope, Vector<T> dy) {
        return TimesSlope(activation, dy, slope);
      });
    }
    T* const to = result_ + at;
    RR_UNROLL
    for (int v = 0; v < N; ++v) Store(values[v], to + v * kLanes<T>, count - v * kLanes<T>);
  }

  [[gnu::noinline]] void FinishAny(const Block block, int64_t at, const Vector<T>* sums) const {
    constexpr int kTogether = 4, kStep = kTogether * kLanes<T>;
    int c = 0;
    for (; c + kStep <= block.channels; c += kStep, sums += kTogether) {
      FinishVectors<kTogether>(sums, block.channel + c, at + c, kStep);
    }
    for (; c < block.channels; c += kLanes<T>, ++sums) {
      FinishVectors<1>(sums, block.channel + c, at + c, block.channels - c);
    }
  }

  int64_t channels_;
  Activation activation_;
  T* result_;
  const T *bias_ = nullptr, *residual_ = nullptr, *dy_ = nullptr;
  bool plain_;
};

}  // namespace rrconv::cpu::RRCONV_ISA
