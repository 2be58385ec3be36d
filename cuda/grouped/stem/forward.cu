// The stem family's forward pass, with any epilogue.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/grouped/pooling.cuh"
#include "cuda/grouped/stem/product.cuh"

namespace rrconv::stem {
namespace {

// Reads what an array holds for each of the thread's pixels, as [position][half]. A pixel past the
// image's edge gets the nearest one's.
template <typename V>
__device__ __forceinline__ void ReadPixels(const ForwardPlan& plan, const QuadTile& tile,
                                           const Quads& quads, const Operand& operand,
                                           V (&values)[4][2]) {
  const Problem& p = plan.p;
  const V* image =
      static_cast<const V*>(operand.data) + operand.steps(tile.set, tile.image) * p.out_pixels();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int y = Min(2 * quads.y[i % 2] + i / 4, p.height.out - 1);
    const int x = Min(2 * quads.x + i / 2 % 2, p.width.out - 1);
    values[i / 2][i % 2] = __ldg(image + y * p.width.out + x);
  }
}

// The epilogue's view of the sums. Its results stay in registers, to be pooled.
template <typename T>
struct Outputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr bool kAddsBias = false, kAddsResidual = false, kScales = true, kReluLast = true;

  const ForwardPlan& plan;
  const QuadTile& tile;
  const Quads& quads;
  int channel;
  uint32_t dead;  // bit 2 * position + half says that a pixel has the pad label
  Channels<T> (&results)[2][4];

  template <typename F>
  __device__ __forceinline__ void ReadFactors(const Operand& operand, F f) const {
    float factors[4][2];
    ReadPixels(plan, tile, quads, operand, factors);
#pragma unroll
    for (int i = 0; i < 64; ++i) f(i / 2, i % 2, factors[i / 16][i / 2 % 2]);
  }
  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
    ForEachBias<T>(plan, tile, channel, true, f);
  }
  __device__ __forceinline__ bool AllLive() const { return dead == 0; }
  __device__ __forceinline__ bool Live(int i) const { return !TestBit(dead, i / 8 * 2 + i % 2); }
  __device__ __forceinline__ void Store(int i, const Vector& pair) const {
    results[i % 2][i / 8].words[i / 2 % 4] = pair.words[0];
  }
};

template <typename T>
__device__ __forceinline__ void StoreQuad(const ForwardPlan& plan, const QuadTile& tile, int quad_y,
                                          int quad_x, int channel,
                                          const Channels<T> (&results)[4]) {
  const Problem& p = plan.p;
  const auto element = [&](int y, int height, int x, int width) {
    const int pixel = ((tile.set * p.images + tile.image) * height + y) * width + x;
    return int64_t{pixel} * p.out_per_group + channel;
  };
  const auto pool = [&](auto reduction) {
#pragma unroll
    for (int i = 0; i < 4; ++i) reduction.Add(results[i], i);
    const int64_t first = element(quad_y, plan.quads_down, quad_x, plan.quads_across);
    reduction.Store(p, plan.b, first * sizeof(T), sizeof(Channels<T>), sizeof(Channels<T>));
  };
  if (p.pooling.kind == Pool::kAvg) return pool(Average<T>());
  if (p.pooling.has_winners) return pool(Maximum<T, true>());
  if (p.pooled()) return pool(Maximum<T, false>());
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int y = 2 * quad_y + i / 2, x = 2 * quad_x + i % 2;
    if (y >= p.height.out || x >= p.width.out) continue;
    results[i].Store(static_cast<T*>(plan.b.y) + element(y, p.height.out, x, p.width.out));
  }
}

template <typename T, bool kLabelled>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ForwardKernel(const __grid_constant__ ForwardPlan plan) {
  const Problem& p = plan.p;
  const QuadTile tile(plan);
  LoadWeights<T>(plan, tile.set);
  ListTaps(plan);
  LoadBox<kLabelled>(plan, tile);
  __syncthreads();

  const int items = (plan.half_quads() + kItemQuads - 1) / kItemQuads * plan.slices;
  for (int item = threadIdx.x / 32; item < items; item += kWarps) {
    int run = item;
    const int slice = plan.slices.DivMod(run);
    const int channel = slice * kSliceChannels + threadIdx.x % 4 * kThreadChannels;
    const Quads quads(plan, tile, run * kItemQuads + threadIdx.x % 32 / 4);
    int labels[4][2] = {};
    uint32_t dead = 0;
    if constexpr (kLabelled) {
      ReadPixels(plan, tile, quads, {plan.b.out_regions, p.steps.out_regions}, labels);
#pragma unroll
      for (int i = 0; i < 8; ++i) dead |= uint32_t{IsPad(p, labels[i / 2][i % 2])} << i;
    }
    Sums sums;
    auto& pairs = reinterpret_cast<float (&)[32][2]>(sums);
    ForEachBias<T>(plan, tile, channel, p.has_bias && !p.given_factors(),
                   [&](int i, int c, float bias) { pairs[i][c] = bias; });
    if (!kLabelled || __any_sync(kAllLanes, dead != 0xff)) {
      AddSteps<T, kLabelled>(plan, quads, slice, {0, plan.steps}, labels, sums);
    }
    if (channel < p.out_per_group) {
      Channels<T> results[2][4];
      const Outputs<T> outputs = {{}, plan, tile, quads, channel, dead, results};
      if (Finish(Epilogue::Of(p, plan.b), outputs, pairs)) ReportNan(plan.b);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (quads.exist[h]) StoreQuad<T>(plan, tile, quads.y[h], quads.x, channel, results[h]);
      }
    }
    __syncwarp();  // The next work item's `mma` needs the whole warp.
  }
}

}  // namespace

cudaError_t LaunchForward(const ForwardPlan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream, [&](auto zero) {
    using T = decltype(zero);
    return plan.p.labelled() ? ForwardKernel<T, true> : ForwardKernel<T, false>;
  });
}

}  // namespace rrconv::stem
