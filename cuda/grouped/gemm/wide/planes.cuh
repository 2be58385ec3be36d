// Fills planes from global memory.
#pragma once

#include "cuda/grouped/gemm/transfer.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// The first warpgroup starts to fill kPlanes planes, `plane_bytes` apart, with the bytes from
// `begin` to `end` of `count` pixels, of which `ref(i)` gives each. What does not exist becomes
// zeros.
template <int kPlanes, typename Ref>
__device__ __forceinline__ void LoadPlanes(const VectorLayout& layout, const char* values,
                                           int begin, int end, Ref ref, int count, int target,
                                           int plane_bytes = 0) {
  constexpr int kAtOnce = kThreads / kPlaneVectors, kBatch = 4;
  const int vector = threadIdx.x % kPlaneVectors * kVectorBytes;
  const char* source = KeepInRegisters(values + begin + vector);
  const int valid = min(end, layout.pixel_bytes) - begin - vector;
#pragma unroll 1
  for (int first = threadIdx.x / kPlaneVectors; first < count; first += kBatch * kAtOnce) {
    PixelRef batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = ref(min(first + i * kAtOnce, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* from = Advance(source, batch[i].pixel, layout.pixel_bytes);
      const int to = layout.Swizzled(target + batch[i].offset + vector);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        CopyAsync<kVectorBytes>(to + plane * plane_bytes, from + plane * kSlotBytes,
                                batch[i].pixel >= 0 && plane * kSlotBytes < valid,
                                first + i * kAtOnce < count);
      }
    }
  }
}

__device__ __forceinline__ auto FromTable(const PixelRef* refs) {
  return [refs](int i) { return refs[i]; };
}

// The pixels from `first` on, of a set that has `length`.
struct Line {
  int first, length;
};

// The same for the slots or rows of a flat tiling, which need no table.
template <int kPlanes>
__device__ __forceinline__ void LoadPlanes(const VectorLayout& layout, const char* values,
                                           int begin, int end, Line line, int count, int target,
                                           int plane_bytes = 0) {
  constexpr int kAtOnce = kThreads / kPlaneVectors;
  const int vector = threadIdx.x % kPlaneVectors * kVectorBytes;
  const int valid = min(end, layout.pixel_bytes) - begin - vector;
  int slot = threadIdx.x / kPlaneVectors, to = layout.Swizzled(target + slot * kSlotBytes + vector);
  const char* from = Advance(values + begin + vector, line.first + slot, layout.pixel_bytes);
#pragma unroll 2
  for (; slot < count; slot += kAtOnce, to += kAtOnce * kSlotBytes) {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      CopyAsync<kVectorBytes>(
          to + plane * plane_bytes, from + plane * kSlotBytes,
          InRange(line.first + slot, line.length) && plane * kSlotBytes < valid);
    }
    from += kAtOnce * layout.pixel_bytes;
  }
}

}  // namespace rrconv::wide
