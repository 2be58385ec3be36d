// The epilogue of quantized_conv, from integer sums to int8. Every step is one correctly rounded
// float32 operation.
#pragma once

#include "cuda/common/activation.cuh"

namespace rrconv {

// What turns one channel's sums into results.
struct ChannelScales {
  int bias;
  float scale, out_scale;
};

// The correctly rounded quotient, given the correctly rounded reciprocal, unless anything overflows
// or underflows on the way (Brisebarre, Muller and Raina, 2004).
__device__ __forceinline__ float QuickQuotient(float dividend, float divisor, float reciprocal) {
  const float rough = __fmul_rn(dividend, reciprocal);
  return fmaf(fmaf(-rough, divisor, dividend), reciprocal, rough);
}

__device__ __forceinline__ float SixHardSwishes(float v) {
  return __fmul_rn(v, fminf(fmaxf(__fadd_rn(v, 3.f), 0.f), 6.f));
}

// For any sum and scales. Halves round away from zero, and NaN gives 0.
static __device__ __noinline__ int Requantize(Activation activation, ChannelScales channel,
                                              int64_t sum) {
  float value = __fmul_rn(static_cast<float>(sum + channel.bias), channel.scale);
  if (activation == Activation::kHardSwish) {
    value = __fdiv_rn(SixHardSwishes(value), 6.f);
  } else {
    Activate<1>(activation, &value);
  }
  const float units = value == 0 ? 0 : __fdiv_rn(value, channel.out_scale);
  return max(-128, min(127, __float2int_rz(__fadd_rz(units, copysignf(0.5f, units)))));
}

// Saturates two results to int8, and moves them in below the lower half of `above`.
__device__ __forceinline__ uint32_t PackInt8(int low, int high, uint32_t above = 0) {
  uint32_t word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(high), "r"(low), "r"(above));
  return word;
}

// A channel is *ordinary* if its bias cannot carry a sum of at most `largest` out of int32, and its
// scales are far from the ends of float32.
__device__ __forceinline__ bool IsOrdinary(const ChannelScales& channel, int largest) {
  const uint32_t bias = channel.bias;
  return min(bias, -bias) <= uint32_t(INT32_MAX - largest) && fabsf(channel.scale) < 0x1p40f &&
         channel.out_scale > 0x1p-40f && channel.out_scale < 0x1p40f;
}

// `Requantize` in a few instructions, for ordinary channels with one out_scale. It does not
// saturate.
struct QuickRequantizer {
  Activation activation;
  float out_scale, reciprocal;

  __device__ __forceinline__ int operator()(const ChannelScales& channel, int sum) const {
    float value = __fmul_rn(sum + channel.bias, channel.scale);
    if (activation == Activation::kRelu) {
      value = fmaxf(value, 0);
    } else if (activation == Activation::kHardSwish) {
      value = QuickQuotient(SixHardSwishes(value), 6.f, 1.f / 6);
    } else {
      Activate<1>(activation, &value);
    }
    // Setting the last bit moves a half away from zero, and no other number across one.
    const float units = QuickQuotient(value, out_scale, reciprocal);
    return __float2int_rn(__uint_as_float(__float_as_uint(units) | 1));
  }
};

// Calls `f(requantize)`, from a branch of its own for each kind of `requantize(channel, sum)`. It
// is a quick one if `is_ordinary`, which says that all channels are, and have this out_scale.
template <typename F>
__device__ __forceinline__ void WithRequantizer(Activation activation, bool is_ordinary,
                                                float out_scale, F f) {
  if (!is_ordinary) {
    return f([=](const ChannelScales& channel, int sum) {
      return Requantize(activation, channel, sum);
    });
  }
  const float reciprocal = __frcp_rn(out_scale);
  WithActivation(activation,
                 [&](Activation known) { f(QuickRequantizer{known, out_scale, reciprocal}); });
}

}  // namespace rrconv
