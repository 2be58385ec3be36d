// Starts to copy the stencil family's tiles and halos to shared memory. One warp takes each array.
// What lies outside the image becomes zeros, labels too.
#pragma once

#include "cuda/depthwise/stencil/update.cuh"

namespace rrconv::stencil {

// Copies rows of kElements, kSize at a time. `left` and `width` count elements.
template <int kElements, int kSize>
__device__ __forceinline__ void StartRows(const float* plane, int height, int width, int top,
                                          int left, int rows, int offset) {
  constexpr int kVectors = kElements / kSize, kAtOnce = Max(32 / kVectors, 1);
  constexpr int kLanes = Min(kVectors, 32), kPieces = CeilDiv(kVectors, 32), kBatch = 4 / kPieces;
  const int first = Lane() % kLanes * kSize;
  int row = Lane() / kLanes;
  const float* source = plane + int64_t{top + row} * width + (left + first);
  offset += row * Pitch(kElements) + first * sizeof(float);
  const int end = row < kAtOnce ? rows : 0;
#pragma unroll 1
  for (int done = 0; done < rows; done += kBatch * kAtOnce) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int piece = 0; piece < 32 * kPieces; piece += 32) {
        const bool is_in_image = InRange(top + row, height) & InRange(left + first + piece, width);
        CopyAsync<kSize * sizeof(float)>(offset + piece * sizeof(float), source + piece, is_in_image,
                                         row < end & first + piece < kElements);
      }
      row += kAtOnce, offset += kAtOnce * Pitch(kElements);
      source = Advance(source, width, kAtOnce * sizeof(float));
    }
  }
}

template <ArrayIndex kIndex, int kChannels, int kColumns>
__device__ __forceinline__ void StartArray(const Plan& plan, const Track& track, int plane, int slot,
                                           int warp) {
  constexpr bool kIsHalo = kColumns > kTileColumns;
  const Array& array = plan.arrays[kIndex];
  if (warp != array.warp || array.data == nullptr || plane < 0) return;
  const Side& side = kIsHalo ? plan.g.src : plan.g.dst;
  const int top = kIsHalo ? track.top(plan) : track.y, left = kIsHalo ? track.left(plan) : track.x;
  const int rows = kIsHalo ? plan.halo_rows : kTileRows;
  const bool reads_copies = kIsHalo && plan.p.pads_with_copies() &&
                            ((top | left) < 0 || top + rows > side.height || left + kColumns > side.width);
  if (array.is_half || reads_copies)
    return UpdateSlot(plan, array, track, plane, slot, Update::kReplace);
  const int64_t planes = array.steps(track.set, track.image) * side.depth + plane;
  const float* first =
      static_cast<const float*>(array.data) + planes * (side.height * side.width) * kChannels;
  const auto start = [&](auto size) {
    StartRows<kColumns * kChannels, size.value>(first, side.height, side.width * kChannels, top,
                                                left * kChannels, rows, slot + array.offset);
  };
  array.has_quads ? start(std::integral_constant<int, kQuad>{}) : start(std::integral_constant<int, 1>{});
}

template <int kChannels, int kHaloColumns>
__device__ __forceinline__ void StartStep(const Plan& plan, const Track& track, int step, int warp) {
  const int tile = step + 1 - plan.warps();
  if (tile >= track.planes) return;
  const int source = track.SourcePlane(plan, step), halo = HaloSlot(plan, step) * plan.halo_bytes;
  const int z = tile < 0 ? -1 : track.z + tile, own = OwnOffset(plan, tile);
  StartArray<kLabels, 1, kHaloColumns>(plan, track, source, halo, warp);
  StartArray<kOwnLabels, 1, kTileColumns>(plan, track, z, own, warp);
  StartArray<kValues, kChannels, kHaloColumns>(plan, track, source, halo, warp);
  StartArray<kOwnValues, kChannels, kTileColumns>(plan, track, z, own, warp);
}

}  // namespace rrconv::stencil
