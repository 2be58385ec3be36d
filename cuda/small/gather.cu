// The small family's forward pass and input gradient: one tile a thread.
#include "cuda/common/epilogue.cuh"
#include "cuda/small/tile.cuh"

namespace rrconv::small {
namespace {

template <typename T, int kStride, bool kLabelled, bool kTransposed>
__global__ void __launch_bounds__(kThreads, kGatherResidency)
    GatherKernel(const __grid_constant__ Plan plan) {
  int block = blockIdx.x, thread = threadIdx.x;
  const int vector =
      plan.split.slices.Peel(block) * plan.split.lanes + plan.split.lanes.Peel(thread);
  const int index = block * plan.split.rows + thread, channel = vector * kVector;
  if (vector >= plan.split.vectors || index >= plan.p.sets * plan.tiles_per_set) return;

  Packed<T, kVector> taps[kTaps], bias;
  const Tile<T, kStride, kTransposed, kLabelled> tile(plan, index, channel, [&](const auto& at) {
    LoadWeights<T>(plan, at.set, channel, taps);
    bias = LoadBias<T, kVector>(plan.p, plan.b, at.set, at.image, channel);
  });
  float weights[kTaps][kVector], sums[kTilePixels][kVector];
  Widen(taps, weights);
  Fill(bias, sums);
  tile.template ForEachMatch<false>([&](int i, int tap, int c, float value) {
    sums[i][c] = fmaf(value, weights[tap][c], sums[i][c]);
  });
  FinishPixels<T>(
      plan.p, plan.b, plan.g, tile.set, tile.image, tile.first, tile.stored, tile.live,
      [&](auto* base, int i) { return tile.Pixel(base, i); }, sums);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks =
      CeilDiv(plan.p.sets * plan.tiles_per_set, plan.split.rows) * plan.split.slices;
  return WithShape(
      plan, plan.g.transposed, [&](auto zero, auto stride, auto labelled, auto transposed) {
        return Enqueue(GatherKernel<decltype(zero), stride.value, labelled.value, transposed.value>,
                       blocks, plan.split.threads(), 0, stream, plan);
      });
}

}  // namespace rrconv::small
