// The stem family's forward pass through a maximum. Rounding and ReLU commute with it, so they wait
// until a quarter of the sums is left.
//
// On an H100 reading the box and the weights limits it: the L1 pipe is 87% busy.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/grouped/stem/product.cuh"

namespace rrconv::stem {
namespace {

// The epilogue's view of the maxima: pair i is word i / 2 of the quad in half i % 2.
template <typename T>
struct Outputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr bool kAddsBias = false, kAddsResidual = false, kReluLast = true;

  Channels<T> (&results)[2];

  __device__ __forceinline__ void Store(int i, const Vector& pair) const {
    results[i % 2].words[i / 2] = pair.words[0];
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    MaximaKernel(const __grid_constant__ ForwardPlan plan) {
  const Problem& p = plan.p;
  const QuadTile tile(plan);
  LoadWeights<T>(plan, tile.set);
  ListTaps(plan);
  LoadBox<false>(plan, tile);
  __syncthreads();

  const Epilogue epilogue = {p.activation == Activation::kRelu ? Activation::kRelu
                                                               : Activation::kNone};
  const int image_top = (tile.set * p.images + tile.image) * plan.quads_down;
  bool has_nan = false;
  for (int first = threadIdx.x / 32 * kItemQuads; first < plan.half_quads();
       first += kWarps * kItemQuads) {
    const Quads quads(plan, tile, first + threadIdx.x % 32 / 4);
#pragma unroll 1
    for (int slice = 0; slice < plan.slices; ++slice) {
      const int channel = slice * kSliceChannels + threadIdx.x % 4 * kThreadChannels;
      Sums sums;
      auto& pairs = reinterpret_cast<float (&)[32][2]>(sums);
      ForEachBias<T>(plan, tile, channel, p.has_bias,
                     [&](int i, int c, float bias) { pairs[i][c] = bias; });
      // Apart from the loop, the first step reads the bias where it lies, and saves copying it.
      AddSteps<T, false>(plan, quads, slice, {0, 1}, {}, sums);
      if (plan.steps > 1) AddSteps<T, false>(plan, quads, slice, {1, plan.steps}, {}, sums);
      float maxima[8][2];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const auto at = [&](int position) { return sums[position][i / 4][i % 4]; };
        maxima[i / 2][i % 2] = MaxOrNan(MaxOrNan(at(0), at(1)), MaxOrNan(at(2), at(3)));
      }
      Channels<T> results[2];
      has_nan |= Finish(epilogue, Outputs<T>{{}, results}, maxima);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int quad = (image_top + quads.y[h]) * plan.quads_across + quads.x;
        T* address = Advance(static_cast<T*>(plan.b.y) + channel, quad, 2 * p.out_per_group);
        results[h].StoreIf(quads.exist[h] && channel < p.out_per_group, address);
      }
      __syncwarp();  // The next slice's `mma` needs the whole warp.
    }
  }
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchMaxima(const ForwardPlan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream,
                       [](auto zero) { return MaximaKernel<decltype(zero)>; });
}

}  // namespace rrconv::stem
