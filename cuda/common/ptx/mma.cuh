// A warp's matrix instructions: ldmatrix, movmatrix and mma.sync.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/common/ptx/shared.cuh"

namespace rrconv {

// Loads 2 or 4 matrices of 8 rows x 16 bytes. Lane 8 * i + r gives the address of matrix i's row r.
template <int kCount, bool kTransposed = false>
__device__ __forceinline__ void LoadMatricesAt(uint32_t* m, uint32_t address) {
  if constexpr (kCount == 4 && kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  } else if constexpr (kCount == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  } else if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(address));
  }
}

template <int kCount, bool kTransposed = false>
__device__ __forceinline__ void LoadMatrices(uint32_t* m, int offset) {
  LoadMatricesAt<kCount, kTransposed>(m, SharedAddress(offset));
}

// Transposes an 8 x 8 matrix of half values, of which lane 4 * r + t holds word t of row r.
__device__ __forceinline__ uint32_t Transpose(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// c (16 x 8) += a (16 rows x 32 bytes) * b (32 bytes x 8 columns). Float operands are TF32. The
// compiler may move a product past anything, unless it is kOrdered.
#define RR_MMA(sum, shape_and_types)                                                        \
  ("mma.sync.aligned." shape_and_types                                                      \
   " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : sum(c[0]),          \
   sum(c[1]), sum(c[2]), sum(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), \
   "r"(b[1]))
#define RR_DEFINE_MMA(Value, Sum, sum, shape_and_types)                                      \
  template <bool kOrdered = false>                                                           \
  __device__ __forceinline__ void Mma(Value, Sum* c, const uint32_t* a, const uint32_t* b) { \
    if constexpr (kOrdered) {                                                                \
      asm volatile RR_MMA(sum, shape_and_types);                                             \
    } else {                                                                                 \
      asm RR_MMA(sum, shape_and_types);                                                      \
    }                                                                                        \
  }
RR_DEFINE_MMA(__half, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
RR_DEFINE_MMA(__nv_bfloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
RR_DEFINE_MMA(float, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
RR_DEFINE_MMA(int8_t, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
#undef RR_DEFINE_MMA
#undef RR_MMA

// The same with half as many terms: c (16 x 8) += a (16 rows x 16 bytes) * b (16 bytes x 8
// columns).
#define RR_DEFINE_HALF_MMA(Value, types)                                                    \
  __device__ __forceinline__ void HalfMma(Value, float* c, const uint32_t* a, uint32_t b) { \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." types                                       \
        ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                    \
        : "r"(a[0]), "r"(a[1]), "r"(b));                                                    \
  }
RR_DEFINE_HALF_MMA(__half, "f16.f16")
RR_DEFINE_HALF_MMA(__nv_bfloat16, "bf16.bf16")
#undef RR_DEFINE_HALF_MMA

// To the nearest. Ties go to even where that takes one instruction, and otherwise away from zero.
__device__ __forceinline__ uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

}  // namespace rrconv
