// Fills planes from global memory.
#pragma once

#include "cuda/grouped/gemm/transfer.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// The first warpgroup starts to fill kPlanes planes, `plane_bytes` apart, with the bytes from
// `begin` to `end` of each place's pixel. What does not exist becomes zeros.
template <int kPlanes>
__device__ __forceinline__ void LoadPlanes(const Units& u, const char* values, int begin, int end,
                                           const Place* places, int count, int target,
                                           int plane_bytes = 0) {
  constexpr int kAtOnce = kThreads / kPlaneUnits, kBatch = 4, kSlotBytes = kPlaneUnits * kUnitBytes;
  const int unit = threadIdx.x % kPlaneUnits * kUnitBytes;
  const char* source = Pinned(values + begin + unit);
  const int valid = min(end, u.pixel_bytes) - begin - unit;
#pragma unroll 1
  for (int first = threadIdx.x / kPlaneUnits; first < count; first += kBatch * kAtOnce) {
    Place batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = places[min(first + i * kAtOnce, count - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* from = Advance(source, batch[i].pixel, u.pixel_bytes);
      const int to = u.Swizzled(target + batch[i].offset + unit);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        CopyAsync<kUnitBytes>(to + plane * plane_bytes, from + plane * kSlotBytes,
                              batch[i].pixel >= 0 && plane * kSlotBytes < valid,
                              first + i * kAtOnce < count);
      }
    }
  }
}

}  // namespace rrconv::wide
