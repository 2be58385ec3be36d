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

// The same for a thread's sums, none larger than `largest`, of two or four neighbouring channels.
// Each row's results make one word. It takes a few instructions a sum if the channels are
// *ordinary*: no bias can carry a sum out of int32, and they share an out_scale that like the other
// scales is far from the ends of float32.
template <int kRows, int kChannels>
__device__ __forceinline__ void Requantize(Activation activation,
                                           const ChannelScales (&channels)[kChannels], int largest,
                                           const int (&sums)[kRows][kChannels],
                                           uint32_t (&words)[kRows]) {
  const auto pack = [&](auto result) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      words[r] = 0;
#pragma unroll
      for (int c = kChannels - 2; c >= 0; c -= 2) {
        words[r] = PackInt8(result(r, c), result(r, c + 1), words[r]);
      }
    }
  };
  const float out_scale = channels[0].out_scale;
  bool is_ordinary = out_scale > 0x1p-40f && out_scale < 0x1p40f;
#pragma unroll
  for (const ChannelScales& channel : channels) {
    const uint32_t bias = channel.bias;
    is_ordinary &= min(bias, -bias) <= uint32_t(INT32_MAX - largest) &&
                   fabsf(channel.scale) < 0x1p40f && channel.out_scale == out_scale;
  }
  if (!is_ordinary) {
    return pack([&](int r, int c) { return Requantize(activation, channels[c], sums[r][c]); });
  }

  float values[kRows * kChannels];
#pragma unroll
  for (int i = 0; i < kRows * kChannels; ++i) {
    const ChannelScales& channel = channels[i % kChannels];
    values[i] = __fmul_rn(sums[i / kChannels][i % kChannels] + channel.bias, channel.scale);
  }
  if (activation == Activation::kRelu) {
    Transform<kRows * kChannels>(values, [](float v) { return fmaxf(v, 0); });
  } else if (activation == Activation::kHardSwish) {
    Transform<kRows * kChannels>(
        values, [](float v) { return QuickQuotient(SixHardSwishes(v), 6.f, 1.f / 6); });
  } else {
    Activate<kRows * kChannels>(activation, values);
  }
  const float reciprocal = __frcp_rn(out_scale);
  pack([&](int r, int c) {
    // Setting the last bit moves a half away from zero, and no other number across one.
    const float units = QuickQuotient(values[r * kChannels + c], out_scale, reciprocal);
    return __float2int_rn(__uint_as_float(__float_as_uint(units) | 1));
  });
}

}  // namespace rrconv
