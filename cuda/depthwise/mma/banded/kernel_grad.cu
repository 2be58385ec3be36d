// The banded family's kernel gradient. The filter is a tile of the cotangent; the sums are taps.
#include "cuda/common/report_nan.cuh"
#include "cuda/depthwise/mma/banded/product.cuh"

namespace rrconv::banded {
namespace {

template <typename T, int kBands>
__device__ __forceinline__ void AddTile(const Block& block, const Operands<kBands>& operands,
                                        int channel, int labels, Sums<kBands>& sums) {
  const int lane = threadIdx.x % 32;
  uint32_t* filter = block.Filter(channel);
  uint32_t column[kBandRows];
#pragma unroll
  for (int pair = 0; pair < kBandRows; ++pair) column[pair] = filter[FilterPair(pair) + lane];
#pragma unroll 1
  for (const LabelRecord* label = block.Records(); label < block.Records() + labels; ++label) {
    const uint32_t rows = label->dst[lane];
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < kBandRows; ++pair) {
      filter[FilterPair(pair) + lane] = column[pair] & PairMasks(rows, 2 * pair);
    }
    __syncwarp();
    AddProduct<T>(operands, *label, sums);
  }
}

// Adds the sums that lie in the planes' memory, row by row, to the block's partial sums.
template <typename T>
__device__ __forceinline__ void StoreRun(const Plan& plan, const Block& block, bool first_run) {
  const Problem& p = plan.p;
  const int channel = threadIdx.x % kWarps;
  if (block.first_channel + channel >= p.groups) return;
  const float* sums = reinterpret_cast<const float*>(block.PlaneWords(channel)) + plan.shift;
  const int64_t first = (int64_t{block.set} * plan.splits + block.split) * p.kernel_size() +
                        block.first_channel + channel;
  bool has_nan = false;
  for (int column = threadIdx.x / kWarps; column < p.width.taps; column += kThreads / kWarps) {
#pragma unroll 4
    for (int row = 0; row < p.height.taps; ++row) {
      const int64_t at = first + (row * p.width.taps + column) * p.groups;
      const float sum = sums[row * kTileWidth + column];
      has_nan |= isnan(sum);
      if (plan.direct) {
        StoreGradient<T>(plan.b.dkernel, at, sum, p.wide_gradients);
      } else {
        plan.partials[at] = sum + (first_run ? 0.f : plan.partials[at]);
      }
    }
  }
  if (has_nan) ReportNan(plan.b);
}

template <typename T, int kBands>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    KernelGradKernel(const __grid_constant__ Plan plan) {
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const bool works = block.Start();
  if (!works && plan.direct) return;
  const int channel = threadIdx.x / 32;
  const bool has_channel = block.first_channel + channel < plan.p.groups;

#pragma unroll 1
  for (int run = block.FirstTile(0); run < block.FirstTile(1); run += kTilesPerRun) {
    const int end = works ? min(block.FirstTile(1), run + kTilesPerRun) : run;
    Sums<kBands> sums = {};
    block.ForEachTile(run, end, [&](int index, int labels) {
      const OutputTile tile = block.TileAt(index);
      block.LoadTile<kBands == 1 ? 5 : 3, T>(tile, labels);
      block.Load<4 / kBands>(block.TileOf(static_cast<const T*>(dst.values), dst.value_steps, tile),
                             [&](int channel, int pair, int column) {
                               return block.Filter(channel) + FilterPair(pair) + column;
                             });
      __syncthreads();
      if (has_channel)
        AddTile<T, kBands>(block, {plan, block, index, channel}, channel, labels, sums);
      __syncthreads();
    });

    if (has_channel) {
      ForEachSum<kBands>([&](int band, int group, int i) {
        const SumPosition at(kBands, band, group, i);
        block.PlaneWords(channel)[at.row * kTileWidth + at.column] =
            __float_as_uint(sums[band][group][i]);
      });
    }
    __syncthreads();
    StoreRun<T>(plan, block, run == block.FirstTile(0));
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream, [&](auto zero) {
    using T = decltype(zero);
    return plan.bands == 1 ? KernelGradKernel<T, 1> : KernelGradKernel<T, 2>;
  });
}

}  // namespace rrconv::banded
