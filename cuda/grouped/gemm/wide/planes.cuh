// Fills planes from global memory.
#pragma once

#include "cuda/grouped/gemm/transfer.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

constexpr int kSlotsAtOnce = kThreads / kPlaneVectors;

// The first warpgroup starts to fill kPlanes planes, `plane_bytes` apart, with the bytes from
// `begin` to `end` of `count` pixels, of which `ref(i)` gives each. What does not exist becomes
// zeros.
template <int kPlanes, typename Ref>
__device__ __forceinline__ void LoadPlanes(const VectorLayout& layout, const char* values,
                                           int begin, int end, Ref ref, int count, int target,
                                           int plane_bytes = 0) {
  constexpr int kBatch = 4;
  const int vector = threadIdx.x % kPlaneVectors * kVectorBytes;
  const char* source = KeepInRegisters(values + begin + vector);
  const int valid = min(end, layout.pixel_bytes) - begin - vector;
#pragma unroll 1
  for (int first = threadIdx.x / kPlaneVectors; first < count; first += kBatch * kSlotsAtOnce) {
    PixelRef batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = ref(min(first + i * kSlotsAtOnce, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const char* from = Advance(source, batch[i].pixel, layout.pixel_bytes);
      const int to = layout.Swizzled(target + batch[i].offset + vector);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        CopyAsync<kVectorBytes>(to + plane * plane_bytes, from + plane * kSlotBytes,
                                batch[i].pixel >= 0 && plane * kSlotBytes < valid,
                                first + i * kSlotsAtOnce < count);
      }
    }
  }
}

__device__ __forceinline__ auto FromTable(const PixelRef* refs) {
  return [refs](int i) { return refs[i]; };
}

// Slots that follow each other need no table: the calling thread's i-th has the pixel `pixel(i)`.
// kCount is the number of all, if that is a constant, or else 0.
template <int kCount, typename Pixel>
struct OwnSlots {
  Pixel pixel;
};

// The pixels from `first` on, of a flat tiling's line.
__device__ __forceinline__ auto OnLine(const AxisMap& line, int first) {
  const auto pixel = [own = first + int(threadIdx.x / kPlaneVectors), count = line.count](int i) {
    return own + i * kSlotsAtOnce < count ? own + i * kSlotsAtOnce : -1;
  };
  return OwnSlots<0, decltype(pixel)>{pixel};
}

template <int kPlanes, int kCount, typename Pixel>
__device__ __forceinline__ void LoadPlanes(const VectorLayout& layout, const char* values,
                                           int begin, int end, OwnSlots<kCount, Pixel> slots,
                                           int count, int target, int plane_bytes = 0) {
  const int vector = threadIdx.x % kPlaneVectors * kVectorBytes, slot = threadIdx.x / kPlaneVectors;
  const char* source = KeepInRegisters(values + begin + vector);
  const int valid = min(end, layout.pixel_bytes) - begin - vector;
  const int to = layout.Swizzled(target + slot * kSlotBytes + vector);
#pragma unroll(kCount > 0 ? kCount : 2)
  for (int i = 0; kCount > 0 ? i < kCount / kSlotsAtOnce : slot + i * kSlotsAtOnce < count; ++i) {
    const int pixel = slots.pixel(i);
    const char* from = Advance(source, pixel, layout.pixel_bytes);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      CopyAsync<kVectorBytes>(to + i * kSlotsAtOnce * kSlotBytes + plane * plane_bytes,
                              from + plane * kSlotBytes, pixel >= 0 && plane * kSlotBytes < valid);
    }
  }
}

}  // namespace rrconv::wide
