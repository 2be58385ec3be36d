// Where a tile lies, and how its source pixels get to shared memory.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/depthwise/pixel/pixel.h"

namespace rrconv::pixel {

// The first pixel, within the tile, of this thread's warp and of its run.
__device__ __forceinline__ int WarpRow() { return threadIdx.x / 64 * kWarpHeight; }
__device__ __forceinline__ int WarpColumn() { return threadIdx.x / 32 % 2 * kWarpWidth; }
__device__ __forceinline__ int RunRow() { return WarpRow() + threadIdx.x % 32 / kRunsAcross; }
__device__ __forceinline__ int RunColumn() {
  return WarpColumn() + threadIdx.x % kRunsAcross * kRun;
}

// Evenly spaced pixels in one plane of an image.
struct Grid {
  int top, left;
  int row_down, row_across, column_across;  // the steps to the next row and to the next column

  __device__ __forceinline__ Grid(const Plan& plan, int top, int left, int down, int across)
      : top(top),
        left(left),
        row_down(plan.folded ? 0 : down),
        row_across(plan.folded ? kTileWidth * across : 0),
        column_across(across) {}

  __device__ __forceinline__ int y(int row) const { return top + row * row_down; }
  __device__ __forceinline__ int x(int row, int column) const {
    return left + row * row_across + column * column_across;
  }
  __device__ __forceinline__ bool Inside(const Side& side, int row, int column) const {
    return InRange(y(row), side.height) && InRange(x(row, column), side.width);
  }
  // Meaningful only for pixels that are inside.
  __device__ __forceinline__ int Index(const Side& side, int row, int column) const {
    return static_cast<unsigned>(y(row)) * side.width + x(row, column);
  }
  __device__ __forceinline__ unsigned IndexStep(const Side& side) const {
    return static_cast<unsigned>(row_down) * side.width + row_across;
  }
};

struct PixelTile {
  int set, image, z;
  Grid grid;

  // Tiles are numbered (set, image, depth, down, phase down, across, phase across).
  static __device__ __forceinline__ PixelTile At(const Plan& plan, int index) {
    const auto first = [&](const AxisPlan& axis, int size) {
      const int phase = axis.phases.DivMod(index);
      return axis.tiles.DivMod(index) * size * axis.dst_step + phase;
    };
    const int left = first(plan.across, plan.folded ? kTileWidth * kTileHeight : kTileWidth);
    const int top = first(plan.down, kTileHeight);
    const int z = plan.depth.DivMod(index), image = plan.images.DivMod(index);
    return {index, image, z, Grid(plan, top, left, plan.down.dst_step, plan.across.dst_step)};
  }
};

// The taps of a pass along one axis, in the order of their source pixels.
struct Taps {
  int first, step, count;
  int src;  // where the first one reads, for the destination that they were made for

  __device__ __forceinline__ Taps(const Axis& axis, const AxisPlan& plan, bool transposed, int pass,
                                  int dst)
      : first(pass), step(plan.tap_step), count(axis.taps - pass + step - 1) {
    plan.tap_step.DivMod(count);
    if (!transposed) {
      src = dst * axis.stride + first * axis.dilation - axis.pad;
      return;
    }
    first += (count - 1) * step;
    step = -step;
    src = dst + axis.pad - first * axis.dilation;
    if (axis.stride == 1) return;
    if (src % axis.stride != 0) count = 0;  // they fall between two outputs
    src /= axis.stride;
  }
};

struct Pass {
  int depth_tap, src_z;  // src_z is -1 in the padding
  Taps rows, columns;

  // Passes are numbered (depth, down, across).
  static __device__ __forceinline__ Pass At(const Plan& plan, const PixelTile& tile, int index) {
    const Problem& p = plan.p;
    const bool transposed = plan.g.transposed;
    const int across = plan.across.passes.DivMod(index), down = plan.down.passes.DivMod(index);
    return {index,
            transposed ? SourcePosition<true>(p.depth, tile.z, index)
                       : SourcePosition<false>(p.depth, tile.z, index),
            Taps(p.height, plan.down, transposed, down, tile.grid.top),
            Taps(p.width, plan.across, transposed, across, tile.grid.left)};
  }

  __device__ __forceinline__ bool empty() const {
    return src_z < 0 || rows.count == 0 || columns.count == 0;
  }

  // The index in a set's kernel.
  __device__ __forceinline__ int Weight(const Problem& p, int row, int column, int channel) const {
    const int line = depth_tap * p.height.taps + rows.first + row * rows.step;
    return (line * p.width.taps + columns.first + column * columns.step) * p.groups + channel;
  }
};

constexpr unsigned kWholeRun = (1 << kRun) - 1;

// A thread's destination pixels. A call without labels has the label 0 everywhere.
template <typename L>
struct Run {
  int first, step;  // pixels, counted within the image
  unsigned inside;  // a bit for each pixel that is in the image
  unsigned live;    // and for each of those that does not have the pad label
  L labels[kRun];

  __device__ __forceinline__ Run(const Plan& plan, const PixelTile& tile)
      : step(tile.grid.column_across), inside(0), live(0) {
    const Side& dst = plan.g.dst;
    first = 1u * tile.z * dst.height * dst.width + tile.grid.Index(dst, RunRow(), RunColumn());
    if (tile.grid.Inside(dst, RunRow(), RunColumn() + kRun - 1)) {
      inside = kWholeRun;
    } else {
#pragma unroll 1
      for (int i = 0; tile.grid.Inside(dst, RunRow(), RunColumn() + i); ++i) inside |= 1 << i;
    }
    const L* own =
        static_cast<const L*>(dst.labels) + dst.first_label(tile.set, tile.image) + first;
    Read(own, sizeof(L), plan.p.labelled() ? inside : 0, labels);
  }

  // Reads the pixels in `wanted` of an array, given the first one's address. The others become 0.
  template <typename V, typename A>
  __device__ __forceinline__ void Read(const V* own, int pixel_bytes, unsigned wanted,
                                       A (&values)[kRun]) const {
    V read[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const V* address = Advance(own, i, step * pixel_bytes);
      read[i] = TestBit(wanted, i) ? __ldg(address) : V{};
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = A(read[i]);
  }

  // Apart from the constructor, so that other loads can start before these labels arrive.
  __device__ __forceinline__ void FindLive(const Problem& p) {
    live = inside;
    if (!p.has_pad_label) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) live &= ~(unsigned{labels[i] == p.pad_label} << i);
  }

  __device__ __forceinline__ bool Has(L label) const {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kRun; ++i) found |= labels[i] == label;
    return found;
  }
};

// A label that no destination pixel of the tile has. The whole block must call this.
template <typename L>
__device__ __forceinline__ L UnusedLabel(const Run<L>& run) {
  L label = INT32_MIN;
  while (__syncthreads_or(run.Has(label))) ++label;
  return label;
}

// Calls f(row, column, place) for this thread's share of a halo. In the first 64 columns it keeps
// to one column, so that addresses advance by constants.
template <typename F>
__device__ __forceinline__ void ForEachPlace(const Plan& plan, const Pass& pass, F f) {
  const int height = kTileHeight + pass.rows.count - 1;
#pragma unroll 4
  for (int row = threadIdx.x / kTileWidth; row < height; row += kThreads / kTileWidth) {
    const int column = threadIdx.x % kTileWidth;
    f(row, column, row * plan.halo_pitch + column);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < height * plan.border_width; i += kThreads) {
    int row = i;
    const int column = kTileWidth + plan.border_width.DivMod(row);
    f(row, column, row * plan.halo_pitch + column);
  }
}

// Starts to fill the halo with one channel, and with labels unless it `has_labels` already. Padding
// gets a label that matches nothing. A call without labels gets them only beside padding or if it
// `needs_labels`; the result says whether the halo has any. The whole block must call this, and
// then wait for the copies.
template <typename T, typename L>
__device__ __forceinline__ bool LoadHalo(const Plan& plan, const PixelTile& tile, const Pass& pass,
                                         const Run<L>& run, int channel, bool has_labels,
                                         bool needs_labels = false) {
  using A = Accumulator<T>;
  const Side& src = plan.g.src;
  const Grid grid(plan, pass.rows.src, pass.columns.src, plan.down.src_step, plan.across.src_step);
  const int height = kTileHeight + pass.rows.count - 1, width = kTileWidth + plan.border_width;
  const bool has_padding = !grid.Inside(src, 0, 0) || !grid.Inside(src, height - 1, width - 1);
  const bool labelled = plan.p.labelled();
  const int plane = pass.src_z * src.height * src.width, channels = plan.channels;
  const T* values = static_cast<const T*>(src.values) +
                    (src.first_value(tile.set, tile.image) + plane) * channels + channel;
  const L* labels =
      static_cast<const L*>(src.labels) + src.first_label(tile.set, tile.image) + plane;

  const bool copies_labels = labelled && !has_labels;
  const unsigned corner = grid.Index(src, 0, 0), row_step = grid.IndexStep(src);
  const auto copy = [&](auto is_inside) {
    ForEachPlace(plan, pass, [&](int row, int column, int place) {
      const bool inside = is_inside(row, column);
      const int pixel = inside ? corner + column * grid.column_across + row * row_step : 0;
      const T* value = Advance(values, pixel, channels * sizeof(T));
      if constexpr (std::is_same_v<T, A>) {
        CopyAsync<sizeof(T)>(place * sizeof(T), value, true);
      } else {
        Shared<A>(0)[place] = A(__ldg(value));
      }
      CopyAsync<sizeof(L)>(plan.labels_offset + place * sizeof(L), labels + pixel, true,
                           inside && copies_labels);
    });
  };
  const auto is_inside = [&](int row, int column) { return grid.Inside(src, row, column); };
  if (has_padding) {
    copy(is_inside);
  } else {
    copy([](int, int) { return true; });
  }
  needs_labels |= has_padding;
  if (needs_labels && !has_labels) {
    const L unused = UnusedLabel(run);
    ForEachPlace(plan, pass, [&](int row, int column, int place) {
      const bool inside = is_inside(row, column);
      if (!inside || !labelled) Shared<L>(plan.labels_offset)[place] = inside ? 0 : unused;
    });
  }
  return labelled || needs_labels;
}

}  // namespace rrconv::pixel
