// The activations of jax.nn and their slopes, on a few vectors at a time. NaN stays NaN.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "cpu/kernels/vector.h"

namespace rrconv::cpu::RRCONV_ISA {

// In place, and good to a few units in the last place. Each step is taken for all vectors
// before the next, which lets the processor overlap them.
template <int N>
RR_INLINE void Sigmoid(Floats (&values)[N]) {
  // exp(-v) = 2^n * exp(r). Adding kRound leaves the biased n in the low bits.
  constexpr float kRound = 0x1.8p23f + 127, kLimit = 87;
  Floats powers[N];
  decltype(Floats{} < 0) vanishes[N];
  RR_UNROLL
  for (int i = 0; i < N; ++i) {
    const Floats v = values[i], t = v > kLimit ? Splat<Floats>(kLimit) : v;
    const Floats shifted = kRound - t * 1.44269504f, n = shifted - kRound;
    powers[i] = Floats(Words(shifted) << 23);
    vanishes[i] = v < -kLimit;
    values[i] = n * -0.693359375f - t + n * 2.12194440e-4f;
  }
  RR_UNROLL
  for (int i = 0; i < N; ++i) {
    const Floats r = values[i], r2 = r * r;
    const Floats tail = (r * (1.f / 120) + 1.f / 24) + r2 * (1.f / 720);
    values[i] = (r + 1) + r2 * ((r * (1.f / 6) + 0.5f) + r2 * tail);
  }
  RR_UNROLL
  for (int i = 0; i < N; ++i) values[i] = vanishes[i] ? Floats{} : 1 / (values[i] * powers[i] + 1);
}

template <int N>
void Sigmoid(Doubles (&values)[N]) {
  for (int i = 0; i < N; ++i) {
    for (int j = 0; j < kLanes<double>; ++j) values[i][j] = 1 / (1 + std::exp(-values[i][j]));
  }
}

// The normal distribution function of each value, and its density.
template <int N>
RR_INLINE void Normal(const Floats (&values)[N], Floats (&cdf)[N], Floats (&density)[N]) {
  RR_UNROLL
  for (int i = 0; i < N; ++i)
    cdf[i] = NormalLogit(values[i]), density[i] = values[i] * values[i] * -0.5f;
  Sigmoid(cdf);
  Sigmoid(density);  // s, of which exp is s / (1 - s)
  RR_UNROLL
  for (int i = 0; i < N; ++i) density[i] *= float(kNormalPeak) / (1 - density[i]);
}

template <int N>
void Normal(const Doubles (&values)[N], Doubles (&cdf)[N], Doubles (&density)[N]) {
  for (int i = 0; i < N; ++i) {
    for (int j = 0; j < kLanes<double>; ++j) {
      cdf[i][j] = 0.5 * std::erfc(-kRootHalf * values[i][j]);
      density[i][j] = kNormalPeak * std::exp(-0.5 * values[i][j] * values[i][j]);
    }
  }
}

template <typename V, int N>
RR_INLINE void Activate(Activation activation, V (&v)[N]) {
  using S = std::decay_t<decltype(v[0][0])>;
  V gate[N], density[N];
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = v[i] < 0 ? V{} : v[i];
      return;
    case Activation::kHardSwish:
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        v[i] *= v[i] <= -3 ? V{} : v[i] >= 3 ? V{} + 1 : (v[i] + 3) * S(1. / 6);
      }
      return;
    case Activation::kRelu6:
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = v[i] < 0 ? V{} : v[i] > 6 ? V{} + 6 : v[i];
      return;
    case Activation::kGeluExact:
      Normal(v, gate, density);
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] *= gate[i];
      return;
    case Activation::kSigmoid:
      return Sigmoid(v);
    case Activation::kSilu:
    case Activation::kGelu:
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        gate[i] = activation == Activation::kGelu
                      ? v[i] * (S(kGeluLinear) + S(kGeluCubic) * v[i] * v[i])
                      : v[i];
      }
      Sigmoid(gate);
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] *= gate[i];
  }
}

// Replaces each pre-activation with the activation's slope there. Kinks are as in jax.nn.
template <typename V, int N>
RR_INLINE void Differentiate(Activation activation, V (&v)[N]) {
  using S = std::decay_t<decltype(v[0][0])>;
  V gate[N], density[N];
  switch (activation) {
    case Activation::kNone:
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = V{} + 1;
      return;
    case Activation::kRelu:
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = v[i] > 0 ? V{} + 1 : V{};
      return;
    case Activation::kHardSwish:
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        v[i] = v[i] <= -3 ? V{} : v[i] >= 3 ? V{} + 1 : v[i] * S(1. / 3) + S(0.5);
      }
      return;
    case Activation::kRelu6:
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = (v[i] > 0) & (v[i] < 6) ? V{} + 1 : V{};
      return;
    case Activation::kGeluExact:
      Normal(v, gate, density);
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = gate[i] + v[i] * density[i];
      return;
    case Activation::kSigmoid:
      // The slope is even, and 1 - sigmoid(v) loses no digits where v is negative.
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = v[i] > 0 ? -v[i] : v[i];
      Sigmoid(v);
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] *= 1 - v[i];
      return;
    case Activation::kSilu:
    case Activation::kGelu:
      // For v * sigmoid(u(v)): the gate starts as u, and v becomes v * u'.
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        gate[i] = v[i];
        if (activation == Activation::kSilu) continue;
        const V linear = S(kGeluLinear) * v[i], cubic = S(kGeluCubic) * v[i] * v[i] * v[i];
        gate[i] = linear + cubic;
        v[i] = linear + 3 * cubic;
      }
      Sigmoid(gate);
      RR_UNROLL
      for (int i = 0; i < N; ++i) v[i] = gate[i] * (v[i] * (1 - gate[i]) + 1);
  }
}

// As in jax.nn, nothing passes a closed ReLU, not even NaN.
template <typename V>
RR_INLINE V TimesSlope(Activation activation, V dy, V slope) {
  const bool is_gate = activation == Activation::kRelu || activation == Activation::kRelu6;
  return !is_gate ? slope * dy : slope > 0 ? dy : V{};
}

}  // namespace rrconv::cpu::RRCONV_ISA
