// Where a block of the stencil family is, in the image and in its ring.
#pragma once

#include "cuda/depthwise/elementwise.cuh"
#include "cuda/depthwise/stencil/stencil.h"

namespace rrconv::stencil {

__device__ __forceinline__ int Lane() { return threadIdx.x % 32; }

// The corner of a tile, on the destination's grid, and the track that it lies on.
struct Track {
  int set, image, z, y, x, planes;

  __device__ __forceinline__ Track(const Plan& plan, int set, int index) : set(set), image(index) {
    x = plan.tiles_across.DivMod(image) * kTileColumns;
    y = plan.tiles_down.DivMod(image) * kTileRows;
    z = plan.bands.DivMod(image) * plan.band_planes;
    planes = Min(plan.band_planes, plan.g.dst.depth - z);
  }

  // The source positions of the halo, or -1 in padding that holds nothing.
  __device__ __forceinline__ int SourcePlane(const Plan& plan, int step) const {
    const Axis& axis = plan.p.depth;
    return Unpadded(axis.mode, FirstSource(plan.g, axis, z) + step, plan.g.src.depth);
  }
  __device__ __forceinline__ int SourceRow(const Plan& plan, int row) const {
    return Unpadded(plan.p.height.mode, top(plan) + row, plan.g.src.height);
  }
  __device__ __forceinline__ int SourceColumn(const Plan& plan, int column) const {
    return Unpadded(plan.p.width.mode, left(plan) + column, plan.g.src.width);
  }

  // The halo's corner.
  __device__ __forceinline__ int top(const Plan& plan) const {
    return FirstSource(plan.g, plan.p.height, y);
  }
  __device__ __forceinline__ int left(const Plan& plan) const {
    return FirstSource(plan.g, plan.p.width, x) - plan.shape.margin();
  }
};

// A track has a step for each plane of its source. Those from `warps - 1` on each finish a tile.
__device__ __forceinline__ int HaloSlot(const Plan& plan, int step) {
  return plan.slots.DivMod(step);
}
__device__ __forceinline__ int OwnOffset(const Plan& plan, int tile) {
  return (tile & plan.ahead) * plan.own_bytes;
}

}  // namespace rrconv::stencil
