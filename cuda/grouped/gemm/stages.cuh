// The main loop of the forward pass and the input gradient: loads one stage while it multiplies
// another.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/split.cuh"

namespace rrconv::gemm {

// Loads the stages of a block, in order.
template <typename T>
class StageLoader {
 public:
  __device__ __forceinline__ StageLoader(const GatherArgs& args, const Slice& slice,
                                         int supergroups)
      : args_(args),
        set_(slice.set),
        mask_set_(slice.mask_set),
        first_supergroup_(slice.run * supergroups) {
    const GatherPlan& plan = args.plan;
    weights_ = args.weights + (args.p.steps.kernel(set_, 0) * plan.slices + slice.number) *
                                  plan.slice_weight_bytes();
  }

  // Chunks take turns with two copies of the rows' bits.
  __device__ __forceinline__ int BitsOffset(int chunk) const {
    return args_.plan.shared.bits + chunk % 2 * 4 * kGatherRows;
  }

  // The whole block must call this.
  template <int kAhead>
  __device__ __forceinline__ void BeginChunk(int chunk, const CoordLoader<kAhead>& coords) const {
    const GatherPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const Patch* patches = Shared<Patch>(plan.shared.patches);
    if (args_.p.labelled()) {
      LoadBits(t, patches,
               args_.masks.bits + (int64_t{mask_set_} * t.chunks + chunk) * t.set_rows(),
               kGatherRows, BitsOffset(chunk));
    }
    coords.Find(Shared<PixelRef>(plan.shared.slots), patches, &Patch::src,
                Grid::Source(t, Chunk(t, chunk), args_.g.src.value_steps.per_image));
    __syncthreads();
  }

  __device__ __forceinline__ void Load(int chunk, int part, int stage) const {
    const GatherPlan& plan = args_.plan;
    const T* source = reinterpret_cast<const T*>(static_cast<const char*>(args_.g.src.values) +
                                                 set_ * args_.src_set_bytes);
    LoadRun<5>(Advance(weights_, chunk * plan.parts + part, plan.weight_bytes), plan.weight_bytes,
               stage);
    LoadVectors(
        plan.src,
        ThreadVector(plan.src, first_supergroup_, part * plan.src.per_supergroup * kVectorBytes),
        source, Shared<PixelRef>(plan.shared.slots), plan.tiling.slots(),
        stage + plan.weight_bytes);
  }

 private:
  const GatherArgs& args_;
  const int set_, mask_set_, first_supergroup_;
  const char* weights_;
};

// Adds up a split's stages, of which the first is on its way.
template <bool kTensorCores, int kSupergroups, typename T, int kAll>
__device__ __forceinline__ void AddStages(const GatherArgs& args, const StageLoader<T>& loader,
                                          const Split& split, Sums<T, kAll>& sums) {
  constexpr bool kWarpgroup = kHasWgmma && kSupergroups == 1 && kAll == 8;
  const GatherPlan& plan = args.plan;
  int current = plan.shared.stages, next = current + plan.shared.stage_bytes;
#pragma unroll 1
  for (int chunk = split.chunk, part = split.part, left = split.stages; left > 0;) {
    AwaitCopies();
    if constexpr (kWarpgroup) FenceAsyncProxy();
    __syncthreads();
    const uint32_t* bits = args.p.labelled() ? Shared<uint32_t>(loader.BitsOffset(chunk)) : nullptr;
    if (++part == plan.parts) part = 0, ++chunk;
    if (--left > 0) {
      if (part == 0)
        loader.BeginChunk(chunk, CoordLoader<1>(args.slot_coords, plan.tiling.slots()));
      loader.Load(chunk, part, next);
    }
    const ThreadRows<kTensorCores ? 4 : 8> rows(Shared<PixelRef>(plan.shared.rows), bits);
    if constexpr (kWarpgroup) {
      AddByWarpgroup(plan, current, rows, sums);
    } else if constexpr (kTensorCores) {
      AddByWarp<kSupergroups>(plan, current, rows, sums);
    } else {
      AddByThread<kSupergroups>(plan, current, rows, sums);
    }
    const int used = current;
    current = next;
    next = used;
  }
}

}  // namespace rrconv::gemm
