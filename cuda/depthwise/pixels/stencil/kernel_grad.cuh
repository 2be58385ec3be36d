// The stencil family's kernel gradient. Its halos hold x and its tiles the cotangent, or beside an
// input gradient the other way round.
#pragma once

#include "cuda/depthwise/pixels/stencil/tile.cuh"

namespace rrconv::stencil {

// Adds the products of the lane's share of the runs to the sums of its row of the window.
template <typename S, bool kCompares, typename A>
__device__ __forceinline__ void AddRuns(const Plan& plan, const Tile& tile,
                                        const Borders<S>& borders, A (&sums)[S::kRowTaps]) {
  int group = Lane(), plane = plan.window_rows.DivMod(group);
  const int row = plan.window_height.DivMod(plane),
            halo = tile.halo(plan) + plane * plan.halo_bytes;
  const int runs = group < plan.run_groups ? 2 * Min(plan.g.dst.height - tile.y, kTileRows) : 0;
#pragma unroll 1
  for (int i = group; i < runs; i += plan.run_groups) {
    const int y = i / 2, run = i % 2;
    A values[S::kRunValues];
    int labels[kRun];
    ReadQuads(tile.own(plan) + plan.own_values + y * S::kOwnPitch + run * sizeof(values), values);
    if (kCompares)
      ReadQuads(tile.own(plan) + plan.own_labels + y * S::kOwnLabelPitch + run * sizeof(labels),
                labels);
    ForEachPair<S, kCompares>(
        halo + (y + row) * S::kPitch + run * sizeof(values),
        halo + plan.halo_labels + (y + row) * S::kLabelPitch + run * sizeof(labels),
        borders.Columns(plane, y + row, run), labels,
        [&](int own, int tap, A value) { sums[tap] = fma(value, values[own], sums[tap]); });
  }
  __syncwarp();
}

// Adds up the lanes of each row of the window, in a fixed order.
template <typename S, typename A>
__device__ __forceinline__ void StoreTapSums(const Plan& plan, A (&sums)[S::kRowTaps],
                                             A* partials) {
#pragma unroll 1
  for (int group = 1; group < plan.run_groups; ++group) {
#pragma unroll
    for (A& sum : sums) {
      const A other = __shfl_down_sync(kAllLanes, sum, group * plan.window_rows);
      if (Lane() < plan.window_rows) sum += other;
    }
  }
  if (Lane() >= plan.window_rows) return;
#pragma unroll
  for (int i = 0; i < S::kRowTaps; ++i)
    partials[WeightIndex<S>(plan, Lane() * S::kRowTaps + i)] = sums[i];
}

}  // namespace rrconv::stencil
