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

// Two steps of a stage's cotangents in TF32, which one warp moves. A lane takes two of the 64
// columns. Each step has a vector of the even rows for every column, and then one of the odd rows.
class TransposedRows {
 public:
  static constexpr int kRows = 16;

  // `first` is the stage's first channel, of `channels` that are left. A pixel of -1 gives zeros.
  __device__ __forceinline__ TransposedRows(const char* first, int channels, int pixel_bytes,
                                            const int* pixels) {
    const int column = threadIdx.x % 32 * 2;
    const float* own = KeepInRegisters(reinterpret_cast<const float*>(first) + column);
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
      const auto four = Packed<int, 4>::Load<true>(pixels + row);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pixel = four.words[i];
        pairs_[row + i] = Packed<float, 2>::LoadIf(pixel >= 0 && column < channels,
                                                   Advance(own, pixel, pixel_bytes));
      }
    }
  }

  // `target` is where the stage's cotangents are, and `first` the first of these rows.
  __device__ __forceinline__ void Store(int target, int first) const {
    uint4* own = Shared<uint4>(target) + first / 4 * 64 + threadIdx.x % 32 * 2;
    // Lanes that are four apart store their columns in opposite orders, into different banks.
    const int swapped = threadIdx.x / 4 % 2;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int vector = i / 2, column = i % 2 ^ swapped;
      const auto value = [&](int k) {
        const Packed<float, 2>& pair = pairs_[vector / 2 * 8 + 2 * k + vector % 2];
        return RoundToTf32(column ? pair.words[1] : pair.words[0]);
      };
      own[vector * 64 + column] = {value(0), value(1), value(2), value(3)};
    }
  }

 private:
  Packed<float, 2> pairs_[kRows];
};

}  // namespace rrconv::wide
