// The pixel family's kernel, for all directions. Half values are float32 in shared memory, so one
// kernel serves all three types.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/depthwise/pixels/pixel/halo.cuh"
#include "cuda/depthwise/pixels/pixel/window.cuh"

namespace rrconv::pixel {

// Fills shared memory for a pass, and returns whether the halo has labels. The padding gets the
// label `blank`, which this changes until no pixel of the tile has it. A call without labels gets
// them only where something must not count. The whole block must call this.
template <Mode kMode, typename A, typename L>
__device__ __forceinline__ bool LoadPass(const Plan& plan, const PixelTile& tile, const Pass& pass,
                                         const Run<L>& run, bool is_first, int& blank) {
  const Grid grid = pass.grid(plan);
  const bool has_padding = !grid.AllInside();
  const bool has_labels =
      plan.p.labelled() || has_padding || (SumsTaps(kMode) && !tile.grid(plan).AllInside());
  const bool scales = kMode >= Mode::kBackward && plan.p.given_factors();
  // One loop, so that the code for a copy of values exists once.
  const int copies = !SumsTaps(kMode) ? 1 : 2 + scales + (kMode == Mode::kQuotientBackward);
#pragma unroll 1
  for (int i = SumsTaps(kMode) && !is_first; i < copies; ++i) {
    const bool is_own = SumsTaps(kMode) && i == 0;
    const Copy& copy = is_own   ? plan.own
                       : i < 2  ? plan.values
                       : i == 2 ? plan.factors
                                : plan.quotients;
    const Grid from = {plan, is_own ? plan.tile : plan.halo, is_own ? plan.g.dst : plan.g.src,
                       is_own ? tile.corner : pass.source};
    StartCopy<A>(copy, tile, from, /*has_copies=*/!is_own);
  }
  while (true) {
    if (has_labels) StartCopy<L>(plan.labels, tile, grid, /*has_copies=*/true, blank);
    AwaitCopies();
    if (!__syncthreads_or(has_padding && run.Has(blank))) break;
    blank = NextCandidate(blank);
  }
  if (scales) {
    ScaleHalo<kMode == Mode::kQuotientBackward, A>(plan);
    __syncthreads();
  }
  return has_labels;
}

template <Mode kMode, typename A, typename L>
__device__ __forceinline__ void ComputeTile(const Plan& plan, const PixelTile& tile) {
  const Problem& p = plan.p;
  const Seat seat(plan);
  Run<L> run(plan, tile, seat);
  RunValues<A> mine;
  int blank = INT32_MIN;
  bool is_first = true;
#pragma unroll 1
  for (int index = 0; index < plan.passes; ++index) {
    const Pass pass = Pass::At(plan, tile.corner, index);
    if (pass.source.z < 0) continue;
    if (!is_first) __syncthreads();  // the last halo is used up
    const bool has_labels = LoadPass<kMode, A>(plan, tile, pass, run, is_first, blank);
    if (is_first) run.FindLive(p);
    is_first = false;
    if (!__any_sync(kAllLanes, run.live)) continue;
    if constexpr (SumsTaps(kMode)) {
      if (__any_sync(kAllLanes, run.live != kWholeRun)) SilenceDeadPixels(plan, seat, run);
#pragma unroll
      for (int i = 0; i < kRun; i += kQuad) {
        ReadQuad(Shared<A>(plan.own.offset) + seat.OwnPlace(plan.tile) + i, mine.own + i);
      }
    }
    if (has_labels && !SeesOneLabel(plan, seat, pass, run)) {
      AddPass<kMode, true>(plan, seat, pass, index, run, mine);
    } else {
      AddPass<kMode, false>(plan, seat, pass, index, run, mine);
    }
  }
  if (kMode == Mode::kKernelGrad || plan.g.result == nullptr) return;
  if (kMode != Mode::kNormalizedGather && plan.stores_sums) {
    return StoreSums(plan, tile, seat, mine.sums);
  }

  if (!SumsTaps(kMode)) __syncthreads();  // the results take the halo's place
  A* results = Shared<A>(plan.results_offset) + seat.OwnPlace(plan.tile);
#pragma unroll
  for (int i = 0; i < kRun; i += kQuad) {
    WriteQuad(mine.sums + i, results + i);
    if constexpr (kMode == Mode::kNormalizedGather) {
      WriteQuad(mine.divisors + i, results + plan.channels * plan.tile.size + i);
    }
  }
  __syncthreads();
  StoreResults<kMode, A, L>(plan, tile);
}

// Adds up the warps of each channel, in order.
template <typename A>
__device__ __forceinline__ void StoreTotals(const Plan& plan, int first_channel, A* partials) {
  const A* totals = Shared<A>(plan.totals_offset);
  ForEachWeight(plan, first_channel, [&](int place, int plane, int at) {
    A sum = 0;
#pragma unroll 1
    for (int warp = plane; warp < plan.warps; warp += plan.channels) {
      sum += totals[warp * plan.passes * plan.pass_weights + place];
    }
    partials[at] = sum;
  });
}

template <Mode kMode, typename A, typename L>
__global__ void __launch_bounds__(32 * ResidentWarps(kMode, sizeof(A) == 8 || sizeof(L) == 8), 1)
    TileKernel(const __grid_constant__ Plan plan) {
  int split = blockIdx.x;
  const int first_channel = plan.slices.DivMod(split) * plan.channels,
            set = plan.sets.DivMod(split);
  if (kMode != Mode::kKernelGrad) LoadWeights<A>(plan, set, first_channel);
  if constexpr (SumsTaps(kMode)) {
#pragma unroll 1
    for (int i = threadIdx.x; i < plan.warps * plan.passes * plan.pass_weights; i += blockDim.x) {
      Shared<A>(plan.totals_offset)[i] = 0;
    }
  }
#pragma unroll 1
  for (int index = split; index < plan.tiles_per_set; index += plan.splits) {
    ComputeTile<kMode, A, L>(plan, PixelTile(plan, set, first_channel, index));
    __syncthreads();
  }
  AwaitCopies();  // those of the weights, if no pass had a source
  if constexpr (SumsTaps(kMode)) {
    A* partials = static_cast<A*>(plan.b.scratch);
    StoreTotals(plan, first_channel,
                partials + (int64_t{set} * plan.splits + split) * plan.p.kernel_size());
  }
}

// The plan's mode is one of kModes.
template <Mode... kModes>
cudaError_t EnqueueTiles(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  return WithConstant<int(kModes)...>(int(plan.mode), [&](auto mode) {
    constexpr Mode kMode = Mode(mode.value);
    const bool wide_labels = p.labels == LabelType::kInt64;
    const auto kernel =
        p.type == ValueType::kF64
            ? (wide_labels ? TileKernel<kMode, double, int64_t>
                           : TileKernel<kMode, double, int32_t>)
            : (wide_labels ? TileKernel<kMode, float, int64_t> : TileKernel<kMode, float, int32_t>);
    return Enqueue(kernel, int64_t{plan.splits} * p.sets * plan.slices, 32 * plan.warps,
                   plan.shared_bytes, stream, plan);
  });
}

}  // namespace rrconv::pixel
