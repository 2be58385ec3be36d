// The banded family's sums, tap by tap, for those that the tensor cores leave NaN.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/depthwise/banded/block.cuh"

namespace rrconv::banded {

// Adds `factor * source` to `sum`, if the filter's element (row, column) links pixel (y, x) of the
// tile to a source pixel with its label.
template <typename T>
__device__ __forceinline__ void AddTerm(const Plan& plan, const OutputTile& tile, int channel,
                                        int y, int x, int row, int column, const T* factor,
                                        float& sum) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  if (!tile.Source(plan).Holds(y + row, x + column)) return;
  const int64_t from = tile.FirstSource(plan) + int64_t{y + row} * src.width + x + column;
  const int64_t to = tile.FirstDestination(plan) + int64_t{y} * dst.width + x;
  if (p.labelled()) {
    const int64_t label =
        LoadLabel(p.labels, dst.labels, dst.first_label(tile.set, tile.image) + to);
    if (IsPad(p, label)) return;
    if (label != LoadLabel(p.labels, src.labels, src.first_label(tile.set, tile.image) + from))
      return;
  }
  const int64_t element = (src.first_value(tile.set, tile.image) + from) * p.groups + channel;
  sum = fmaf(float(*factor), float(static_cast<const T*>(src.values)[element]), sum);
}

// The kernel from a channel on, as a filter: the input gradient sees it turned by half a circle.
template <typename T>
__device__ __forceinline__ Pixels<const T> KernelAsFilter(const Plan& plan, int set, int channel) {
  const Problem& p = plan.p;
  const int step = plan.g.transposed ? -p.groups : p.groups;
  const int64_t first_tap = p.steps.kernel(set, 0) * p.taps() + plan.g.transposed * (p.taps() - 1);
  return {static_cast<const T*>(plan.b.kernel) + first_tap * p.groups + channel - plan.shift * step,
          step * p.width.taps,
          step,
          {0, p.height.taps, plan.shift, plan.shift + p.width.taps}};
}

// NaN is final, so both loops stop at one: a tensor of NaNs costs little more than any other.

template <typename T>
__device__ __forceinline__ float ExactGather(const Plan& plan, const OutputTile& tile, int channel,
                                             int y, int x) {
  const auto kernel = KernelAsFilter<T>(plan, tile.set, channel);
  const Box source = tile.Source(plan);
  const int left = max(kernel.box.left, source.left - x);
  float sum = 0;
#pragma unroll 1
  for (int row = max(0, source.top - y); row < kernel.box.bottom && !isnan(sum); ++row) {
#pragma unroll 1
    for (int column = left; column < kernel.box.right && !isnan(sum); ++column) {
      AddTerm(plan, tile, channel, y, x, row, column, kernel.At(row, column, 0), sum);
    }
  }
  return sum;
}

template <typename T>
__device__ __forceinline__ T ExactResult(const Plan& plan, const OutputTile& tile, int channel,
                                         int y, int x) {
  const int64_t pixel = tile.FirstDestination(plan) + int64_t{y} * plan.g.dst.width + x;
  return FinishElement<T>(plan.p, plan.b, tile.set, tile.image, pixel, channel,
                          ExactGather<T>(plan, tile, channel, y, x));
}

template <typename T>
__device__ __forceinline__ void AddExactKernelGrad(const Plan& plan, const OutputTile& tile,
                                                   int channel, int row, int column, float& sum) {
  const Side& dst = plan.g.dst;
  const Box box = tile.Destination(plan);
  const int64_t first = dst.first_value(tile.set, tile.image) + tile.FirstDestination(plan);
#pragma unroll 1
  for (int y = 0; y < box.bottom && !isnan(sum); ++y) {
#pragma unroll 1
    for (int x = 0; x < box.right; ++x) {
      const int64_t element = (first + int64_t{y} * dst.width + x) * plan.p.groups + channel;
      AddTerm(plan, tile, channel, y, x, row, column, static_cast<const T*>(dst.values) + element,
              sum);
    }
  }
}

}  // namespace rrconv::banded
