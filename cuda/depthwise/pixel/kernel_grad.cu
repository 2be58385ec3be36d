// The pixel family's kernel gradient. A block takes one channel and one pass, over many tiles.
// After each chunk a warp adds up its lanes, into sums of its own in shared memory.
#include "cuda/depthwise/pixel/window.cuh"

namespace rrconv::pixel {
namespace {

// Returns the warp's total of sums[lane / (32 / N)]. At each step a lane keeps one half of its
// values and hands its partner the other, so N totals take little more than N shuffles.
template <int N, int kDistance = 16, typename A>
__device__ __forceinline__ A SumOverLanes(A* sums) {
  if constexpr (kDistance == 0) {
    return sums[0];
  } else if constexpr (N == 1) {
    sums[0] += __shfl_xor_sync(kAllLanes, sums[0], kDistance);
    return SumOverLanes<1, kDistance / 2>(sums);
  } else {
    const bool upper = threadIdx.x & kDistance;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const A low = sums[i], high = sums[i + N / 2];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kDistance);
    }
    return SumOverLanes<N / 2, kDistance / 2>(sums);
  }
}

template <int N, typename A>
__device__ __forceinline__ void AddToTotals(A* sums, A* totals) {
  const A total = SumOverLanes<N>(sums);
  const int lane = threadIdx.x % 32;
  if (lane % (32 / N) == 0) totals[lane / (32 / N)] += total;
}

// Without kCompares, every pixel of the warp must be live.
template <bool kCompares, typename A, typename L>
__device__ __forceinline__ void AddProducts(const Plan& plan, const Pass& pass, const Run<L>& run,
                                            const A (&dy)[kRun], A* totals) {
  ForEachChunk<A, kCompares, L>(plan, pass, [&](const auto& chunk, int first, int taps) {
    A sums[kChunk] = {};
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      if (k == taps) break;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (chunk.Counts(run, i, k)) sums[k] = fma(chunk.values[i + k], dy[i], sums[k]);
      }
    }
    if (taps <= kQuad) {
      AddToTotals<kQuad>(sums, totals + first);
    } else {
      AddToTotals<kChunk>(sums, totals + first);
    }
  });
}

// Gives the pixels that are not live a label that is nowhere in the halo, so that they match
// nothing. The whole block must call this.
template <typename L>
__device__ __forceinline__ void SilenceDeadPixels(const Plan& plan, const Pass& pass, Run<L>& run) {
  const auto in_halo = [&](L label) {
    bool found = false;
    ForEachPlace(plan, pass, [&](int, int, int place) {
      found |= Shared<L>(plan.labels_offset)[place] == label;
    });
    return found;
  };
  L unused = INT32_MAX;
  while (__syncthreads_or(in_halo(unused))) --unused;
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.labels[i] = run.live >> i & 1 ? run.labels[i] : unused;
}

template <typename T, typename L>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(sizeof(T), sizeof(L)))
    KernelGradKernel(const __grid_constant__ Plan plan) {
  using A = Accumulator<T>;
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  int set = blockIdx.x;
  const int channel = plan.channels.DivMod(set), pass_index = plan.passes.DivMod(set);
  const int split = plan.splits.DivMod(set);

  const int weights = plan.down.most_taps * plan.weight_pitch;
  A* totals = Shared<A>(plan.weights_offset);
  for (int i = threadIdx.x; i < kWarps * weights; i += kThreads) totals[i] = 0;

#pragma unroll 1
  for (int index = split; index < plan.tiles_per_set; index += plan.splits) {
    const PixelTile tile = PixelTile::At(plan, set * plan.tiles_per_set + index);
    const Pass pass = Pass::At(plan, tile, pass_index);
    if (pass.empty()) continue;
    Run<L> run(plan, tile);
    const T* own = static_cast<const T*>(dst.values) +
                   (dst.first_value(set, tile.image) + run.first) * plan.channels + channel;
    A dy[kRun];
    run.Read(own, plan.channels * sizeof(T), run.inside, dy);
    __syncthreads();  // the last halo is used up
    const bool all_inside = tile.grid.Inside(dst, kTileHeight - 1, kTileWidth - 1);
    const bool may_differ = LoadHalo<T>(plan, tile, pass, run, channel, false, !all_inside);
    AwaitCopies();
    run.FindLive(p);
    if (__syncthreads_or(run.live != kWholeRun)) SilenceDeadPixels(plan, pass, run);
    if (!__any_sync(kAllLanes, run.live)) continue;
    A* warp_totals = totals + threadIdx.x / 32 * weights;
    if (may_differ && !SeesOneLabel(plan, pass, run)) {
      AddProducts<true>(plan, pass, run, dy, warp_totals);
    } else {
      AddProducts<false>(plan, pass, run, dy, warp_totals);
    }
  }

  __syncthreads();
  const Pass pass = Pass::At(plan, PixelTile::At(plan, 0), pass_index);
  A* partials =
      static_cast<A*>(plan.b.scratch) + (int64_t{set} * plan.splits + split) * p.kernel_size();
  for (int i = threadIdx.x; i < pass.rows.count * pass.columns.count; i += kThreads) {
    const int row = i / pass.columns.count, column = i % pass.columns.count;
    A sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      sum += totals[warp * weights + row * plan.weight_pitch + column];
    }
    partials[pass.Weight(p, row, column, channel)] = sum;
  }
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks = int64_t{plan.p.sets} * plan.splits * plan.passes * plan.channels;
  return EnqueueTiles(plan, blocks, stream, [](auto value, auto label) {
    return KernelGradKernel<decltype(value), decltype(label)>;
  });
}

}  // namespace rrconv::pixel
