// What happens between a depthwise kernel's sums and memory.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/vector.cuh"

namespace rrconv {

// Zeros if the problem has no bias.
template <typename T, int kVector>
__device__ __forceinline__ Packed<T, kVector> LoadBias(const Problem& p, const Buffers& b, int set,
                                                       int image, int channel) {
  const T* bias = static_cast<const T*>(b.bias) + p.steps.bias(set, image) * p.groups + channel;
  return Packed<T, kVector>::LoadIf(p.has_bias, bias);
}

template <typename T, int kPixels, int kVector>
__device__ __forceinline__ void Fill(const Packed<T, kVector>& value,
                                     float (&sums)[kPixels][kVector]) {
#pragma unroll
  for (int c = 0; c < kVector; ++c) {
    const float widened = value[c];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) sums[i][c] = widened;
  }
}

// Adds the residual to the sums of kPixels pixels x kVector channels, applies the activation
// and stores the result. `first` is the index of pixel 0's element within its image, and
// `pixel(address of pixel 0, i)` the address of pixel i. Bit i of `stored` says that the pixel
// exists, and bit i of `live` that its label is not the pad label.
template <typename T, int kPixels, int kVector, typename Pixel>
__device__ __forceinline__ void FinishPixels(const Problem& p, const Buffers& b, const Gather& g,
                                             int set, int image, int64_t first, uint32_t stored,
                                             uint32_t live, Pixel pixel,
                                             float (&sums)[kPixels][kVector]) {
  using Vector = Packed<T, kVector>;
  const int64_t image_size = g.dst.pixels() * p.groups;
  if (p.has_residual) {
    const T* residual =
        static_cast<const T*>(b.residual) + p.steps.residual(set, image) * image_size + first;
    Vector values[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      values[i] = Vector::LoadIf(TestBit(stored, i), pixel(residual, i));
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) sums[i][c] += values[i][c];
    }
  }
  Activate<kPixels * kVector>(p.activation, &sums[0][0]);
  if (live != stored) {
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) sums[i][c] = TestBit(live, i) ? sums[i][c] : 0.f;
    }
  }
  T* result = static_cast<T*>(g.result) + (int64_t{set} * p.images + image) * image_size + first;
#pragma unroll
  for (int i = 0; i < kPixels; ++i) {
    Vector::Round(sums[i]).StoreIf(TestBit(stored, i), pixel(result, i));
  }
}

}  // namespace rrconv
