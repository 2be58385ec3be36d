// Where tiles and slices are too few to fill the GPU, several blocks share out the stages of each,
// as in split-K. Each writes its sums to scratch memory, and the last to do so adds them all up, in
// a fixed order, and goes on to the epilogue.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/gather_product.cuh"

namespace rrconv::gemm {

// The calling block's share. Neighbouring blocks are the splits of one *piece* of the result.
struct Split {
  int piece = blockIdx.x, number = 0;
  int chunk = 0, part = 0;  // of its first stage
  int stages;

  __device__ __forceinline__ Split(const GatherPlan& plan, bool may_split) : stages(plan.stages()) {
    if (!may_split) return;
    asm volatile("" : "+r"(piece));  // or a later copy would be kept through the main loop
    number = plan.splits.DivMod(piece);
    chunk = number * plan.split_stages;
    stages = Min(plan.split_stages, plan.stages() - chunk);
    part = plan.parts.DivMod(chunk);
  }

  __device__ __forceinline__ int LastChunk(const GatherPlan& plan) const {
    int later = part + stages - 1;
    plan.parts.DivMod(later);
    return chunk + later;
  }
};

// Returns whether the caller has the whole sums. A *team* of kTeam threads, which is a warp or the
// whole block, must call this together. Its `splits` counterparts pass the same `piece`.
template <int kTeam, typename Sum, int kM, int kAll>
__device__ __forceinline__ bool JoinSplits(const GatherArgs& args, int piece, int number,
                                           int splits, Sum (&sums)[kM][kAll][4]) {
  using Vector = std::conditional_t<std::is_same_v<Sum, int>, int4, float4>;
  constexpr int kVectors = kM * kAll;
  const auto in_any = [](bool value) {
    return kTeam == 32 ? (__syncwarp(), __any_sync(kAllLanes, value)) : __syncthreads_or(value);
  };
  const int thread = threadIdx.x % kTeam;
  Vector* partials =
      reinterpret_cast<Vector*>(args.partials) + piece * splits * kVectors * kTeam + thread;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    Sum* own = sums[i / kAll][i % kAll];
    __stcg(partials + (number * kVectors + i) * kTeam, {own[0], own[1], own[2], own[3]});
    own[0] = own[1] = own[2] = own[3] = 0;
  }
  __threadfence();
  in_any(false);  // waits for the others' stores
  if (!in_any(thread == 0 && atomicAdd(args.arrivals + piece, 1) == splits - 1)) return false;
  __threadfence();
#pragma unroll(kAll > 2 ? 1 : 4 / kAll)
  for (int other = 0; other < splits; ++other, partials += kVectors * kTeam) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Vector more = __ldcg(partials + i * kTeam);
      Sum* own = sums[i / kAll][i % kAll];
      own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
    }
  }
  return true;
}

}  // namespace rrconv::gemm
