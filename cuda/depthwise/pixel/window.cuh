// Slides the window over a thread's run, in the halo that shared memory holds.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/depthwise/pixel/halo.cuh"

namespace rrconv::pixel {

template <typename V>
struct alignas(16) Quad {
  V values[kQuad];
};

template <typename V>
__device__ __forceinline__ void ReadQuad(const V* from, V* to) {
  const Quad<V> quad = *reinterpret_cast<const Quad<V>*>(from);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) to[i] = quad.values[i];
}

// Whether this warp's pixels and their halo all have one label. Finding that out costs about as
// much as it saves on a small window, for which the answer is always no.
template <typename L>
__device__ __forceinline__ bool SeesOneLabel(const Plan& plan, const Pass& pass,
                                             const Run<L>& run) {
  constexpr int kFewestTaps = 20;
  if (pass.rows.count * pass.columns.count < kFewestTaps) return false;
  const L* labels = Shared<L>(plan.labels_offset) + WarpRow() * plan.halo_pitch + WarpColumn();
  const L label = labels[0];
  L differences = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) differences |= run.labels[i] ^ label;
  if (__any_sync(kAllLanes, differences != 0)) return false;
  const int lane = threadIdx.x % 32, width = kWarpWidth + pass.columns.count - 1;
  for (int row = lane / 4; row < kWarpHeight + pass.rows.count - 1; row += 8) {
    for (int column = lane % 4 * kQuad; column < width; column += 4 * kQuad) {
      L quad[kQuad];
      ReadQuad(labels + row * plan.halo_pitch + column, quad);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) differences |= quad[i] ^ label;
    }
  }
  return !__any_sync(kAllLanes, differences != 0);
}

// The source pixels under a chunk of a kernel row: tap k of output i reads pixel i + k.
template <typename A, typename L, bool kCompares>
struct Chunk {
  A values[kRun + kChunk];
  L labels[kRun + kChunk];

  __device__ __forceinline__ void Read(const Plan& plan, int place, int first) {
    ReadQuad(Shared<A>(0) + place + first, values + first);
    if constexpr (kCompares)
      ReadQuad(Shared<L>(plan.labels_offset) + place + first, labels + first);
  }

  __device__ __forceinline__ bool Counts(const Run<L>& run, int i, int k) const {
    if constexpr (kCompares) return labels[i + k] == run.labels[i];
    return true;
  }
};

// Calls f(chunk, place of its first tap among the weights, taps) for each chunk of the pass.
template <typename A, bool kCompares, typename L, typename F>
__device__ __forceinline__ void ForEachChunk(const Plan& plan, const Pass& pass, F f) {
#pragma unroll 1
  for (int row = 0; row < pass.rows.count; ++row) {
    int place = (RunRow() + row) * plan.halo_pitch + RunColumn(), weight = row * plan.weight_pitch;
    Chunk<A, L, kCompares> chunk;
#pragma unroll
    for (int i = 0; i < kRun; i += kQuad) chunk.Read(plan, place, i);
    int taps = pass.columns.count;
#pragma unroll 1
    for (; taps > kChunk; taps -= kChunk, place += kChunk, weight += kChunk) {
      chunk.Read(plan, place, kRun);
      chunk.Read(plan, place, kRun + kQuad);
      f(chunk, weight, kChunk);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        chunk.values[i] = chunk.values[i + kChunk];
        if constexpr (kCompares) chunk.labels[i] = chunk.labels[i + kChunk];
      }
    }
    chunk.Read(plan, place, kRun);
    if (taps > kQuad + 1) chunk.Read(plan, place, kRun + kQuad);
    f(chunk, weight, taps);
  }
}

// Enqueues `kernel_of(T{}, L{})` for the plan's types of values and labels.
template <typename KernelOf>
cudaError_t EnqueueTiles(const Plan& plan, int64_t blocks, cudaStream_t stream,
                         KernelOf kernel_of) {
  return WithAnyType(plan.p.type, [&](auto zero) {
    auto kernel = kernel_of(zero, int32_t{});
    if constexpr (sizeof(zero) > 2) {
      if (plan.p.labels == LabelType::kInt64) kernel = kernel_of(zero, int64_t{});
    }
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kPortableSharedBytes));
    return Enqueue(kernel, blocks, kThreads, plan.shared_bytes, stream, plan);
  });
}

}  // namespace rrconv::pixel
