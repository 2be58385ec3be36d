// Fills planes with listed rows, which are too many and too short for TMA.
#pragma once

#include "cuda/grouped/gemm/transfer.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

constexpr int kSlotsAtOnce = kThreads / kPlaneVectors;

// The first warpgroup starts to fill kPlanes planes, `plane_bytes` apart, with the bytes from
// `begin` to `end` of `count` pixels. A thread takes every kSlotsAtOnce-th slot, kBatch at a time,
// and `pixel(slot, i)` gives the pixel for the i-th of a batch. What does not exist becomes zeros.
template <int kPlanes, int kBatch, typename Pixel>
__device__ __forceinline__ void LoadPlanes(const VectorLayout& layout, const char* values,
                                           int begin, int end, Pixel pixel, int count, int target,
                                           int plane_bytes = 0) {
  const int vector = threadIdx.x % kPlaneVectors * kVectorBytes;
  const char* source = KeepInRegisters(values + begin + vector);
  const int valid = min(end, layout.pixel_bytes) - begin - vector;
  const int own = threadIdx.x % kThreads / kPlaneVectors;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch * kSlotsAtOnce) {
    const int to = layout.Swizzled(target + (first + own) * kSlotBytes + vector);
    int pixels[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      pixels[i] = pixel(min(first + i * kSlotsAtOnce, count - kSlotsAtOnce) + own, i);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* from = Advance(source, pixels[i], layout.pixel_bytes);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        CopyAsync<kVectorBytes>(
            to + i * kSlotsAtOnce * kSlotBytes + plane * plane_bytes, from + plane * kSlotBytes,
            pixels[i] >= 0 && plane * kSlotBytes < valid, first + i * kSlotsAtOnce < count);
      }
    }
  }
}

}  // namespace rrconv::wide
