// The stencil family's kernel gradient. Its halos hold x, and its tiles the cotangent.
#include "cuda/depthwise/pixels/stencil/load.cuh"

namespace rrconv::stencil {
namespace {

// Gives the tile's pixels that lie outside the image, or have the pad label, a label that none of
// its halos has.
template <typename S>
__device__ __forceinline__ void SilenceDeadPixels(const Plan& plan, const Tile& tile) {
  int unused = INT32_MAX;
#pragma unroll 1
  for (int plane = 0; plane < plan.p.depth.taps; ++plane) {
    const auto is_taken = [&](int label) { return label == unused; };
    if (__any_sync(kAllLanes,
                   ScanLabels<S>(plan, tile.halo(plan) + plane * plan.halo_bytes, is_taken)))
      unused = NextCandidate(unused), plane = -1;
  }
  __syncwarp();
#pragma unroll 2
  for (int row = 0; row < kTileRows; ++row) {
    int& label = Shared<int>(tile.own(plan) + plan.own_labels + row * S::kOwnLabelPitch)[Lane()];
    if (!plan.p.labelled()) label = 0;
    if (tile.x + Lane() >= plan.g.dst.width || IsPad(plan.p, label)) label = unused;
  }
  __syncwarp();
}

// Adds the products of the lane's share of the runs to the sums of its row of the window.
template <typename S, bool kCompares>
__device__ __forceinline__ void AddRuns(const Plan& plan, const Tile& tile,
                                        const Borders<S>& borders, float (&sums)[S::kRowTaps]) {
  int group = Lane(), plane = plan.window_rows.DivMod(group);
  const int row = plan.window_height.DivMod(plane),
            halo = tile.halo(plan) + plane * plan.halo_bytes;
  const int runs = group < plan.run_groups ? 2 * Min(plan.g.dst.height - tile.y, kTileRows) : 0;
#pragma unroll 1
  for (int i = group; i < runs; i += plan.run_groups) {
    const int y = i / 2, run = i % 2;
    float cotangents[S::kRunValues];
    int labels[kRun];
    ReadQuads(tile.own(plan) + plan.own_values + y * S::kOwnPitch + run * sizeof(cotangents),
              cotangents);
    if (kCompares)
      ReadQuads(tile.own(plan) + plan.own_labels + y * S::kOwnLabelPitch + run * sizeof(labels),
                labels);
    ForEachPair<S, kCompares>(
        halo + (y + row) * S::kPitch + run * sizeof(cotangents),
        halo + plan.halo_labels + (y + row) * S::kLabelPitch + run * sizeof(labels),
        borders.Columns(plane, y + row, run), labels, [&](int own, int tap, float value) {
          sums[tap] = fmaf(value, cotangents[own], sums[tap]);
        });
  }
  __syncwarp();
}

// Adds up the lanes of each row of the window, in a fixed order.
template <int kRowTaps>
__device__ __forceinline__ void StoreSums(const Plan& plan, float (&sums)[kRowTaps],
                                          float* partials) {
#pragma unroll 1
  for (int group = 1; group < plan.run_groups; ++group) {
#pragma unroll
    for (float& sum : sums) {
      const float other = __shfl_down_sync(kAllLanes, sum, group * plan.window_rows);
      if (Lane() < plan.window_rows) sum += other;
    }
  }
  if (Lane() >= plan.window_rows) return;
#pragma unroll
  for (int i = 0; i < kRowTaps; ++i) partials[Lane() * kRowTaps + i] = sums[i];
}

template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1)
    KernelGradKernel(const __grid_constant__ Plan plan) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  int split = blockIdx.x;
  const int set = plan.sets.DivMod(split);
  ClearUnlessLabelled(plan);
  float sums[S::kRowTaps] = {};
#pragma unroll 1
  for (int index = split; index < plan.work_per_set; index += plan.splits) {
    const Tile tile(plan, set, index, warp);
    const Loader<S, true> loader(plan, tile);
    loader.Load();
    if (tile.z >= plan.g.dst.depth) continue;
    const Borders<S> borders(plan, tile);
    int label;
    const bool has_one_label = loader.HasOnly(label);
    const bool is_cut = tile.x + kTileColumns > plan.g.dst.width;
    if (has_one_label && IsPad(plan.p, label)) continue;
    if (has_one_label && !is_cut && borders.AllExist(plan)) {
      AddRuns<S, false>(plan, tile, borders, sums);
      continue;
    }
    // Without labels, the tile still has those of the last one that was cut.
    if (is_cut || plan.p.has_pad_label || !plan.p.labelled()) SilenceDeadPixels<S>(plan, tile);
    AddRuns<S, true>(plan, tile, borders, sums);
  }
  const int64_t part = (int64_t{set} * plan.splits + split) * plan.warps + warp;
  StoreSums(plan, sums, static_cast<float*>(plan.b.scratch) + part * plan.p.kernel_size());
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  return EnqueueTiles(plan, stream, [](auto sizes) { return KernelGradKernel<decltype(sizes)>; });
}

}  // namespace rrconv::stencil
