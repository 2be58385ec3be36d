// The small family's forward pass and input gradient: one tile a thread.
#include "cuda/depthwise/channels/small/tile.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::small {
namespace {

// The most blocks on a multiprocessor that leave a thread the registers it needs.
constexpr int BlocksPerSm(size_t value_bytes, int window, int stride, bool labelled,
                          bool transposed) {
  if (window > 3) return transposed ? 4 : 3;
  if (labelled && stride == 2 && !transposed) return value_bytes == 2 ? 4 : 3;
  return labelled && SeveralSlices(value_bytes, window, stride, transposed) ? 4 : 5;
}

template <typename T, int kWindow, int kStride, int kLabels, bool kTransposed>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(sizeof(T), kWindow, kStride,
                                                        kLabels != kUnlabelled, kTransposed))
    GatherKernel(const __grid_constant__ Plan plan) {
  constexpr int kTaps = kWindow * kWindow;
  int block = blockIdx.x, thread = threadIdx.x;
  const int lanes = plan.split.lanes;
  int vector = plan.slice_groups.DivMod(block) * plan.slices_per_block * lanes +
               plan.split.lanes.DivMod(thread);
  const int end = min(vector + plan.slices_per_block * lanes, plan.split.vectors);
  const int index = block * plan.split.rows + thread;
  if (vector >= end || index >= plan.p.sets * plan.tiles_per_set) return;

  using ThreadTile = HaloTile<T, kWindow, kStride, kTransposed, kLabels>;
  TilePosition<T> position(plan, index, vector * kVector);
  if (ThreadTile::Idle(plan, position)) {
#pragma unroll 1
    for (; vector < end; vector += lanes, position.first += lanes * kVector) position.Clear(plan);
    return;
  }

  Packed<T, kVector> taps[kTaps], bias;
  const auto load_parameters = [&](const auto& at) {
    LoadWeights<T>(plan, at.set, vector * kVector, taps);
    bias = LoadBias<T, kVector>(plan.p, plan.b, at.set, at.image, vector * kVector);
  };
  ThreadTile tile(plan, position, vector * kVector, load_parameters);
#pragma unroll 1
  while (true) {
    float weights[kTaps][kVector] = {}, sums[kTilePixels][kVector];
    // A 5x5 window uses each weight once, and has no registers for all of them widened.
    if constexpr (kWindow < 5) Widen(taps, weights);
    Fill(bias, sums);
    tile.template ForEachMatch<false>([&](int i, int tap, int c, float value) {
      sums[i][c] = fmaf(value, kWindow < 5 ? weights[tap][c] : taps[tap][c], sums[i][c]);
    });
    FinishPixels<T, /*kStartedFromBias=*/true>(
        plan, {tile.set, tile.image, vector * kVector, tile.first, tile.stored, tile.live},
        [&](auto* base, int i) { return tile.Pixel(base, i); }, sums);
    vector += lanes;
    if (!SeveralSlices(sizeof(T), kWindow, kStride, kTransposed) || vector >= end) return;
    tile.Move(plan, lanes * kVector);
    load_parameters(tile);
  }
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks =
      CeilDiv(plan.p.sets * plan.tiles_per_set, plan.split.rows) * plan.slice_groups;
  return WithShape<4, 5>(
      plan, plan.g.transposed,
      [&](auto zero, auto window, auto stride, auto labels, auto transposed) {
        constexpr bool kTransposed = transposed.value || window.value == 5;
        return Enqueue(
            GatherKernel<decltype(zero), window.value, stride.value, labels.value, kTransposed>,
            blocks, plan.split.threads(), 0, stream, plan);
      });
}

}  // namespace rrconv::small
