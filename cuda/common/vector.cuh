// Neighbouring channels, moved by one instruction and widened to float32 for arithmetic.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace rrconv {

constexpr unsigned kAllLanes = 0xffffffffu;

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// N values as they lie in memory. Half types stay packed, two to a register, until they are used.
template <typename T, int N>
struct Packed {
  using Value = T;
  static constexpr int kBytes = sizeof(T) * N;
  using Bits = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

  uint32_t words[(kBytes + 3) / 4];

  // The compiler may move a load past anything, unless it is kOrdered.
  template <bool kOrdered = false>
  static __device__ __forceinline__ Packed Load(const T* address) {
    const Bits* source = reinterpret_cast<const Bits*>(address);
    const Bits bits = kOrdered ? *source : __ldg(source);
    if constexpr (kBytes == 16) {
      return {{bits.x, bits.y, bits.z, bits.w}};
    } else if constexpr (kBytes == 8) {
      return {{bits.x, bits.y}};
    } else {
      return {{bits}};
    }
  }

  // Zeros unless `wanted`.
  static __device__ __forceinline__ Packed LoadIf(bool wanted, const T* address) {
    return wanted ? Load(address) : Packed{};
  }

  __device__ __forceinline__ void Store(T* address) const {
    Bits& bits = *reinterpret_cast<Bits*>(address);
    if constexpr (kBytes == 16) {
      bits = {words[0], words[1], words[2], words[3]};
    } else if constexpr (kBytes == 8) {
      bits = {words[0], words[1]};
    } else {
      bits = static_cast<Bits>(words[0]);
    }
  }

  __device__ __forceinline__ void StoreIf(bool wanted, T* address) const {
    if (wanted) Store(address);
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      // Volatile, or the compiler repeats the widening inside every predicated use.
      float value;
      if (i % 2) {
        asm volatile("and.b32 %0, %1, 0xffff0000;" : "=f"(value) : "r"(words[i / 2]));
      } else {
        asm volatile("shl.b32 %0, %1, 16;" : "=f"(value) : "r"(words[i / 2]));
      }
      return value;
    } else {
      const __half2 pair = reinterpret_cast<const __half2&>(words[i / 2]);
      return i % 2 ? __high2float(pair) : __low2float(pair);
    }
  }

  static __device__ __forceinline__ Packed Round(const float* values) {
    Packed packed;
#pragma unroll
    for (int w = 0; w < (kBytes + 3) / 4; ++w) {
      if constexpr (std::is_same_v<T, float>) {
        packed.words[w] = __float_as_uint(values[w]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        const auto pair = __floats2bfloat162_rn(values[2 * w], N > 1 ? values[2 * w + 1] : 0.f);
        packed.words[w] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        const auto pair = __floats2half2_rn(values[2 * w], N > 1 ? values[2 * w + 1] : 0.f);
        packed.words[w] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    return packed;
  }
};

template <typename T, int kVector, int N>
__device__ __forceinline__ void Widen(const Packed<T, kVector> (&line)[N],
                                      float (&values)[N][kVector]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int c = 0; c < kVector; ++c) values[i][c] = line[i][c];
  }
}

// Stores an element of dkernel or dbias, which has the type of the values unless it is `wide`.
template <typename T>
__device__ __forceinline__ void StoreGradient(void* result, int64_t index, Accumulator<T> sum,
                                              bool wide) {
  if (sizeof(T) == 2 && wide) {
    static_cast<float*>(result)[index] = sum;
  } else {
    static_cast<T*>(result)[index] = static_cast<T>(sum);
  }
}

// Stores the first `valid` bytes of kWords words, at an address with the given alignment.
template <int kElementBytes, int kWords>
__device__ __forceinline__ void StoreWords(char* address, const uint32_t (&words)[kWords],
                                           int alignment, int valid) {
  if (alignment >= 4 * kWords) {
    if constexpr (kWords == 4) {
      *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
    } else if constexpr (kWords == 2) {
      *reinterpret_cast<uint2*>(address) = {words[0], words[1]};
    } else {
      *reinterpret_cast<uint32_t*>(address) = words[0];
    }
  } else if (kElementBytes == 4 || alignment >= 4) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (4 * i < valid) reinterpret_cast<uint32_t*>(address)[i] = words[i];
    }
  } else {
    using Piece = std::conditional_t<kElementBytes == 1, uint8_t, uint16_t>;
#pragma unroll
    for (int i = 0; i < 4 * kWords; i += sizeof(Piece)) {
      if (i < valid) *reinterpret_cast<Piece*>(address + i) = words[i / 4] >> 8 * (i % 4);
    }
  }
}

// `base + count * step_bytes`, as one IMAD.WIDE. Written in C++ or as mad.wide, a constant count
// costs three instructions. Volatile keeps it out of conditions, so that a conditional load or
// store is a predicate and not a branch.
template <typename T>
__device__ __forceinline__ T* Advance(T* base, int count, int step_bytes) {
  T* address;
  asm volatile(
      "{ .reg .b32 low, high;"
      "  mov.b64 {low, high}, %3;"
      "  mad.lo.cc.u32 low, %1, %2, low;"
      "  madc.hi.s32 high, %1, %2, high;"
      "  mov.b64 %0, {low, high}; }"
      : "=l"(address)
      : "r"(step_bytes), "r"(count), "l"(base));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The same address, which the compiler will keep in registers and not compute again inside a loop.
template <typename T>
__device__ __forceinline__ T* KeepInRegisters(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Tests a bit in a form that ptxas merges with its neighbours: one R2P instruction sets up to
// seven predicates from bits 0 to 6 of a byte.
__device__ __forceinline__ bool TestBit(uint32_t word, int bit) {
  uint32_t masked;
  asm("and.b32 %0, %1, %2;" : "=r"(masked) : "r"(word), "r"(1u << bit));
  return masked != 0;
}

}  // namespace rrconv
