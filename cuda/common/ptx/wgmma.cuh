// Hopper's matrix instruction, which four warps issue together and which runs beside
// their other work. Its left operand and its sums lie in registers as those of `Mma` do, 16 rows to
// a warp; its right operand, of up to 128 columns, stays in shared memory. Only sm_90a has it.
#pragma once

#include "cuda/common/ptx/mma.cuh"

namespace rrconv {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

constexpr int kWarpgroupThreads = 128;

// Describes a right operand. Adding n to the result moves it on by n 16-byte vectors.
__device__ __forceinline__ uint64_t MatrixDescriptor(int offset, int leading_bytes,
                                                     int stride_bytes, bool swizzled) {
  return uint64_t{swizzled} << 62 | static_cast<uint64_t>(stride_bytes / 16) << 32 |
         static_cast<uint64_t>(leading_bytes / 16) << 16 | (SharedAddress(offset) & 0x3ffff) / 16;
}

// That addition in 32 bits, which saves instructions where n is not a constant.
__device__ __forceinline__ uint64_t MovedOn(uint64_t descriptor, uint32_t vectors) {
  return descriptor >> 32 << 32 | static_cast<uint32_t>(descriptor) + vectors;
}

// Two 16-byte vectors, each of all columns side by side.
__device__ __forceinline__ uint64_t KMajorDescriptor(int offset, int columns = 64) {
  return MatrixDescriptor(offset, 16 * columns, 128, false);
}

// 16 swizzled rows of 64 half values, from a multiple of 1024 bytes. Columns from 64 on lie
// `plane_bytes` further.
__device__ __forceinline__ uint64_t NMajorDescriptor(int offset, int plane_bytes = 1024) {
  return MatrixDescriptor(offset, plane_bytes, 1024, true);
}

#define RR_FOUR(sum, f) sum(c[f][0]), sum(c[f][1]), sum(c[f][2]), sum(c[f][3])
#define RR_WARPGROUP_MMA(sum, shape_and_types, options)                                        \
  asm volatile("wgmma.mma_async.sync.aligned." shape_and_types                                 \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"  \
               "  %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}," \
               " {%32, %33, %34, %35}, %36, 1" options ";"                                     \
               : RR_FOUR(sum, 0), RR_FOUR(sum, 1), RR_FOUR(sum, 2), RR_FOUR(sum, 3),           \
                 RR_FOUR(sum, 4), RR_FOUR(sum, 5), RR_FOUR(sum, 6), RR_FOUR(sum, 7)            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kRows}))

// Starts c += a * b. kRows says that `b` came from NMajorDescriptor.
template <typename T, bool kRows, typename Sum>
__device__ __forceinline__ void Wgmma(Sum (&c)[8][4], const uint32_t* a, uint64_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    RR_WARPGROUP_MMA("+f", "m64n64k16.f32.f16.f16", ", 1, 1, %37");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    RR_WARPGROUP_MMA("+f", "m64n64k16.f32.bf16.bf16", ", 1, 1, %37");
  } else if constexpr (std::is_same_v<T, float>) {
    RR_WARPGROUP_MMA("+f", "m64n64k8.f32.tf32.tf32", ", 1, 1");
  } else {
    RR_WARPGROUP_MMA("+r", "m64n64k32.s32.s8.s8", "");
  }
}
#undef RR_WARPGROUP_MMA

#define RR_SIXTEEN(sum, f) \
  RR_FOUR(sum, f), RR_FOUR(sum, f + 1), RR_FOUR(sum, f + 2), RR_FOUR(sum, f + 3)
#define RR_WARPGROUP_MMA(sum, shape_and_types, options)                                    \
  asm volatile(                                                                            \
      "wgmma.mma_async.sync.aligned." shape_and_types                                      \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"       \
      "  %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"       \
      "  %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"  \
      "  %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}," \
      " {%64, %65, %66, %67}, %68, 1" options ";"                                          \
      : RR_SIXTEEN(sum, 0), RR_SIXTEEN(sum, 4), RR_SIXTEEN(sum, 8), RR_SIXTEEN(sum, 12)    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kRows}))

// The same with 128 columns.
template <typename T, bool kRows, typename Sum>
__device__ __forceinline__ void Wgmma(Sum (&c)[16][4], const uint32_t* a, uint64_t b) {
  if constexpr (std::is_same_v<T, __half>) {
    RR_WARPGROUP_MMA("+f", "m64n128k16.f32.f16.f16", ", 1, 1, %69");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    RR_WARPGROUP_MMA("+f", "m64n128k16.f32.bf16.bf16", ", 1, 1, %69");
  } else if constexpr (std::is_same_v<T, float>) {
    RR_WARPGROUP_MMA("+f", "m64n128k8.f32.tf32.tf32", ", 1, 1");
  } else {
    RR_WARPGROUP_MMA("+r", "m64n128k32.s32.s8.s8", "");
  }
}
#undef RR_WARPGROUP_MMA

#define RR_WARPGROUP_MMA(shape_and_types, last_operands, ...)                                \
  asm volatile(                                                                              \
      "wgmma.mma_async.sync.aligned." shape_and_types                                        \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" last_operands \
      ", 1, 1, 1, 0;"                                                                        \
      : __VA_ARGS__                                                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define RR_NARROW_MMA(types)                                                                       \
  if constexpr (kFragments == 4) {                                                                 \
    RR_WARPGROUP_MMA("m64n32k16.f32." types, "}, {%16, %17, %18, %19}, %20", RR_SIXTEEN("+f", 0)); \
  } else {                                                                                         \
    RR_WARPGROUP_MMA("m64n48k16.f32." types,                                                       \
                     ", %16, %17, %18, %19, %20, %21, %22, %23}, {%24, %25, %26, %27}, %28",       \
                     RR_SIXTEEN("+f", 0), RR_FOUR("+f", 4), RR_FOUR("+f", 5));                     \
  }

// With 32 or 48 columns of half values, from KMajorDescriptor.
template <typename T, int kFragments>
__device__ __forceinline__ void NarrowWgmma(float (&c)[kFragments][4], const uint32_t* a,
                                            uint64_t b) {
  static_assert(kFragments == 4 || kFragments == 6);
  if constexpr (std::is_same_v<T, __half>) {
    RR_NARROW_MMA("f16.f16")
  } else {
    RR_NARROW_MMA("bf16.bf16")
  }
}
#undef RR_NARROW_MMA
#undef RR_WARPGROUP_MMA
#undef RR_SIXTEEN
#undef RR_FOUR

// A group of products starts after their registers are written, and ends after its last.
__device__ __forceinline__ void WgmmaFence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving other uses of the sums past this point.
template <typename Sum, int kM, int kN>
__device__ __forceinline__ void FenceAccumulators(Sum (&c)[kM][kN][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kM * kN; ++i) {
    if constexpr (std::is_same_v<Sum, int>) {
      asm volatile("" : "+r"(c[i / 4 / kN][i / 4 % kN][i % 4])::"memory");
    } else {
      asm volatile("" : "+f"(c[i / 4 / kN][i / 4 % kN][i % 4])::"memory");
    }
  }
}

// A warpgroup gives registers back to the block, or waits for more.
template <int kCount>
__device__ __forceinline__ void ReleaseRegistersAbove() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void ClaimRegistersUpTo() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The calling thread's warpgroup. The shuffle tells the compiler that all lanes have the same one;
// without that it would wait for each wgmma in a branch on it.
__device__ __forceinline__ int Warpgroup() {
  return __shfl_sync(~0u, threadIdx.x / kWarpgroupThreads, 0);
}

// A barrier for one warpgroup alone.
__device__ __forceinline__ void SyncWarpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(kWarpgroupThreads) : "memory");
}

}  // namespace rrconv
