// A warp's share of a stage of the forward pass or the input gradient: 64 rows by all columns.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

// A thread's values[m][f][2 * h + e] is the sum for row SumRow(m, h) and column SumColumn(f, e).
template <typename T, int kAllFragments>
struct Sums {
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;
  Sum values[4][kAllFragments][4];
};

__device__ __forceinline__ int SumRow(int m, int h) {
  return threadIdx.x / 32 * 64 + 16 * m + 8 * h + threadIdx.x % 32 / 4;
}
__device__ __forceinline__ int SumColumn(int f, int e) { return 8 * f + 2 * (threadIdx.x % 4) + e; }

// The first slots and the tap bits of the kCount rows that a thread reads.
template <int kCount>
struct ThreadRows {
  int offsets[kCount];
  uint32_t bits[kCount];

  static __device__ __forceinline__ int Index(int i) {
    return kCount == 4 ? threadIdx.x / 32 * 64 + 16 * i + threadIdx.x % 16 : SumRow(i / 2, i % 2);
  }

  // `all_bits` is null without labels.
  __device__ __forceinline__ ThreadRows(const PixelRef* rows, const uint32_t* all_bits) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      offsets[i] = rows[Index(i)].offset;
      bits[i] = all_bits ? all_bits[Index(i)] : ~0u;
    }
  }

  // Where row i's vector at `k_offset` lies, for the first supergroup of the stage at `stage`.
  __device__ __forceinline__ int Offset(const GatherPlan& plan, int stage, int i,
                                        const KOffset& k_offset) const {
    return OrZeros(plan.src.Swizzled(stage + offsets[i] + k_offset.offset), bits[i] & k_offset.bit);
  }
};

// From a vector of the first supergroup to the same vector of another.
__device__ __forceinline__ int InSupergroup(const GatherPlan& plan, int offset, int supergroup) {
  return offset ^ supergroup * plan.src.per_supergroup * kVectorBytes;
}

// Reads 16 rows of one vector or two.
template <typename T, int kVectors = 2>
__device__ __forceinline__ void LoadOperand(uint32_t (&a)[4], int offset) {
  a[2] = a[3] = 0;
  LoadMatrices<2 * kVectors>(a, offset);
  if constexpr (std::is_same_v<T, float>) {
    for (uint32_t& word : a) word = RoundToTf32(word);
  }
}

// Each of the three products adds a stage, which starts with its weights, to the sums.
template <int kSupergroups, typename T, int kAll>
__device__ __forceinline__ void AddByWarp(const GatherPlan& plan, int stage,
                                          const ThreadRows<4>& rows, Sums<T, kAll>& sums) {
  constexpr int kFragments = kAll / kSupergroups;
  const int lane = threadIdx.x % 32;
  const KOffset* k_offsets = Shared<KOffset>(plan.shared.k_offsets) + lane / 16;
  int weights = stage + (lane / 8 % 2 * kAll + lane / 16) * 128 + lane % 8 * kVectorBytes;
  const auto step = [&](auto vectors) {
    const KOffset k_offset = *k_offsets;
    uint32_t b[2 * kAll];
#pragma unroll
    for (int f = 0; f + 1 < kAll; f += 2) LoadMatrices<4>(b + 2 * f, weights + 128 * f);
    if (kAll % 2) LoadMatrices<2>(b + 2 * (kAll - 1), weights + 128 * (kAll - 1));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int offset = rows.Offset(plan, stage, m, k_offset);
      uint32_t a[kSupergroups][4];
#pragma unroll
      for (int j = 0; j < kSupergroups; ++j)
        LoadOperand<T, vectors>(a[j], InSupergroup(plan, offset, j));
#pragma unroll
      for (int f = 0; f < kAll; ++f) Mma(T(), sums.values[m][f], a[f / kFragments], b + 2 * f);
    }
    k_offsets += 2;
    weights += 2 * kAll * 128;
  };
  const int vectors = plan.tiling.chunk_taps * plan.src.per_supergroup;
#pragma unroll(kSupergroups == 1 ? 2 : 1)
  for (int i = 0; i < vectors / 2; ++i) step(std::integral_constant<int, 2>());
  if (vectors % 2) step(std::integral_constant<int, 1>());
}

// Left operands take turns with two sets of registers: one is loaded while the other is multiplied.
// A set is a whole step's, or a quarter of one where three resident blocks leave few registers.
template <typename T>
__device__ __forceinline__ void AddByWarpgroup(const GatherPlan& plan, int stage,
                                               const ThreadRows<4>& rows, Sums<T, 8>& sums) {
  constexpr bool kDeep = GatherShape{1, 8}.BlocksPerSm(sizeof(T), true) == 2;
  constexpr int kSet = kDeep ? 4 : 1;
  const KOffset* k_offsets = Shared<KOffset>(plan.shared.k_offsets) + threadIdx.x % 32 / 16;
  uint64_t weights = KMajorDescriptor(stage);
  uint32_t a[2][kSet][4];
  KOffset k_offset = *k_offsets;
  int later = plan.steps;
  const auto step = [&](int turn) {
#pragma unroll
    for (int m = 0; m < 4; m += kSet, turn ^= 1) {
      int offsets[kSet];
#pragma unroll
      for (int i = 0; i < kSet; ++i) offsets[i] = rows.Offset(plan, stage, m + i, k_offset);
      if (m + kSet == 4 && --later > 0) k_offset = *(k_offsets += 2);
      WgmmaWait<1>();
#pragma unroll
      for (int i = 0; i < kSet; ++i) LoadOperand<T>(a[turn][i], offsets[i]);
      WgmmaFence();
#pragma unroll
      for (int i = 0; i < kSet; ++i) {
        Wgmma<T, false>(sums.values[m + i], a[turn][i], weights);
      }
      WgmmaCommit();
    }
    weights += 2 * 64;
  };
  FenceAccumulators(sums.values);
  step(0);
#pragma unroll 1
  while (later > kDeep) {
    if (kDeep) step(1);
    step(0);
  }
  if (kDeep && later > 0) step(1);
  WgmmaWait<0>();
  FenceAccumulators(sums.values);
}

// In full float32 precision.
template <int kSupergroups, int kAll>
__device__ __forceinline__ void AddByThread(const GatherPlan& plan, int stage,
                                            const ThreadRows<8>& rows, Sums<float, kAll>& sums) {
  constexpr int kColumns = 2 * kAll / kSupergroups;
#pragma unroll 1
  for (int vector = 0; vector < plan.tiling.chunk_taps * plan.src.per_supergroup; ++vector) {
    const KOffset k_offset = Shared<KOffset>(plan.shared.k_offsets)[vector];
    float4 b[2 * kAll];
#pragma unroll
    for (int c = 0; c < 2 * kAll; ++c) {
      b[c] = Shared<float4>(stage)[vector * kAll * 8 + SumColumn(c / 2, c % 2)];
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const int offset = rows.Offset(plan, stage, r, k_offset);
#pragma unroll
      for (int j = 0; j < kSupergroups; ++j) {
        const float4 a = *Shared<float4>(InSupergroup(plan, offset, j));
#pragma unroll
        for (int c = j * kColumns; c < (j + 1) * kColumns; ++c) {
          float& sum = sums.values[r / 2][c / 2][2 * (r % 2) + c % 2];
          sum = fmaf(a.w, b[c].w, fmaf(a.z, b[c].z, fmaf(a.y, b[c].y, fmaf(a.x, b[c].x, sum))));
        }
      }
    }
  }
}

}  // namespace rrconv::gemm
