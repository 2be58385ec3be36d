// The kernel of the forward pass and the input gradient. Each type compiles it in a file of its
// own, and so do the kernels that divide.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/pool.cuh"
#include "cuda/grouped/gemm/results.cuh"
#include "cuda/grouped/gemm/stages.cuh"
#include "cuda/grouped/gemm/store.cuh"

namespace rrconv::gemm {

template <typename T, bool kTensorCores, bool kDivides, int kSupergroups, int kFragments>
__global__ void __launch_bounds__(kThreads, GatherShape{kSupergroups, kFragments}.BlocksPerSm(
                                                sizeof(T), kTensorCores, kHasWgmma && !kDivides))
    GatherKernel(const __grid_constant__ GatherArgs args) {
  constexpr GatherShape kShape = {kSupergroups, kFragments};
  constexpr int kAll = kSupergroups * kFragments,
                kRowVectors = kShape.columns() * sizeof(T) / kVectorBytes;
  constexpr bool kFloats = !std::is_same_v<T, int8_t>, kSplits = kShape.Splits() && !kDivides;
  const Problem& p = args.p;
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const CoordLoader<4> slot_coords(args.slot_coords, t.slots());
  const CoordLoader<2> row_coords(args.row_coords, kGatherRows);
  const CoordLoader<1> pool_window_coords(args.pool_window_coords, plan.pool_windows);

  const Split split(plan, kSplits);
  int set = split.piece;
  const int slice_number = plan.slices.DivMod(set),
            first_patch = plan.tiles.DivMod(set) * t.tile_patches;
  const Slice slice(plan, kShape, set, slice_number);
  const ThreadBias<kAll> bias(args, slice,
                              kFloats && !kDivides && !p.given_factors() && split.number == 0);
  Patch* patches = Shared<Patch>(plan.shared.patches);
  const WorkList list(args.masks, t, slice.mask_set);
  const bool idle = first_patch >= list.busy;
#pragma unroll 1
  for (int i = threadIdx.x; i < t.tile_patches; i += kThreads) {
    patches[i] = FindPatch(t, list.order, first_patch + i, t.set_patches, slice.stride_phase);
  }
  ClearZeros();
  PixelRef *rows = Shared<PixelRef>(plan.shared.rows),
           *pool_windows = Shared<PixelRef>(plan.shared.pool_windows);
  const auto find_rows = [&] {
    row_coords.Find(rows, patches, &Patch::dst, Grid::Destination(t, 1));
  };
  __syncthreads();
  if (idle) {
    if (split.number > 0) return;
    find_rows();
    __syncthreads();
    return StoreRows<T, kRowVectors, kGatherRows, true>(args, slice, rows);
  }

  StageLoader<T> loader(args, slice, kSupergroups);
  loader.BeginChunk(split.chunk, slot_coords);
  LoadRun<1>(args.k_offsets, 2 * plan.steps * sizeof(KOffset), plan.shared.k_offsets);
  loader.Load(split.chunk, split.part, plan.shared.stages);
  find_rows();
  if (!kDivides && p.pooled()) {
    pool_window_coords.Find(pool_windows, patches, &Patch::pooled, Grid::Pooled(p.pooling));
  }
  const bool is_ordinary = !kFloats && slice.HasOrdinaryScales(args);
  Sums<T, kAll> sums;
  bias.Fill(sums);
  AddStages<kTensorCores, kSupergroups>(args, loader, split, sums);
  __syncthreads();
  if constexpr (kSplits) {
    if (plan.splits > 1) {
      const Split own(plan, true);
      if (!JoinSplits<kThreads>(args, own.piece, own.number, plan.splits, sums.values)) return;
    }
  }
  if constexpr (kFloats) {
    if (!kDivides && args.pools_sums) {
      StageMaxima(args, sums);
      __syncthreads();
      return StoreRows<T, kRowVectors, kGatherRows / 4>(args, slice, pool_windows,
                                                        plan.pool_windows);
    }
    StageResults<kDivides>(args, slice, sums);
    if (p.has_pad_label) {
      ZeroPadded<T, kAll>(
          plan, Shared<uint32_t>(loader.BitsOffset(Split(plan, kSplits).LastChunk(plan))));
    }
  } else {
    StageQuantized(args, slice, is_ordinary, sums);
  }
  __syncthreads();
  if constexpr (kFloats) {
    if (!kDivides && p.pooled()) return StorePooled<T>(args, slice);
  }
  StoreRows<T, kRowVectors, kGatherRows>(args, slice, rows);
}

template <typename T, bool kTensorCores, bool kDivides>
cudaError_t LaunchGather(const GatherArgs& args, cudaStream_t stream) {
  const GatherPlan& plan = args.plan;
  return WithIndex(kGatherShapes, plan.shape, [&](auto index) {
    constexpr GatherShape kShape = kGatherShapes[index];
    if constexpr (kShape.Suits(sizeof(T), kTensorCores) && (!kDivides || kShape.Divides())) {
      const auto kernel =
          GatherKernel<T, kTensorCores, kDivides, kShape.supergroups, kShape.fragments>;
      return Enqueue(kernel, plan.pieces(args.p) * plan.splits, kThreads, plan.shared.size, stream,
                     args);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace rrconv::gemm
