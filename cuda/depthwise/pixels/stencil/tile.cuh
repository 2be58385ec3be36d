// Where a warp of the stencil family is, and the inner loop that its kernels share.
#pragma once

#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/stencil/stencil.h"

namespace rrconv::stencil {

__device__ __forceinline__ int Lane() { return FreshThreadIndex() % 32u; }

// A `Shape` as a type.
template <int kChannelCount, int kWindowWidth, int kSumBytes>
struct Sizes {
  using A = std::conditional_t<kSumBytes == 8, double, float>;
  static constexpr Shape kShape = {kChannelCount, kWindowWidth, kSumBytes};
  static constexpr int kChannels = kChannelCount, kWidth = kWindowWidth, kWords = kShape.words();
  static constexpr int kMargin = kShape.margin(), kHaloColumns = kShape.halo_columns();
  static constexpr int kRowWeights = kShape.row_weights();
  static constexpr int kRunValues = kRun * kChannels, kRowTaps = kWidth * kChannels;
  static constexpr int kPitch = Pitch(kHaloColumns * kWords), kLabelPitch = Pitch(kHaloColumns);
  static constexpr int kOwnPitch = Pitch(kTileColumns * kWords);
  static constexpr int kOwnLabelPitch = Pitch(kTileColumns);
  // A bound on a block's threads, which is there to limit their registers.
  static constexpr int kMostThreads = 32 * kShape.resident_warps();
};

// A bit for each of the 32 positions from `first` on that holds a value or a copy of one.
__device__ __forceinline__ uint32_t Existing(const Axis& axis, int first, int size) {
  const auto before = [](int count) { return __funnelshift_lc(~0u, 0u, Max(count, 0)); };
  return axis.mode == Padding::kZeros ? before(size - first) & ~before(-first) : ~0u;
}

struct Tile {
  int set, image, warp;
  int z, y, x;           // the corner, on the destination's grid
  int front, top, left;  // that of its halos, on the source's

  __device__ __forceinline__ Tile(const Plan& plan, int set, int index, int warp)
      : set(set), image(index), warp(warp) {
    x = plan.tiles_across.DivMod(image) * kTileColumns;
    y = plan.tiles_down.DivMod(image) * kTileRows;
    z = plan.plane_groups.DivMod(image) * plan.warps + warp;
    front = z - plan.Before(plan.p.depth);
    top = y - plan.Before(plan.p.height);
    left = x - plan.Before(plan.p.width) - plan.shape.margin();
  }

  // Offsets in shared memory.
  __device__ __forceinline__ int halo(const Plan& plan) const { return warp * plan.halo_bytes; }
  __device__ __forceinline__ int own(const Plan& plan) const { return warp * plan.own_bytes; }
};

// Which of the planes, rows and columns that a tile reads are there to be read.
template <typename S>
struct Borders {
  uint32_t planes, rows, columns[2];  // those of each run of a row

  __device__ __forceinline__ Borders(const Plan& plan, const Tile& tile)
      : planes(Existing(plan.p.depth, tile.front, plan.g.src.depth)),
        rows(Existing(plan.p.height, tile.top, plan.g.src.height)),
        columns{Existing(plan.p.width, tile.left, plan.g.src.width),
                Existing(plan.p.width, tile.left + kRun, plan.g.src.width)} {}

  __device__ __forceinline__ bool AllExist(const Plan& plan) const {
    constexpr uint32_t kRead = ((1u << (kRun + S::kWidth - 1)) - 1) << S::kMargin;
    return (~planes << (32 - plan.p.depth.taps) | ~rows << (32 - plan.halo_rows) |
            (~(columns[0] & columns[1]) & kRead)) == 0;
  }
  __device__ __forceinline__ uint32_t Columns(int plane, int row, int run) const {
    return planes >> plane & rows >> row & 1 ? (run ? columns[1] : columns[0]) : 0;
  }
};

// From a weight's place in the order of its sources to its place in the kernel.
template <typename S>
__device__ __forceinline__ int WeightIndex(const Plan& plan, int i) {
  const int tap = i / S::kChannels, last = plan.window_rows * S::kWidth - 1;
  return (plan.g.transposed ? last - tap : tap) * S::kChannels + i % S::kChannels;
}

template <typename V, int N>
__device__ __forceinline__ void ReadQuads(int offset, V (&to)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += kQuad) ReadQuad(Shared<V>(offset) + i, to + i);
}

// Calls `f(element of the run, element of the window's row, source value)` for the pairs that count
// in a row of a halo, whose values and labels are at these offsets. Without kCompares all do. Going
// column by column keeps a value in the operand reuse cache.
template <typename S, bool kCompares, typename F>
__device__ __forceinline__ void ForEachPair(int source, int source_labels, uint32_t columns,
                                            const int (&own_labels)[kRun], F f) {
  constexpr int kChannels = S::kChannels;
#pragma unroll
  for (int quad = 0; quad < S::kHaloColumns - kRun; quad += kQuad) {
    typename S::A values[kQuad * kChannels];
    int labels[kQuad];
    ReadQuads(source + quad * kChannels * sizeof(*values), values);
    if (kCompares) ReadQuads(source_labels + quad * sizeof(int), labels);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const bool exists = kCompares && TestBit(columns, quad + i);
#pragma unroll
      for (int pixel = 0; pixel < kRun; ++pixel) {
        const int tap = quad + i - S::kMargin - pixel;
        if (!InRange(tap, S::kWidth)) continue;
        if (!kCompares || (exists & (labels[i] == own_labels[pixel]))) {
#pragma unroll
          for (int c = 0; c < kChannels; ++c)
            f(pixel * kChannels + c, tap * kChannels + c, values[i * kChannels + c]);
        }
      }
    }
  }
}

}  // namespace rrconv::stencil
