// Where a tile, its passes and a thread's run lie.
#pragma once

#include "cuda/common/ptx/shared.cuh"
#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/pixel/pixel.h"

namespace rrconv::pixel {

// A thread's place in its block.
struct Seat {
  int plane;
  int warp_row, warp_column;  // the warp's first pixel, within the tile

  __device__ __forceinline__ explicit Seat(const Plan& plan) {
    int warp = threadIdx.x / 32;
    plane = plan.channels.DivMod(warp);
    warp_column = plan.warps_across.DivMod(warp) * kWarpWidth;
    warp_row = warp * kWarpHeight;
  }

  __device__ __forceinline__ int row() const { return warp_row + threadIdx.x % 32 / kRunsAcross; }
  __device__ __forceinline__ int column() const {
    return warp_column + threadIdx.x % kRunsAcross * kRun;
  }
  // Where the run starts in the first plane, and in its own.
  __device__ __forceinline__ int Place(const Planes& planes) const {
    return row() * planes.pitch + column();
  }
  __device__ __forceinline__ int OwnPlace(const Planes& planes) const {
    return plane * planes.size + Place(planes);
  }
};

// The first pixel of a tile or a halo.
struct Corner {
  int z, y, x;
};

// The pixels that the rows and columns of some planes stand for.
struct Grid {
  const Plan& plan;
  const Planes& planes;
  const Side& side;
  Corner corner;

  __device__ __forceinline__ int y(int row) const {
    return corner.y + (plan.folded ? 0 : row * planes.row_step);
  }
  __device__ __forceinline__ int x(int row, int column) const {
    return corner.x + (plan.folded ? row * planes.row_step : 0) + column * planes.column_step;
  }
  __device__ __forceinline__ bool Inside(int row, int column) const {
    return InRange(y(row), side.height) && InRange(x(row, column), side.width);
  }
  __device__ __forceinline__ bool AllInside() const {
    return Inside(0, 0) && Inside(planes.height - 1, planes.width - 1);
  }
  // Meaningful only for pixels that are inside.
  __device__ __forceinline__ unsigned Pixel(int y, int x) const {
    return (unsigned(corner.z) * side.height + y) * side.width + x;
  }
  __device__ __forceinline__ unsigned PixelStep() const {
    return unsigned(planes.row_step) * (plan.folded ? 1 : side.width);
  }
  // Rows run along one axis. These are its size, and the rows of a column before a position on it.
  __device__ __forceinline__ int Length() const { return plan.folded ? side.width : side.height; }
  __device__ __forceinline__ int RowsBefore(int column, int position) const {
    int rows = Max(position - (plan.folded ? x(0, column) : corner.y), 0) + planes.row_step - 1;
    planes.row_step.DivMod(rows);
    return rows;
  }
};

struct PixelTile {
  int set, image, first_channel;
  Corner corner;

  // A set's tiles are numbered (image, depth, down, phase down, across, phase across).
  __device__ __forceinline__ PixelTile(const Plan& plan, int set, int first_channel, int index)
      : set(set), first_channel(first_channel) {
    const auto first = [&](const AxisPlan& axis, int size) {
      const int phase = axis.phases.DivMod(index);
      return axis.tiles.DivMod(index) * size * axis.dst_step + phase;
    };
    corner.x = first(plan.across, plan.tile.width * (plan.folded ? plan.tile.height : 1));
    corner.y = first(plan.down, plan.tile.height);
    corner.z = plan.depth.DivMod(index);
    image = index;
  }

  __device__ __forceinline__ Grid grid(const Plan& plan) const {
    return {plan, plan.tile, plan.g.dst, corner};
  }
};

// The taps of a pass along one axis, in the order of their source pixels.
struct Taps {
  int first, step, count;

  __device__ __forceinline__ Taps(const Axis& axis, const AxisPlan& plan, bool transposed, int pass)
      : first(pass), step(plan.tap_step), count(axis.taps - pass + step - 1) {
    plan.tap_step.DivMod(count);
    if (transposed) first += (count - 1) * step, step = -step;
  }

  // Where a tap reads. `reaches` becomes false if that falls between two outputs.
  static __device__ __forceinline__ int Source(const Axis& axis, bool transposed, int dst, int tap,
                                               bool& reaches) {
    if (!transposed) return dst * axis.stride + tap * axis.dilation - axis.pad;
    const int scaled = dst + axis.pad - tap * axis.dilation;
    if (axis.stride == 1) return scaled;
    reaches &= scaled % axis.stride == 0;
    return scaled / axis.stride;
  }
};

struct Pass {
  Corner source;  // z is -1 if the pass has none
  Taps rows, columns;

  // Passes are numbered (depth, down, across).
  static __device__ __forceinline__ Pass At(const Plan& plan, const Corner& tile, int index) {
    const Problem& p = plan.p;
    const bool transposed = plan.g.transposed;
    const int across = plan.across.passes.DivMod(index), down = plan.down.passes.DivMod(index);
    const Taps rows(p.height, plan.down, transposed, down);
    const Taps columns(p.width, plan.across, transposed, across);
    bool reaches = true;
    const int y = Taps::Source(p.height, transposed, tile.y, rows.first, reaches);
    const int x = Taps::Source(p.width, transposed, tile.x, columns.first, reaches);
    const int z = Taps::Source(p.depth, transposed, tile.z, index, reaches);
    return {{reaches ? Unpadded(p.depth.mode, z, plan.g.src.depth) : -1, y, x - plan.shift},
            rows,
            columns};
  }

  __device__ __forceinline__ Grid grid(const Plan& plan) const {
    return {plan, plan.halo, plan.g.src, source};
  }
};

// Calls f(place among a plane's weights, plane, index in a set's kernel) for this thread's share.
template <typename F>
__device__ __forceinline__ void ForEachWeight(const Plan& plan, int first_channel, F f) {
  const Problem& p = plan.p;
#pragma unroll 1
  for (int i = threadIdx.x; i < plan.channels * plan.passes * plan.pass_weights; i += blockDim.x) {
    int place = i;
    const int plane = plan.channels.DivMod(place);
    int rest = place;
    const int column = plan.weight_pitch.DivMod(rest) - plan.shift;
    const int row = plan.down.most_taps.DivMod(rest);
    const Taps columns(p.width, plan.across, plan.g.transposed, plan.across.passes.DivMod(rest));
    const Taps rows(p.height, plan.down, plan.g.transposed, plan.down.passes.DivMod(rest));
    if (!InRange(column, columns.count) || row >= rows.count) continue;
    const int line = rest * p.height.taps + rows.first + row * rows.step;
    const int tap = line * p.width.taps + columns.first + column * columns.step;
    f(place, plane, tap * p.groups + first_channel + plane);
  }
}

constexpr unsigned kWholeRun = (1 << kRun) - 1;

// A thread's destination pixels. A call without labels has the label 0 everywhere.
template <typename L>
struct Run {
  unsigned live = 0;  // a bit for each that is in the image and, after FindLive, not padding
  L labels[kRun] = {};

  __device__ __forceinline__ Run(const Plan& plan, const PixelTile& tile, const Seat& seat) {
    const Grid grid = tile.grid(plan);
    const int row = seat.row(), column = seat.column();
    if (grid.Inside(row, column + kRun - 1)) {
      live = kWholeRun;
    } else {
#pragma unroll 1
      for (int i = 0; grid.Inside(row, column + i); ++i) live |= 1 << i;
    }
    if (!plan.p.labelled()) return;
    const L* own = static_cast<const L*>(grid.side.labels) +
                   grid.side.first_label(tile.set, tile.image) +
                   grid.Pixel(grid.y(row), grid.x(row, column));
    if (live == kWholeRun && plan.tile.column_step == 1 && uintptr_t(own) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < kRun; i += kQuad) ReadQuad(own + i, labels + i);
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const L* address = Advance(own, i, plan.tile.column_step * sizeof(L));
      if (TestBit(live, i)) labels[i] = __ldg(address);
    }
  }

  // Apart from the constructor, so that other loads can start before these labels arrive.
  __device__ __forceinline__ void FindLive(const Problem& p) {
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

}  // namespace rrconv::pixel
