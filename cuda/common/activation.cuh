// The activations of jax.nn, applied to values in registers.
#pragma once

#include "core/activation.h"
#include "cuda/common/problem.h"

namespace rrconv {

// Two special-function instructions, good to a few units in the last place.
__device__ __forceinline__ float Sigmoid(float v) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(v * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(result + 1.f));
  return result;
}
__device__ __forceinline__ double Sigmoid(double v) { return 1. / (1. + exp(-v)); }

__device__ __forceinline__ float NormalCdf(float v) { return Sigmoid(NormalLogit(v)); }
__device__ __forceinline__ double NormalCdf(double v) { return 0.5 * erfc(-kRootHalf * v); }

template <int N, typename A, typename F>
__device__ __forceinline__ void Transform(A* values, F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = f(values[i]);
}

// Takes many values at once so that the switch is paid once. NaN stays NaN.
template <int N, typename A>
__device__ __forceinline__ void Activate(Activation activation, A* values) {
  switch (activation) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return Transform<N>(values, [](A v) { return v < 0 ? A(0) : v; });
    case Activation::kSigmoid:
      return Transform<N>(values, [](A v) { return Sigmoid(v); });
    case Activation::kHardSwish:
      return Transform<N>(values,
                          [](A v) { return v * fmin(fmax(v + 3, A(0)), A(6)) * A(1. / 6); });
    case Activation::kSilu:
      return Transform<N>(values, [](A v) { return v * Sigmoid(v); });
    case Activation::kGelu:
      return Transform<N>(
          values, [](A v) { return v * Sigmoid(v * (A(kGeluLinear) + A(kGeluCubic) * v * v)); });
    case Activation::kGeluExact:
      return Transform<N>(values, [](A v) { return v * NormalCdf(v); });
    case Activation::kRelu6:
      return Transform<N>(values, [](A v) { return v < 0 ? A(0) : v > 6 ? A(6) : v; });
  }
}

// Calls `f(activation)` from a branch of its own, in which the compiler knows the value.
template <typename F>
__device__ __forceinline__ void WithActivation(Activation activation, F f) {
  switch (activation) {
    case Activation::kNone:
      return f(Activation::kNone);
    case Activation::kRelu:
      return f(Activation::kRelu);
    case Activation::kSigmoid:
      return f(Activation::kSigmoid);
    case Activation::kHardSwish:
      return f(Activation::kHardSwish);
    case Activation::kSilu:
      return f(Activation::kSilu);
    case Activation::kGelu:
      return f(Activation::kGelu);
    case Activation::kGeluExact:
      return f(Activation::kGeluExact);
    case Activation::kRelu6:
      return f(Activation::kRelu6);
  }
}

// Replaces each pre-activation with its cotangent, given `dy(i)`, that of the activated value. As
// in jax.nn, ReLU has the slope 0 at 0, and where it is closed not even NaN passes.
template <int N, typename Dy>
__device__ __forceinline__ void PullBack(Activation activation, float* values, Dy dy) {
  const auto times = [&](auto slope) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = slope(values[i]) * dy(i);
  };
  // The slope of v * sigmoid(u(v)), given u and v * u'.
  const auto gated = [](float u, float scaled_slope) {
    const float gate = Sigmoid(u);
    return gate * fmaf(scaled_slope, 1.f - gate, 1.f);
  };
  switch (activation) {
    case Activation::kNone:
      return times([](float) { return 1.f; });
    case Activation::kRelu:
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = values[i] > 0 ? dy(i) : 0.f;
      return;
    case Activation::kSigmoid:
      return times([](float v) { return Sigmoid(v) * Sigmoid(-v); });
    case Activation::kHardSwish:
      return times([](float v) { return v <= -3 ? 0.f : v >= 3 ? 1.f : fmaf(v, 1.f / 3, 0.5f); });
    case Activation::kSilu:
      return times([&](float v) { return gated(v, v); });
    case Activation::kGelu:
      return times([&](float v) {
        const float linear = float(kGeluLinear) * v, cubic = float(kGeluCubic) * v * v * v;
        return gated(linear + cubic, linear + 3 * cubic);
      });
    case Activation::kGeluExact:
      return times([](float v) {
        return fmaf(float(kNormalPeak) * v, __expf(-0.5f * v * v), NormalCdf(v));
      });
    case Activation::kRelu6:
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = values[i] > 0 && values[i] < 6 ? dy(i) : 0.f;
      return;
  }
}

}  // namespace rrconv
