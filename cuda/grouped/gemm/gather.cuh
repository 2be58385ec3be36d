// The kernel of the forward pass and the input gradient. Each type compiles it in a file of its
// own.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/pool.cuh"
#include "cuda/grouped/gemm/results.cuh"
#include "cuda/grouped/gemm/stages.cuh"
#include "cuda/grouped/gemm/store.cuh"

namespace rrconv::gemm {

template <typename T, bool kTensorCores, int kBundles, int kFragments>
__global__ void __launch_bounds__(
    kThreads, GatherShape{kBundles, kFragments}.Residency(sizeof(T), kTensorCores, kHasWarpgroups))
    GatherKernel(const __grid_constant__ GatherArgs args) {
  constexpr GatherShape kShape = {kBundles, kFragments};
  constexpr int kAll = kBundles * kFragments, kRowUnits = kShape.columns() * sizeof(T) / kUnitBytes;
  constexpr bool kFloats = !std::is_same_v<T, int8_t>;
  const Problem& p = args.p;
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const ChartShare<4> slot_chart(args.slot_chart, t.slots());
  const ChartShare<2> row_chart(args.row_chart, kGatherRows);
  const ChartShare<1> cell_chart(args.cell_chart, plan.cells);

  int set = blockIdx.x;
  const int slice_number = plan.slices.Peel(set),
            first_patch = plan.tiles.Peel(set) * t.tile_patches;
  const Slice slice(plan, kShape, set, slice_number);
  const ThreadBias<kAll> bias(args, slice);
  Patch* patches = Shared<Patch>(plan.shared.patches);
  const bool idle = p.has_pad_label && first_patch >= __ldg(args.survey.busy + set);
#pragma unroll 1
  for (int i = threadIdx.x; i < t.tile_patches; i += kThreads) {
    const int* order = p.has_pad_label ? args.survey.order + int64_t{set} * t.set_patches : nullptr;
    patches[i] = FindPatch(t, order, first_patch + i, t.set_patches);
  }
  ClearZeros();
  Place *rows = Shared<Place>(plan.shared.rows), *cells = Shared<Place>(plan.shared.cells);
  const auto find_rows = [&] {
    row_chart.Find(rows, patches, &Patch::dst, Grid::Destination(t, 1));
  };
  __syncthreads();
  if (idle) {
    find_rows();
    __syncthreads();
    return StoreRows<T, kRowUnits, kGatherRows, true>(args, slice, rows);
  }

  StageLoader<T> loader(args, slice, kBundles);
  loader.BeginChunk(0, slot_chart);
  LoadRun<1>(args.terms, 2 * plan.steps * sizeof(Term), plan.shared.terms);
  loader.Load(0, 0, plan.shared.stages);
  find_rows();
  if (p.pooled()) {
    cell_chart.Find(cells, patches, &Patch::pooled, Grid::Pooled(p.pooling));
  }
  Sums<T, kAll> sums;
  bias.Fill(sums);
  AddStages<kTensorCores, kBundles>(args, loader, sums);
  __syncthreads();
  if constexpr (kFloats) {
    if (args.pools_sums) {
      StageMaxima(args, slice, sums);
      __syncthreads();
      return StoreRows<T, kRowUnits, kGatherRows / 4>(args, slice, cells, plan.cells);
    }
  }
  StageResults(args, slice, sums);
  if constexpr (kFloats) {
    if (p.has_pad_label) {
      ZeroPadded<T, kAll>(plan, Shared<uint32_t>(loader.BitsOffset(t.chunks - 1)));
    }
  }
  __syncthreads();
  if constexpr (kFloats) {
    if (p.pooled()) return StorePooled<T>(args, slice);
  }
  StoreRows<T, kRowUnits, kGatherRows>(args, slice, rows);
}

template <typename T, bool kTensorCores>
cudaError_t LaunchGather(const GatherArgs& args, cudaStream_t stream) {
  const GatherPlan& plan = args.plan;
  return WithConstant<0, 1, 2, 3, 4, 5, 6>(IndexOf(kGatherShapes, plan.shape), [&](auto index) {
    constexpr GatherShape kShape = kGatherShapes[index];
    if constexpr (kShape.Suits(sizeof(T), kTensorCores)) {
      const auto kernel = GatherKernel<T, kTensorCores, kShape.bundles, kShape.fragments>;
      RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              kPortableSharedBytes));
      return Enqueue(kernel, int64_t{args.p.sets} * plan.tiles * plan.slices, kThreads,
                     plan.shared.size, stream, args);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace rrconv::gemm
