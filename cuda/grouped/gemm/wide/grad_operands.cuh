// The operands of a kernel gradient's products, which sum over a *step* of rows.
//
// In half types ldmatrix and wgmma transpose them. In TF32 they cannot: each lane loads its own
// inputs, and the producers transpose the cotangents through their registers.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// The rows of a step whose inputs a lane addresses.
template <typename T>
class StepRows {
 public:
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kRows = kHalf ? 16 : 8, kOwn = kHalf ? 1 : 2;

  __device__ __forceinline__ void Find(const GradLayout& layout, int stage, int first) {
    const int lane = threadIdx.x % 32;
    const int row = first + (kHalf ? lane % 8 + lane / 16 * 8 : lane % 4 * 2);
    slots_ = Words::template Load<true>(Shared<int>(layout.offsets) + row);
    bits_ = Words::template Load<true>(Shared<int>(stage + layout.bits) + row);
  }

  // Where a tap octet lies for each, given its offset in the stage and its tap's bit.
  __device__ __forceinline__ void Address(const VectorLayout& x, int offset, uint32_t bit,
                                          int (&at)[kOwn]) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      at[i] = OrZeros(x.Swizzled(slots_.words[i] + offset), bits_.words[i] & bit);
    }
  }

  static __device__ __forceinline__ void Load(uint32_t (&a)[4], const int (&at)[kOwn]) {
    if constexpr (kHalf) {
      LoadMatrices<4, true>(a, at[0]);
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const uint2 pair = *Shared<uint2>(at[i]);
        a[2 * i] = RoundToTf32(pair.x), a[2 * i + 1] = RoundToTf32(pair.y);
      }
    }
  }

 private:
  using Words = Packed<int, kOwn>;
  Words slots_, bits_;
};

// A producer's share of a stage's cotangents in TF32: the even or the odd rows of one of 64
// columns. Each step has a vector of the even rows for every column, and then one of the odd rows.
class TransposedRows {
 public:
  // `first` is the stage's first channel, of `channels` that are left. `pixel(row)` is -1 if none.
  template <typename Pixel>
  __device__ __forceinline__ TransposedRows(const char* first, int channels, int pixel_bytes,
                                            int rows, Pixel pixel) {
    const int column = threadIdx.x % 64, odd = threadIdx.x / 64;
    const uint32_t* own = KeepInRegisters(reinterpret_cast<const uint32_t*>(first) + column);
#pragma unroll
    for (int i = 0; i < kMostTf32Rows / 2; ++i) {
      const int at = 2 * i < rows ? pixel(2 * i + odd) : -1;
      const uint32_t* address = Advance(own, at, pixel_bytes);
      values_[i] = at >= 0 && column < channels ? __ldg(address) : 0;
    }
  }

  __device__ __forceinline__ void Store(int target, int rows) const {
#pragma unroll
    for (int step = 0; step < kMostTf32Rows / 8; ++step) {
      const auto value = [&](int i) { return RoundToTf32(values_[4 * step + i]); };
      if (8 * step < rows) {
        Shared<uint4>(target)[step * kThreads + threadIdx.x] = {value(0), value(1), value(2),
                                                                value(3)};
      }
    }
  }

 private:
  uint32_t values_[kMostTf32Rows / 2];
};

}  // namespace rrconv::wide
