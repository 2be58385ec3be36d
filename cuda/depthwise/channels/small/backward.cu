// The small family's kernel gradient, alone or in one pass with the input gradient.
#include "cuda/common/block_sum.cuh"
#include "cuda/depthwise/channels/small/tile.cuh"

namespace rrconv::small {
namespace {

template <typename T, int kWindow, int kStride, int kLabels, bool kInputGrad>
__global__ void __launch_bounds__(kThreads, BackwardBlocksPerSm(sizeof(T), kWindow, kStride))
    BackwardKernel(const __grid_constant__ Plan plan) {
  using Vector = Packed<T, kVector>;
  using InputTile = HaloTile<T, kWindow, kStride, true, kLabels>;
  constexpr int kTaps = kWindow * kWindow;
  const Problem& p = plan.p;
  int block = blockIdx.x, thread = threadIdx.x;
  const int slice = plan.split.slices.DivMod(block);
  const int vector = slice * plan.split.lanes + plan.split.lanes.DivMod(thread);
  const int split = plan.splits.DivMod(block), set = block, channel = vector * kVector;

  float sums[kTaps][kVector] = {};
  if (vector < plan.split.vectors) {
    float weights[kTaps][kVector];
    if (kInputGrad) {
      Vector taps[kTaps];
      LoadWeights<T>(plan, set, channel, taps);
      Widen(taps, weights);
    }
    for (int index = split * plan.split.rows + thread; index < plan.tiles_per_set;
         index += plan.splits * plan.split.rows) {
      const TilePosition<T> position(plan, set * plan.tiles_per_set + index, channel);
      if (InputTile::Idle(plan, position)) {
        if (kInputGrad) position.Clear(plan);
        continue;
      }
      Vector packed[kTileHeight][kTileWidth];
      const InputTile tile(plan, position, channel, [&](const auto& at) {
        const Side& in = plan.g.dst;
        const T* x = static_cast<const T*>(in.values) + in.first_value(set, at.image) * p.groups;
        LoadClamped<InputTile::kOrdered>(x + channel, p.groups * sizeof(T), in, at.top, at.left,
                                         packed);
      });
      if (InputTile::kOrdered) __syncwarp(__activemask());  // the fence that holds the loads
      float inputs[kTileHeight][kTileWidth][kVector], dx[kTilePixels][kVector] = {};
#pragma unroll
      for (int y = 0; y < kTileHeight; ++y) Widen(packed[y], inputs[y]);
      tile.template ForEachMatch<true>([&](int i, int tap, int c, float dy) {
        sums[tap][c] = fmaf(dy, inputs[i / kTileWidth][i % kTileWidth][c], sums[tap][c]);
        if (kInputGrad) dx[i][c] = fmaf(dy, weights[tap][c], dx[i][c]);
      });
      if (!kInputGrad) continue;
      T* result = static_cast<T*>(plan.b.dx) +
                  (int64_t{set} * p.images + tile.image) * p.in_pixels() * p.groups + tile.first;
#pragma unroll
      for (int i = 0; i < kTilePixels; ++i) {
        Vector::Round(dx[i]).StoreIf(TestBit(tile.stored, i), tile.Pixel(result, i));
      }
    }
  }
  float* partials =
      static_cast<float*>(plan.b.scratch) + (int64_t{set} * plan.splits + split) * p.kernel_size();
  StoreBlockSums<kThreads>(plan.split, slice, sums, [](int tap) { return tap; }, partials);
}

}  // namespace

cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks = int64_t{plan.p.sets} * plan.splits * plan.split.slices;
  const bool fused = plan.p.direction == Direction::kBackward;
  return WithShape<4>(
      plan, fused, [&](auto zero, auto window, auto stride, auto labels, auto input_grad) {
        constexpr bool kFused = input_grad.value && window.value == 3;
        return Enqueue(
            BackwardKernel<decltype(zero), window.value, stride.value, labels.value, kFused>,
            blocks, plan.split.threads(), 0, stream, plan);
      });
}

}  // namespace rrconv::small
