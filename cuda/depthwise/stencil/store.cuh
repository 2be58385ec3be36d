// Takes the stencil family's sums from shared memory to the results.
#pragma once

#include "cuda/depthwise/stencil/track.cuh"

namespace rrconv::stencil {

// Adds up what the block's warps have at an offset.
template <int kChannels, int N, typename Read>
__device__ __forceinline__ void AddWarps(const Plan& plan, int offset, float (&totals)[N],
                                         Read read) {
  read(Shared<float>(offset), totals);
#pragma unroll 1
  for (int warp = 1; warp < plan.warps(); ++warp) {
    float sums[N];
    read(Shared<float>(offset + warp * SumsBytes(kChannels)), sums);
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] += sums[i];
  }
}

// A thread takes the same quad of several rows.
template <int kChannels>
__device__ __forceinline__ void StoreQuads(const Plan& plan, const Track& track, int z) {
  constexpr int kRowQuads = kTileColumns * kChannels / kQuad, kAtOnce = 4;
  constexpr int kPitch = Pitch(kTileColumns * kChannels);
  const Side& dst = plan.g.dst;
  const int64_t corner = plan.p.dense_steps()(track.set, track.image) * dst.pixels() +
                         ((z * dst.height + track.y) * dst.width + track.x);
  float* result = static_cast<float*>(plan.g.result) + corner * kChannels;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < kRowQuads * kTileRows / kAtOnce; i += blockDim.x) {
    const int top = i / kRowQuads * kAtOnce, first = i % kRowQuads * kQuad;
    float sums[kAtOnce * kQuad];
    AddWarps<kChannels>(plan, plan.sums + top * kPitch + first * sizeof(float), sums,
                        [](const float* from, float* to) {
#pragma unroll
                          for (int row = 0; row < kAtOnce; ++row)
                            ReadQuad(from + row * kPitch / sizeof(float), to + row * kQuad);
                        });
    const int rows = track.x + first / kChannels < dst.width ? dst.height - track.y - top : 0;
#pragma unroll
    for (int row = 0; row < kAtOnce; ++row) {
      float* address = Advance(result + first, (top + row) * dst.width, kChannels * sizeof(float));
      if (row < rows) WriteQuad(sums + row * kQuad, address);
    }
  }
}

// A thread takes the same element of several rows, through normalisation and the epilogue.
template <int kChannels>
__device__ __forceinline__ void StoreElements(const Plan& plan, const Track& track, int z) {
  constexpr int kRowElements = kTileColumns * kChannels, kAtOnce = 8;
  constexpr int kPitch = Pitch(kRowElements);
  const Side& dst = plan.g.dst;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < kRowElements * kTileRows / kAtOnce; i += blockDim.x) {
    const int top = i / kRowElements * kAtOnce, element = i % kRowElements;
    const int y = track.y + top, x = track.x + element / kChannels;
    if (y >= dst.height || x >= dst.width) continue;
    const auto read = [&](int array, float (&totals)[kAtOnce]) {
      AddWarps<kChannels>(plan, array + top * kPitch + element * sizeof(float), totals,
                          [](const float* from, float* to) {
#pragma unroll
                            for (int row = 0; row < kAtOnce; ++row)
                              to[row] = from[row * kPitch / sizeof(float)];
                          });
    };
    const ThreadElements at = FindElements<Mode::kGather, int32_t, kAtOnce>(
        plan, track.set, track.image, (z * dst.height + y) * dst.width + x, dst.width,
        dst.height - y);
    const ElementResults<float> results(plan, track.set, track.image, element % kChannels);
    float sums[kAtOnce][1], divisors[kAtOnce];
    read(plan.sums, reinterpret_cast<float(&)[kAtOnce]>(sums));
    if (plan.p.normalize != Normalize::kNone) {
      read(plan.divisors, divisors);
      results.Normalize(at, sums, divisors);
    }
    results.template Finish<Mode::kGather>(at, sums, nullptr);
  }
}

// Adds up the lanes of each row of the window, in a fixed order.
template <int kChannels, int kRowTaps>
__device__ __forceinline__ void StoreTapSums(const Plan& plan, int warp, float (&sums)[kRowTaps],
                                             float* partials) {
  const int height = plan.p.height.taps;
#pragma unroll
  for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, kTileRows);
#pragma unroll 1
  for (int group = 1; group < plan.row_groups; ++group) {
#pragma unroll
    for (float& sum : sums) {
      const float other = __shfl_down_sync(kAllLanes, sum, group * height);
      if (Lane() < height) sum += other;
    }
  }
  if (Lane() >= height) return;
  const int first = (warp * height + Lane()) * (kRowTaps / kChannels);
  const int last = plan.p.taps() - 1;
#pragma unroll
  for (int i = 0; i < kRowTaps; ++i) {
    const int tap = first + i / kChannels;
    partials[(plan.g.transposed ? last - tap : tap) * kChannels + i % kChannels] = sums[i];
  }
}

}  // namespace rrconv::stencil
