// The epilogue of quantized_conv, from integer sums to int8. Every step is one correctly rounded
// float32 operation.
#pragma once

#include "cuda/common/activation.cuh"

namespace rrconv {

template <int N>
__device__ __forceinline__ void ActivateExactly(Activation activation, float* values) {
  if (activation != Activation::kHardSwish) return Activate<N>(activation, values);
  Transform<N>(values, [](float v) {
    return __fdiv_rn(__fmul_rn(v, fminf(fmaxf(__fadd_rn(v, 3.f), 0.f), 6.f)), 6.f);
  });
}

// `total` is the exact sum of the products and the bias, rounded once.
__device__ __forceinline__ float Dequantize(float total, float scale) {
  return __fmul_rn(total, scale);
}

// Halves round away from zero, and NaN gives 0.
__device__ __forceinline__ int Quantize(float value, float out_scale) {
  // A zero numerator, which ReLU makes common, would take the division's slow path.
  const float units = __fdiv_rn(value == 0 ? out_scale : value, out_scale);
  const int rounded = __float2int_rz(__fadd_rz(units, copysignf(0.5f, units)));
  return value == 0 ? 0 : max(-128, min(127, rounded));
}

}  // namespace rrconv
