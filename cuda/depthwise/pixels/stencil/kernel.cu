// The stencil family's kernel, for all directions.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/depthwise/pixels/stencil/gather.cuh"
#include "cuda/depthwise/pixels/stencil/kernel_grad.cuh"
#include "cuda/depthwise/pixels/stencil/load.cuh"
#include "cuda/depthwise/pixels/stencil/store.cuh"

namespace rrconv::stencil {
namespace {

template <typename S, bool kGathers, bool kSums>
__global__ void __launch_bounds__(S::kMostThreads, 1)
    TileKernel(const __grid_constant__ Plan plan) {
  using A = typename S::A;
  const Problem& p = plan.p;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  int split = blockIdx.x;
  const int set = plan.sets.DivMod(split);
  ClearUnlessLabelled(plan);
  // The zeros in the padding add nothing to a sum with finite weights. As a bool, this would take
  // a predicate register from `AddMatches`.
  int effort_at_border = kGathers && LoadWeights<S>(plan, set) ? kAdd : kCompare;
  asm volatile("" : "+r"(effort_at_border));
  const bool divides = !kSums && p.normalize != Normalize::kNone;
  if (divides) PrepareDivisors<S>(plan);
  A sums[S::kRowTaps] = {};
#pragma unroll 1
  for (int index = split; index < plan.work_per_set; index += plan.splits) {
    const Tile tile(plan, set, index, warp);
    const Loader<S, kSums> loader(plan, tile);
    loader.Load();
    if (tile.z >= plan.g.dst.depth) continue;
    const Borders<S> borders(plan, tile);
    int label;
    const bool has_one_label = loader.HasOnly(label), is_dead = has_one_label && IsPad(p, label);
    const bool is_cut = kSums && tile.x + kTileColumns > plan.g.dst.width;
    const bool is_whole = has_one_label && borders.AllExist(plan);
    const bool is_plain = kSums ? is_whole && !is_cut : has_one_label;
    // Without labels, the tile still has those of the last one that was cut.
    if (!is_plain && (is_cut || p.has_pad_label || (kSums && !p.labelled())))
      SilenceDeadPixels<S>(plan, tile);
    if (kSums && !is_dead) {
      is_plain ? AddRuns<S, false>(plan, tile, borders, sums)
               : AddRuns<S, true>(plan, tile, borders, sums);
    }
    if (!kGathers || (kSums && plan.g.result == nullptr)) continue;
    const int effort = is_dead         ? kFill
                       : is_whole      ? kAdd
                       : has_one_label ? effort_at_border
                                       : kCompare;
    GatherTile(plan, tile, borders, effort, is_dead || is_whole ? kFill : kCompare, 1 + divides);
    if (!plan.tile_has_quads || !(plan.stores_sums || plan.stores_quads)) {
      StoreElements<S>(plan, tile);
    } else {
      plan.stores_sums ? StoreSums<S::kWords, Quad<float>>(plan, tile)
                       : StoreQuads<S::kWords>(plan, tile);
    }
  }
  if constexpr (kSums) {
    const int64_t part = (int64_t{set} * plan.splits + split) * plan.warps + warp;
    StoreTapSums<S>(plan, sums, static_cast<A*>(plan.b.scratch) + part * p.kernel_size());
  }
}

}  // namespace

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  return WithIndex(kShapes, plan.shape, [&](auto index) {
    constexpr Shape kShape = kShapes[index];
    using S = Sizes<kShape.channels, kShape.width, kShape.sum_bytes>;
    auto kernel =
        plan.p.sums_over_batch() ? TileKernel<S, false, true> : TileKernel<S, true, false>;
    if constexpr (kShape.has_fused_backward()) {
      if (plan.p.direction == Direction::kBackward) kernel = TileKernel<S, true, true>;
    }
    return Enqueue(kernel, int64_t{plan.splits} * plan.p.sets, 32 * plan.warps, plan.shared_bytes,
                   stream, plan);
  });
}

}  // namespace rrconv::stencil
