// The PTX that the gemm family uses. Shared memory is addressed by byte offsets into the block's
// dynamic allocation.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace rrconv::gemm {

template <typename T>
__device__ __forceinline__ T* Shared(int offset) {
  extern __shared__ __align__(1024) char shared[];
  return reinterpret_cast<T*>(shared + offset);
}

__device__ __forceinline__ uint32_t SharedAddress(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(Shared<char>(0))) + offset;
}

// threadIdx.x, for code in a loop whose registers are scarce. The compiler will not move what
// follows from it out of the loop.
__device__ __forceinline__ int FreshThreadIndex() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Starts a copy of 4, 8 or 16 bytes, if `issued`. Unless `read`, it writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(int offset, const void* source, bool read,
                                          bool issued = true) {
#define RR_COPY(kind)                                                                    \
  asm volatile(                                                                          \
      "{ .reg .pred blank, issued; setp.eq.u32 blank, %2, 0; setp.ne.u32 issued, %3, 0;" \
      "  @issued cp.async." kind " [%0], [%1], %4, blank; }"                             \
      :                                                                                  \
      : "r"(SharedAddress(offset)), "l"(source), "r"(int{read}), "r"(int{issued}), "n"(kBytes))
  if constexpr (kBytes == 16) {
    RR_COPY("cg.shared.global.L2::128B");
  } else {
    RR_COPY("ca.shared.global");
  }
#undef RR_COPY
}

// Waits for this thread's copies.
__device__ __forceinline__ void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads 2 or 4 matrices of 8 rows x 16 bytes. Lane 8 * i + r gives the offset of matrix i's row r.
template <int kCount, bool kTransposed = false>
__device__ __forceinline__ void LoadMatrices(uint32_t* m, int offset) {
  const uint32_t address = SharedAddress(offset);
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

// c (16 x 8) += a (16 rows x 32 bytes) * b (32 bytes x 8 columns). Float operands are TF32.
#define RR_DEFINE_MMA(Value, Sum, sum, shape_and_types)                                      \
  __device__ __forceinline__ void Mma(Value, Sum* c, const uint32_t* a, const uint32_t* b) { \
    asm("mma.sync.aligned." shape_and_types                                                  \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                                         \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                 \
  }
RR_DEFINE_MMA(__half, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
RR_DEFINE_MMA(__nv_bfloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
RR_DEFINE_MMA(float, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
RR_DEFINE_MMA(int8_t, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
#undef RR_DEFINE_MMA

__device__ __forceinline__ uint32_t RoundToTf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Each hexadecimal digit of `selector`, from 8 to b, fills a byte with the top bit of byte 0 to 3.
__device__ __forceinline__ uint32_t SpreadSigns(uint32_t word, int selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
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

}  // namespace rrconv::gemm
