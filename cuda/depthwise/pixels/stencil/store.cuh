// Takes a tile's sums from shared memory to the results of the stencil family.
#pragma once

#include "cuda/depthwise/pixels/stencil/tile.cuh"

namespace rrconv::stencil {

// For sums that are the results. They go as 32-bit words, or quads of those, and a lane takes the
// same of several rows.
template <int kWords, typename V>
__device__ __forceinline__ void StoreSums(const Plan& plan, const Tile& tile) {
  constexpr int kPixelBytes = 4 * kWords, kRowBytes = kTileColumns * kPixelBytes;
  constexpr int kAtOnce = Max(32 * sizeof(V) / kRowBytes, 1), kPitch = Pitch(kRowBytes / 4);
  const Side& dst = plan.g.dst;
  const int top = Lane() * sizeof(V) / kRowBytes, rows = Min(dst.height - tile.y, kTileRows) - top;
  const int end = top < kAtOnce ? Min(dst.width - tile.x, kTileColumns) * kPixelBytes : 0;
  const int plane = plan.p.dense_steps()(tile.set, tile.image) * dst.depth + tile.z;
  const int pixel = (plane * dst.height + tile.y + top) * dst.width + tile.x;
  // Read once: in `StoreElements` the compiler cannot tell that a store leaves the plan alone.
  const int width = dst.width, first = tile.own(plan) + plan.own_values + top * kPitch;
#pragma unroll 1
  for (int byte = Lane() * sizeof(V) % kRowBytes; byte < end; byte += 32 * sizeof(V)) {
    char* to = Advance(static_cast<char*>(plan.g.result) + byte, pixel, kPixelBytes);
#pragma unroll 4
    for (int row = 0; row < rows; row += kAtOnce, to = Advance(to, width, kAtOnce * kPixelBytes))
      *reinterpret_cast<V*>(to) = *Shared<V>(first + row * kPitch + byte);
  }
}

// For float32 sums that are only divided or rounded. A lane takes the same quad of several rows.
template <int kChannels>
__device__ __forceinline__ void StoreQuads(const Plan& plan, const Tile& tile) {
  constexpr int kRowQuads = kTileColumns * kChannels / kQuad, kAtOnce = 32 / kRowQuads;
  constexpr int kPitch = Pitch(kTileColumns * kChannels);
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const int top = Lane() / kRowQuads, first = Lane() % kRowQuads * kQuad;
  if (top >= kAtOnce || tile.x + first / kChannels >= dst.width) return;
  const int plane = p.dense_steps()(tile.set, tile.image) * dst.depth + tile.z;
  int pixel = (plane * dst.height + tile.y + top) * dst.width + tile.x;
  int64_t index = int64_t{pixel} * kChannels + first;
  const int step = kAtOnce * dst.width * kChannels;
  int offset = tile.own(plan) + top * kPitch + first * sizeof(float);
  const int end = offset + (Min(dst.height - tile.y, kTileRows) - top) * kPitch;
  float sums[kQuad], empty_values[kQuad] = {};
#pragma unroll
  for (int i = 0; p.has_empty_value && i < kQuad; ++i) {
    empty_values[i] = static_cast<const float*>(
        plan.b.empty_value)[p.steps.empty_value(tile.set, tile.image) * kChannels +
                            (first + i) % kChannels];
  }
#pragma unroll 1
  for (; offset < end; offset += kAtOnce * kPitch, index += step, pixel += kAtOnce * dst.width) {
    ReadQuads(offset + plan.own_values, sums);
    if (p.normalize != Normalize::kNone) {
      float divisors[kQuad], factors[kQuad];
      ReadQuads(offset + plan.divisors, divisors);
#pragma unroll
      for (int i = 0; i < kQuad; ++i)
        factors[i] = NormalizeSum(p, sums[i], divisors[i], empty_values[i]);
      float* all = static_cast<float*>(plan.b.factors);
      if (kChannels == 1 ? p.factors != Factors::kNone : p.factors == Factors::kByChannel) {
        WriteQuad(factors, all + index);
      } else if (p.factors == Factors::kByPixel) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          if ((first + i) % kChannels == 0) all[pixel + (first + i) / kChannels] = factors[i];
        }
      }
    }
    const auto store = [&](auto zero) {
      using T = decltype(zero);
      Packed<T, kQuad>::Round(sums).Store(static_cast<T*>(plan.g.result) + index);
    };
    p.type == ValueType::kF32   ? store(float{})
    : p.type == ValueType::kF16 ? store(__half{})
                                : store(__nv_bfloat16{});
  }
}

// For any call. A lane takes the same element of several rows.
template <typename S, typename A = typename S::A>
__device__ __noinline__ void StoreElements(const Plan& plan, Tile tile) {
  if (plan.stores_sums) return StoreSums<S::kWords, float>(plan, tile);
  constexpr int kAtOnce = 8;
  const Side& dst = plan.g.dst;
#pragma unroll 1
  for (int element = Lane(); element < kTileColumns * S::kChannels; element += 32) {
    const int column = element / S::kChannels, x = tile.x + column;
    if (x >= dst.width) return;
    const ElementResults<A> results(plan, tile.set, tile.image, element - column * S::kChannels);
#pragma unroll 1
    for (int top = 0; top < Min(dst.height - tile.y, kTileRows); top += kAtOnce) {
      const int y = tile.y + top,
                offset = tile.own(plan) + top * S::kOwnPitch + element * sizeof(A);
      const ThreadElements at = FindElements<Mode::kGather, int32_t, kAtOnce>(
          plan, tile.set, tile.image, (tile.z * dst.height + y) * dst.width + x, dst.width,
          dst.height - y);
      A sums[kAtOnce][1], divisors[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        sums[i][0] = *Shared<A>(offset + plan.own_values + i * S::kOwnPitch);
      if (plan.p.normalize != Normalize::kNone) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          divisors[i] = *Shared<A>(offset + plan.divisors + i * S::kOwnPitch);
        results.Normalize(at, sums, divisors);
      }
      results.Finish<Mode::kGather>(at, sums, nullptr);
    }
  }
}

}  // namespace rrconv::stencil
