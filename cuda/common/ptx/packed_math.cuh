// Arithmetic on a 32-bit word that holds one float or two half values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace rrconv {

// Each hexadecimal digit of `selector`, from 8 to b, fills a byte with the top bit of byte 0 to 3.
__device__ __forceinline__ uint32_t SpreadSigns(uint32_t word, int selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// The same for two words. The digits c to f stand for the bytes of the second.
__device__ __forceinline__ uint32_t SpreadSigns(uint32_t first, uint32_t second, int selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(selector));
  return first;
}

// On a word of one float or two half values: the maximum, which is NaN if either value is, and a
// mask of the values where a > b.
__device__ __forceinline__ uint32_t MaxOrNan(float, uint32_t a, uint32_t b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
__device__ __forceinline__ uint32_t MaxOrNan(__half, uint32_t a, uint32_t b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
__device__ __forceinline__ uint32_t MaxOrNan(__nv_bfloat16, uint32_t a, uint32_t b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
__device__ __forceinline__ uint32_t GreaterMask(float, uint32_t a, uint32_t b) {
  return __uint_as_float(a) > __uint_as_float(b) ? ~0u : 0u;
}
__device__ __forceinline__ uint32_t GreaterMask(__half, uint32_t a, uint32_t b) {
  return __hgt2_mask(reinterpret_cast<__half2&>(a), reinterpret_cast<__half2&>(b));
}
__device__ __forceinline__ uint32_t GreaterMask(__nv_bfloat16, uint32_t a, uint32_t b) {
  return __hgt2_mask(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
}

__device__ __forceinline__ float MaxOrNan(float a, float b) {
  return __uint_as_float(MaxOrNan(float(), __float_as_uint(a), __float_as_uint(b)));
}

}  // namespace rrconv
