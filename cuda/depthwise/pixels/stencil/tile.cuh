// Where a warp of the stencil family is, and the inner loop that its kernels share.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/stencil/stencil.h"

namespace rrconv::stencil {

__device__ __forceinline__ int Lane() { return FreshThreadIndex() % 32u; }

// A `Shape` as a type.
template <int kChannelCount, int kWindowWidth>
struct Sizes {
  static constexpr int kChannels = kChannelCount, kWidth = kWindowWidth;
  static constexpr int kMargin = Shape{kChannels, kWidth}.margin();
  static constexpr int kHaloColumns = Shape{kChannels, kWidth}.halo_columns();
  static constexpr int kRowWeights = Shape{kChannels, kWidth}.row_weights();
  static constexpr int kRunValues = kRun * kChannels, kRowTaps = kWidth * kChannels;
  static constexpr int kPitch = Pitch(kHaloColumns * kChannels), kLabelPitch = Pitch(kHaloColumns);
  static constexpr int kOwnPitch = Pitch(kTileColumns * kChannels);
  static constexpr int kOwnLabelPitch = Pitch(kTileColumns);
  // A bound on a block's threads, which is there to limit their registers.
  static constexpr int kMostThreads = 32 * Shape{kChannels, kWidth}.resident_warps();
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
    front = FirstSource(plan.g, plan.p.depth, z);
    top = FirstSource(plan.g, plan.p.height, y);
    left = FirstSource(plan.g, plan.p.width, x) - plan.shape.margin();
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
    float values[kQuad * kChannels];
    int labels[kQuad];
    ReadQuads(source + quad * kChannels * sizeof(float), values);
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

// `choose(Sizes<...>{})` gives the kernel.
template <typename Choose>
cudaError_t EnqueueTiles(const Plan& plan, cudaStream_t stream, Choose choose) {
  const auto enqueue = [&](auto kernel) {
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kPortableSharedBytes));
    return Enqueue(kernel, int64_t{plan.splits} * plan.p.sets, 32 * plan.warps, plan.shared_bytes,
                   stream, plan);
  };
  if (plan.shape.channels == 1) {
    return WithConstant<RR_STENCIL_GREY_WIDTHS>(
        plan.shape.width, [&](auto width) { return enqueue(choose(Sizes<1, width.value>{})); });
  }
  return WithConstant<RR_STENCIL_COLOUR_WIDTHS>(
      plan.shape.width, [&](auto width) { return enqueue(choose(Sizes<3, width.value>{})); });
}

}  // namespace rrconv::stencil
