// The activations of jax.nn and their slopes, on vectors. NaN stays NaN.
#pragma once

#include <cmath>

#include "core/problem.h"
#include "cpu/kernels/vector.h"

namespace rrconv::cpu::RRCONV_ISA {

// Good to a few units in the last place.
RR_INLINE Floats Sigmoid(Floats v) {
  // exp(-v) = 2^n * exp(r). Adding kRound leaves the biased n in the low bits.
  constexpr float kRound = 0x1.8p23f + 127, kLimit = 87;
  const Floats t = v > kLimit ? Splat<Floats>(-kLimit) : -v;
  const Floats shifted = t * 1.44269504f + kRound, n = shifted - kRound;
  const Floats r = t - n * 0.693359375f + n * 2.12194440e-4f, r2 = r * r;
  const Floats tail = (r * (1.f / 120) + 1.f / 24) + r2 * (r * (1.f / 5040) + 1.f / 720);
  const Floats series = (r + 1) + r2 * ((r * (1.f / 6) + 0.5f) + r2 * tail);
  return t > kLimit ? Floats{} : 1 / (series * Floats(Words(shifted) << 23) + 1);
}

inline Doubles Sigmoid(Doubles v) {
  for (int i = 0; i < kLanes<double>; ++i) v[i] = 1 / (1 + std::exp(-v[i]));
  return v;
}

// The tanh form of GELU is v * sigmoid(v * (kGeluLinear + kGeluCubic * v * v)).
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

template <typename V>
RR_INLINE V Activate(Activation activation, V v) {
  using S = std::decay_t<decltype(v[0])>;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return v < 0 ? V{} : v;
    case Activation::kSigmoid:
      return Sigmoid(v);
    case Activation::kHardSwish:
      return v * (v <= -3 ? V{} : v >= 3 ? V{} + 1 : (v + 3) * S(1. / 6));
    case Activation::kSilu:
      return v * Sigmoid(v);
    case Activation::kGelu:
      return v * Sigmoid(v * (S(kGeluLinear) + S(kGeluCubic) * v * v));
  }
  return v;
}

// The slope of v * sigmoid(u(v)), given u and v * u'.
template <typename V>
RR_INLINE V GatedSlope(V u, V scaled_slope) {
  const V gate = Sigmoid(u);
  return gate * (scaled_slope * (1 - gate) + 1);
}

// The cotangent of the pre-activation v, from that of its activation. Kinks are as in jax.nn.
template <typename V>
RR_INLINE V PullBack(Activation activation, V v, V dy) {
  using S = std::decay_t<decltype(v[0])>;
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return v > 0 ? dy : V{};
    case Activation::kSigmoid:
      return dy * (Sigmoid(v) * Sigmoid(-v));
    case Activation::kHardSwish:
      return dy * (v <= -3 ? V{} : v >= 3 ? V{} + 1 : v * S(1. / 3) + S(0.5));
    case Activation::kSilu:
      return dy * GatedSlope(v, v);
    case Activation::kGelu: {
      const V linear = S(kGeluLinear) * v, cubic = S(kGeluCubic) * v * v * v;
      return dy * GatedSlope(linear + cubic, linear + 3 * cubic);
    }
  }
  return dy;
}

}  // namespace rrconv::cpu::RRCONV_ISA
