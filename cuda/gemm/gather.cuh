// The kernel of the forward pass and the input gradient. Each type compiles it in a file of its
// own.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/gemm/pool.cuh"
#include "cuda/gemm/results.cuh"
#include "cuda/gemm/store.cuh"

namespace rrconv::gemm {

// Loads the stages of a block, in order.
template <typename T>
class StageLoader {
 public:
  __device__ __forceinline__ StageLoader(const GatherArgs& args, const Slice& slice, int bundles)
      : args_(args), set_(slice.set), first_bundle_(slice.run * bundles) {
    const GatherPlan& plan = args.plan;
    weights_ = args.weights + (args.p.steps.kernel(set_, 0) * plan.slices + slice.number) *
                                  plan.slice_weight_bytes();
  }

  // Chunks take turns with two copies of the rows' bits.
  __device__ __forceinline__ int BitsOffset(int chunk) const {
    return args_.plan.shared.bits + chunk % 2 * 4 * kGatherRows;
  }

  // Holds a barrier.
  template <int kAhead>
  __device__ __forceinline__ void BeginChunk(int chunk, const ChartShare<kAhead>& chart) const {
    const GatherPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const Patch* patches = Shared<Patch>(plan.shared.patches);
    if (args_.p.labelled()) {
      LoadBits(t, patches, args_.survey.bits + (int64_t{set_} * t.chunks + chunk) * t.set_rows(),
               kGatherRows, BitsOffset(chunk));
    }
    chart.Find(Shared<Place>(plan.shared.slots), patches, &Patch::src,
               Grid::Source(t, Chunk(t, chunk), args_.g.src.value_steps.per_image));
    __syncthreads();
  }

  __device__ __forceinline__ void Load(int chunk, int part, int stage) const {
    const GatherPlan& plan = args_.plan;
    const T* source = reinterpret_cast<const T*>(static_cast<const char*>(args_.g.src.values) +
                                                 set_ * args_.src_set_bytes);
    LoadRun<5>(Advance(weights_, chunk * plan.parts + part, plan.weight_bytes), plan.weight_bytes,
               stage);
    LoadUnits(plan.src,
              ThreadUnit(plan.src, first_bundle_, part * plan.src.per_bundle * kUnitBytes), source,
              Shared<Place>(plan.shared.slots), plan.tiling.slots(), stage + plan.weight_bytes);
  }

 private:
  const GatherArgs& args_;
  const int set_, first_bundle_;
  const char* weights_;
};

// Adds up all stages, of which the first is on its way.
template <bool kTensorCores, int kBundles, typename T, int kAll>
__device__ __forceinline__ void AddStages(const GatherArgs& args, const StageLoader<T>& loader,
                                          Sums<T, kAll>& sums) {
  constexpr bool kWarpgroup = kHasWarpgroups && kAll == 8;
  const GatherPlan& plan = args.plan;
  int current = plan.shared.stages, next = current + plan.shared.stage_bytes;
#pragma unroll 1
  for (int chunk = 0, part = 0; chunk < plan.tiling.chunks;) {
    AwaitCopies();
    if constexpr (kWarpgroup) PublishToProducts();
    __syncthreads();
    const uint32_t* bits = args.p.labelled() ? Shared<uint32_t>(loader.BitsOffset(chunk)) : nullptr;
    if (++part == plan.parts) part = 0, ++chunk;
    if (chunk < plan.tiling.chunks) {
      if (part == 0) loader.BeginChunk(chunk, ChartShare<1>(args.slot_chart, plan.tiling.slots()));
      loader.Load(chunk, part, next);
    }
    const ThreadRows<kTensorCores ? 4 : 8> rows(Shared<Place>(plan.shared.rows), bits);
    if constexpr (kWarpgroup) {
      AddByWarpgroup(plan, current, rows, sums);
    } else if constexpr (kTensorCores) {
      AddByWarp<kBundles>(plan, current, rows, sums);
    } else {
      AddByThread<kBundles>(plan, current, rows, sums);
    }
    const int used = current;
    current = next;
    next = used;
  }
}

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
    cell_chart.Find(cells, patches, &Patch::pooled, PooledGrid(p.pooling));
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
    if (p.has_pad_label)
      ZeroPadded<T, kAll>(plan, Shared<uint32_t>(loader.BitsOffset(t.chunks - 1)));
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
  return WithConstant<0, 1, 2, 3, 4, 5, 6>(plan.shape, [&](auto index) {
    constexpr GatherShape kShape = kGatherShapes[index];
    if constexpr (kShape.Suits(sizeof(T), kTensorCores)) {
      const auto kernel = GatherKernel<T, kTensorCores, kShape.bundles, kShape.fragments>;
      RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              kMaxSharedBytes));
      return Enqueue(kernel, int64_t{args.p.sets} * plan.tiles * plan.slices, kThreads,
                     plan.shared.size, stream, args);
    } else {
      return cudaErrorInvalidValue;
    }
  });
}

}  // namespace rrconv::gemm
