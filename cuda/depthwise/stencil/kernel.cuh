// The stencil family's kernel, for all directions.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/depthwise/stencil/load.cuh"
#include "cuda/depthwise/stencil/passes.cuh"
#include "cuda/depthwise/stencil/store.cuh"

namespace rrconv::stencil {

// What a warp keeps from tile to tile, and what it does with each.
template <int kChannels, int kWidth>
class Warp {
  using Tile = Passes<kChannels, kWidth>;

 public:
  __device__ __forceinline__ Warp(const Plan& plan, int set)
      : plan_(plan), depth_(__shfl_sync(kAllLanes, threadIdx.x / 32, 0)) {
    for (int i = threadIdx.x; i < kTileColumns * kChannels; i += blockDim.x)
      Shared<float>(plan.ones)[i] = 1;
    if (!plan.p.labelled()) ClearLabels();
    if (plan.g.result != nullptr) LoadWeights(set);
    __syncthreads();
    if (plan.p.normalize != Normalize::kNone) SumWholeWindow();
  }

  __device__ __forceinline__ void Follow(const Track& track) {
    const Plan& plan = plan_;
    const Borders borders(plan, track, Tile::kShape);
#pragma unroll 1
    for (int step = -plan.ahead; step < track.planes + plan.warps() - 1; ++step) {
      __syncwarp();  // a lone warp's sums, which lie in its slots, have been stored
      StartStep<kChannels, Tile::kHaloColumns>(plan, track, step + plan.ahead, depth_);
      CommitCopies();
      plan.ahead ? AwaitCommitted<1>() : AwaitCommitted<0>();
      __syncthreads();
      if (step >= 0 && depth_ == plan.warps() - 1) PrepareHalo(track, step);
      const int tile = step + 1 - plan.warps();
      if (tile < 0) continue;
      AddHalo(track, borders, tile);
      __syncthreads();
      if (plan.g.result == nullptr) continue;
      plan.stores_quads ? StoreQuads<kChannels>(plan, track, track.z + tile)
                        : StoreElements<kChannels>(plan, track, track.z + tile);
    }
  }

  __device__ __forceinline__ void StorePartials(float* partials) {
    StoreTapSums<kChannels>(plan_, depth_, tap_sums_, partials);
  }

 private:
  __device__ __forceinline__ Rows weights() const {
    constexpr int kPitch = Tile::kRowWeights * sizeof(float);
    return {plan_.weights + depth_ * (plan_.p.height.taps + 1) * kPitch, kPitch};
  }
  __device__ __forceinline__ Rows ones() const { return {plan_.ones, 0}; }
  // What the taps add to the divisor.
  __device__ __forceinline__ Rows terms() const {
    return plan_.p.normalize == Normalize::kCount ? ones() : weights();
  }
  // Each channel's divisor where all taps count. They follow the weights.
  __device__ __forceinline__ float* whole_divisors() const {
    return const_cast<float*>(weights()[plan_.p.height.taps]);
  }

  // Without labels, all are 0.
  __device__ __forceinline__ void ClearLabels() const {
    for (int i = threadIdx.x; i < plan_.ones / sizeof(int4); i += blockDim.x)
      Shared<int4>(0)[i] = {};
  }

  __device__ __forceinline__ void LoadWeights(int set) {
    const Problem& p = plan_.p;
    bool is_finite = true;
    for (int i = Lane(); i < p.height.taps * Tile::kRowTaps; i += 32) {
      const int tap = depth_ * p.height.taps * kWidth + i / kChannels;
      const int64_t index = p.steps.kernel(set, 0) * p.kernel_size() + i % kChannels +
                            (plan_.g.transposed ? p.taps() - 1 - tap : tap) * kChannels;
      const float weight = LoadValue<float>(p, plan_.b.kernel, index);
      const_cast<float*>(weights()[i / Tile::kRowTaps])[i % Tile::kRowTaps] = weight;
      is_finite &= isfinite(weight);
    }
    has_finite_weights_ = __all_sync(kAllLanes, is_finite);
  }

  // In the order of a pass, so that it has the same bits.
  __device__ __forceinline__ void SumWholeWindow() const {
    if (Lane() >= kChannels) return;
    float sum = 0;
#pragma unroll 1
    for (int row = 0; row < plan_.p.height.taps; ++row) {
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) sum += terms()[row][tap * kChannels + Lane()];
    }
    whole_divisors()[Lane()] = sum;
  }

  // The last warp is the first to use a halo. It scales the values, and notes for the others
  // whether there is one label alone.
  __device__ __forceinline__ void PrepareHalo(const Track& track, int step) const {
    const int plane = track.SourcePlane(plan_, step), slot = HaloSlot(plan_, step);
    const int halo = slot * plan_.halo_bytes;
    if (plane < 0) return;
    if (plan_.factors.data != nullptr)
      UpdateSlot(plan_, plan_.factors, track, plane, halo, Update::kScaleByFactors);
    const int label = *Shared<int>(halo + plan_.halo_labels);
    const bool is_mixed = plan_.p.labelled() && Tile::template AnyLabel<true>(plan_, halo, label);
    if (Lane() == 0) Shared<bool>(plan_.flags)[slot] = !is_mixed;
    __syncwarp();
  }

  // Runs the passes of this warp's depth, and leaves its sums and divisors in shared memory.
  __device__ __forceinline__ void AddHalo(const Track& track, const Borders& borders, int number) {
    const Plan& plan = plan_;
    const int plane = track.SourcePlane(plan, number + depth_);
    const int slot = HaloSlot(plan, number + depth_), own = OwnOffset(plan, number);
    const int in_row = Tile::run() * Tile::kRunValues * sizeof(float);
    Tile tile(plan, borders, slot * plan.halo_bytes, own);
    if (plane >= 0) tile.LookAtLabels(Shared<bool>(plan.flags)[slot]);
    const bool all_count = tile.has_one_label() && borders.halo_is_inside;
    const bool divides = plan.p.normalize != Normalize::kNone;
#pragma unroll 1
    for (int pass = 0; pass <= (divides || plan.p.has_quotients); ++pass) {
      if (plan.sums_taps() && tile.has_work()) {
        // With quotients q, a tap sums dy * x and then -(dy * q) * 1.
        if (pass == 1) {
          UpdateSlot(plan, plan.quotients, track, plane, slot * plan.halo_bytes,
                     Update::kScaleByMinusQuotients);
        }
        const Rows x = pass == 0 ? Rows{own + plan.own_values + in_row, Tile::kOwnPitch} : ones();
        all_count && borders.tile_is_inside ? tile.template SumTaps<false>(x, tap_sums_)
                                            : tile.template SumTaps<true>(x, tap_sums_);
      }
      if (plan.g.result == nullptr || (pass == 1 && !divides)) continue;
      float sums[Tile::kRunValues] = {};
      if (!tile.has_work()) {
      } else if (pass == 1 && all_count) {
#pragma unroll
        for (int i = 0; i < Tile::kRunValues; ++i) sums[i] = whole_divisors()[i % kChannels];
      } else if (all_count || (pass == 0 && tile.has_one_label() && has_finite_weights_)) {
        tile.template Gather<false>(tile.halo(), weights(), sums);  // the padding adds zeros
      } else {
        tile.template Gather<true>(pass ? ones() : tile.halo(), pass ? terms() : weights(), sums);
      }
      __syncwarp();
      float* run = Shared<float>((pass ? plan.divisors : plan.sums) + depth_ * SumsBytes(kChannels) +
                                 Lane() % kTileRows * Tile::kOwnPitch + in_row);
#pragma unroll
      for (int i = 0; i < Tile::kRunValues; i += kQuad) WriteQuad(sums + i, run + i);
    }
  }

  const Plan& plan_;
  const int depth_;  // in the window
  bool has_finite_weights_ = false;
  float tap_sums_[Tile::kRowTaps] = {};
};

// The bound on the threads is there to limit the registers.
template <int kChannels, int kWidth>
__global__ void __launch_bounds__(32 * Shape{kChannels, kWidth}.resident_warps(), 1)
    StencilKernel(const __grid_constant__ Plan plan) {
  int split = blockIdx.x;
  const int set = plan.sets.DivMod(split);
  Warp<kChannels, kWidth> warp(plan, set);
#pragma unroll 1
  for (int index = split; index < plan.tracks_per_set; index += plan.splits)
    warp.Follow(Track(plan, set, index));
  if (!plan.sums_taps()) return;
  warp.StorePartials(static_cast<float*>(plan.b.scratch) +
                     (int64_t{set} * plan.splits + split) * plan.p.kernel_size());
}

template <int kChannels, int... kWidths>
cudaError_t EnqueueTracks(const Plan& plan, cudaStream_t stream) {
  return WithConstant<kWidths...>(plan.shape.width, [&](auto width) {
    const auto kernel = StencilKernel<kChannels, width.value>;
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kPortableSharedBytes));
    return Enqueue(kernel, int64_t{plan.splits} * plan.p.sets, 32 * plan.warps(), plan.shared_bytes,
                   stream, plan);
  });
}

}  // namespace rrconv::stencil
