// A warp's share of a stage of the forward pass or the input gradient: 64 rows by all columns.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/gemm/warpgroup.cuh"

namespace rrconv::gemm {

// Lane 4 * g + t holds, in values[m][f][2 * h + e], row 16 * m + 8 * h + g of its warp and column
// 8 * f + 2 * t + e.
template <typename T, int kAllFragments>
struct Sums {
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;
  Sum values[4][kAllFragments][4];

  static __device__ __forceinline__ int RowOf(int m, int h) {
    return threadIdx.x / 32 * 64 + 16 * m + 8 * h + threadIdx.x % 32 / 4;
  }
  static __device__ __forceinline__ int ColumnOf(int f, int e) {
    return 8 * f + 2 * (threadIdx.x % 4) + e;
  }
};

// The first slots and the tap bits of the kCount rows that a thread reads.
template <int kCount>
struct ThreadRows {
  int offsets[kCount];
  uint32_t bits[kCount];

  static __device__ __forceinline__ int Index(int i) {
    return kCount == 4 ? threadIdx.x / 32 * 64 + 16 * i + threadIdx.x % 16
                       : Sums<float, 1>::RowOf(i / 2, i % 2);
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

template <typename T>
__device__ __forceinline__ void LoadOperand(uint32_t (&a)[4], int offset) {
  LoadMatrices<4>(a, offset);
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
#pragma unroll(kBundles == 1 ? 2 : 1)
  for (int step = 0; step < plan.steps; ++step, weights += 2 * kAll * 128) {
    const Term term = terms[2 * step];
    uint32_t b[2 * kAll];
#pragma unroll
    for (int f = 0; f + 1 < kAll; f += 2) LoadMatrices<4>(b + 2 * f, weights + 128 * f);
    if (kAll % 2) LoadMatrices<2>(b + 2 * (kAll - 1), weights + 128 * (kAll - 1));
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int offset = rows.Offset(plan, stage, m, term);
      uint32_t a[kBundles][4];
#pragma unroll
      for (int j = 0; j < kBundles; ++j) LoadOperand<T>(a[j], InBundle(plan, offset, j));
#pragma unroll
      for (int f = 0; f < kAll; ++f) Mma(T(), sums.values[m][f], a[f / kFragments], b + 2 * f);
    }
  }
}

// Half of the rows are loaded while the other half is multiplied.
template <typename T>
__device__ __forceinline__ void AddByWarpgroup(const GatherPlan& plan, int stage,
                                               const ThreadRows<4>& rows, Sums<T, 8>& sums) {
  const Term* terms = Shared<Term>(plan.shared.terms) + threadIdx.x % 32 / 16;
  uint64_t weights = DescribeColumns(stage);
  uint32_t a[2][4];
  Hold(sums.values);
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, weights += 2 * 64) {
    const Term term = terms[2 * step];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const int offset = rows.Offset(plan, stage, m, term);
      AwaitProducts<1>();
      LoadOperand<T>(a[m % 2], offset);
      BeginProducts();
      StartProduct<T, false>(sums.values[m], a[m % 2], weights);
      EndProducts();
    }
  }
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
      b[c] = Shared<float4>(stage)[unit * kAll * 8 + sums.ColumnOf(c / 2, c % 2)];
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
