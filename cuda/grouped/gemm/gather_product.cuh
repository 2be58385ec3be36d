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
  __device__ __forceinline__ ThreadRows(const Place* rows, const uint32_t* all_bits) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      offsets[i] = rows[Index(i)].offset;
      bits[i] = all_bits ? all_bits[Index(i)] : ~0u;
    }
  }

  // Of the term's unit of the first bundle, in the stage at `stage`.
  __device__ __forceinline__ int Offset(const GatherPlan& plan, int stage, int i,
                                        const Term& term) const {
    return OrZeros(plan.src.Swizzled(stage + offsets[i] + term.offset), bits[i] & term.bit);
  }
};

// From a unit of the first bundle to the same unit of another.
__device__ __forceinline__ int InBundle(const GatherPlan& plan, int offset, int bundle) {
  return offset ^ bundle * plan.src.per_bundle * kUnitBytes;
}

// Reads 16 rows of one unit or two.
template <typename T, int kUnits = 2>
__device__ __forceinline__ void LoadOperand(uint32_t (&a)[4], int offset) {
  a[2] = a[3] = 0;
  LoadMatrices<2 * kUnits>(a, offset);
  if constexpr (std::is_same_v<T, float>) {
    for (uint32_t& word : a) word = RoundToTf32(word);
  }
}

// Each of the three products adds a stage, which starts with its weights, to the sums.
template <int kBundles, typename T, int kAll>
__device__ __forceinline__ void AddByWarp(const GatherPlan& plan, int stage,
                                          const ThreadRows<4>& rows, Sums<T, kAll>& sums) {
  constexpr int kFragments = kAll / kBundles;
  const int lane = threadIdx.x % 32;
  const Term* terms = Shared<Term>(plan.shared.terms) + lane / 16;
  int weights = stage + (lane / 8 % 2 * kAll + lane / 16) * 128 + lane % 8 * kUnitBytes;
  const auto step = [&](auto units) {
    const Term term = *terms;
    uint32_t b[2 * kAll];
#pragma unroll
    for (int f = 0; f + 1 < kAll; f += 2) LoadMatrices<4>(b + 2 * f, weights + 128 * f);
    if (kAll % 2) LoadMatrices<2>(b + 2 * (kAll - 1), weights + 128 * (kAll - 1));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int offset = rows.Offset(plan, stage, m, term);
      uint32_t a[kBundles][4];
#pragma unroll
      for (int j = 0; j < kBundles; ++j) LoadOperand<T, units>(a[j], InBundle(plan, offset, j));
#pragma unroll
      for (int f = 0; f < kAll; ++f) Mma(T(), sums.values[m][f], a[f / kFragments], b + 2 * f);
    }
    terms += 2;
    weights += 2 * kAll * 128;
  };
  const int units = plan.tiling.chunk_taps * plan.src.per_bundle;
#pragma unroll(kBundles == 1 ? 2 : 1)
  for (int i = 0; i < units / 2; ++i) step(std::integral_constant<int, 2>());
  if (units % 2) step(std::integral_constant<int, 1>());
}

// Left operands take turns with two sets of registers: one is loaded while the other is multiplied.
// A set is a whole step's, or a quarter of one where three resident blocks leave few registers.
template <typename T>
__device__ __forceinline__ void AddByWarpgroup(const GatherPlan& plan, int stage,
                                               const ThreadRows<4>& rows, Sums<T, 8>& sums) {
  constexpr bool kDeep = GatherShape{1, 8}.Residency(sizeof(T), true) == 2;
  constexpr int kSet = kDeep ? 4 : 1;
  const Term* terms = Shared<Term>(plan.shared.terms) + threadIdx.x % 32 / 16;
  uint64_t weights = DescribeColumns(stage);
  uint32_t a[2][kSet][4];
  Term term = *terms;
  int later = plan.steps;
  const auto step = [&](int turn) {
#pragma unroll
    for (int m = 0; m < 4; m += kSet, turn ^= 1) {
      int offsets[kSet];
#pragma unroll
      for (int i = 0; i < kSet; ++i) offsets[i] = rows.Offset(plan, stage, m + i, term);
      if (m + kSet == 4 && --later > 0) term = *(terms += 2);
      AwaitProducts<1>();
#pragma unroll
      for (int i = 0; i < kSet; ++i) LoadOperand<T>(a[turn][i], offsets[i]);
      BeginProducts();
#pragma unroll
      for (int i = 0; i < kSet; ++i) {
        StartProduct<T, false>(sums.values[m + i], a[turn][i], weights);
      }
      EndProducts();
    }
    weights += 2 * 64;
  };
  Hold(sums.values);
  step(0);
#pragma unroll 1
  while (later > kDeep) {
    if (kDeep) step(1);
    step(0);
  }
  if (kDeep && later > 0) step(1);
  AwaitProducts<0>();
  Hold(sums.values);
}

// In full float32 precision.
template <int kBundles, int kAll>
__device__ __forceinline__ void AddByThread(const GatherPlan& plan, int stage,
                                            const ThreadRows<8>& rows, Sums<float, kAll>& sums) {
  constexpr int kColumns = 2 * kAll / kBundles;
#pragma unroll 1
  for (int unit = 0; unit < plan.tiling.chunk_taps * plan.src.per_bundle; ++unit) {
    const Term term = Shared<Term>(plan.shared.terms)[unit];
    float4 b[2 * kAll];
#pragma unroll
    for (int c = 0; c < 2 * kAll; ++c) {
      b[c] = Shared<float4>(stage)[unit * kAll * 8 + SumColumn(c / 2, c % 2)];
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const int offset = rows.Offset(plan, stage, r, term);
#pragma unroll
      for (int j = 0; j < kBundles; ++j) {
        const float4 a = *Shared<float4>(InBundle(plan, offset, j));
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
