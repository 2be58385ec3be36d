// The rolling family's kernel, for all directions.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/depthwise/pixels/rolling/sums.cuh"

namespace rrconv::rolling {

// Writes finished rows.
template <Mode kMode, typename A, typename L>
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(const Plan& plan, const Lane& lane, const Track& track)
      : plan_(plan), lane_(lane), results_(plan, track.set, track.image, lane.plane) {
    const int first = plan.stores_sums ? lane.quad * kQuad : lane.quad;
    stored_ = lane.active ? track.Inside(plan, first, plan.quads) : 0;
    pixel_ = track.first_pixel + first;
  }

  __device__ __forceinline__ void Write(const A (&sums)[kQuad], const A (&divisors)[kQuad],
                                        const L (&labels)[kQuad]) {
    if (kMode != Mode::kNormalizedGather && plan_.stores_sums) {
      if (stored_ & 1) WriteQuad(sums, results_.address(pixel_));
    } else {
      WriteSorted(sums, divisors, labels);
    }
    pixel_ += plan_.g.dst.width;
  }

 private:
  // The lanes of a channel trade their quads for neighbouring pixels, through shared memory.
  __device__ __forceinline__ void WriteSorted(const A (&sums)[kQuad], const A (&divisors)[kQuad],
                                              const L (&labels)[kQuad]) const {
    constexpr bool kDivides = kMode == Mode::kNormalizedGather;
    A* line = Shared<A>(plan_.results + lane_.plane * plan_.line_bytes);
    A* divisors_line = Shared<A>(plan_.results + (lane_.plane + plan_.channels) * plan_.line_bytes);
    if (lane_.active) {
      WriteQuad(sums, line + lane_.quad * kQuad);
      if constexpr (kDivides) WriteQuad(divisors, divisors_line + lane_.quad * kQuad);
    }
    __syncwarp();
    ThreadElements at = {unsigned(pixel_), unsigned(plan_.quads), stored_, stored_};
    A values[kQuad][1], sorted_divisors[kQuad];
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      values[j][0] = line[lane_.quad + j * plan_.quads];
      if constexpr (kDivides) sorted_divisors[j] = divisors_line[lane_.quad + j * plan_.quads];
    }
    if (!SumsTaps(kMode) && plan_.p.has_pad_label) {
      uint32_t dead = 0;
#pragma unroll
      for (int q = 0; q < kQuad; ++q) dead |= uint32_t{labels[q] == plan_.p.pad_label} << q;
#pragma unroll 1
      for (int j = 0; j < kQuad; ++j) {
        const int column = lane_.quad + j * plan_.quads;
        const uint32_t of_quad = __shfl_sync(kAllLanes, dead, column / kQuad * plan_.channels);
        at.live &= ~((of_quad >> column % kQuad & 1) << j);
      }
    }
    results_.template Finish<kMode>(at, values, sorted_divisors);
  }

  const Plan& plan_;
  const Lane& lane_;
  const ElementResults<A> results_;
  uint32_t stored_;
  int pixel_;
};

template <Mode kMode, typename A, typename L, int kDepth, int kSide>
__device__ __forceinline__ void Walk(const Plan& plan, const Lane& lane, const Track& track,
                                     A (&tap_sums)[kDepth][kSide * kSide]) {
  constexpr Window kWindow = {kDepth, kSide};
  constexpr int kAhead = kWindow.steps_ahead(), kStages = kAhead + 1;
  const RowLoader<kMode, A, L, kDepth, kSide> loader(plan, track);
  RollingSums<kMode, A, L, kDepth, kSide> rows(plan, lane, track);
  RowWriter<kMode, A, L> writer(plan, lane, track);
  const A* weights = Shared<A>(plan.weights) + lane.plane * kDepth * kWindow.plane_weights();
  uint32_t present = 0;  // a bit for each source row in the ring, the oldest first

#pragma unroll 1
  for (int step = -kAhead; step < track.rows + kSide - 1; ++step) {
    __syncwarp();  // the stage is used up
    const uint32_t free = SharedAddress(unsigned(step + kAhead) % kStages * plan.stage_bytes);
    present = present >> kDepth | loader.Start(step + kAhead, free) << kAhead * kDepth;
    CommitCopies();
    AwaitCommitted<kAhead>();
    __syncwarp();
    const char* stage = Shared<char>(unsigned(step) % kStages * plan.stage_bytes);
    rows.Roll(stage, InRange(step, track.rows));
#pragma unroll(SumsTaps(kMode) ? kDepth : 1)
    for (int tap = 0; tap < kDepth; ++tap) {
      if ((present >> tap & 1) == 0) continue;
      rows.Add(stage + plan.first_row + tap * plan.row_bytes,
               weights + tap * kWindow.plane_weights(), tap_sums[SumsTaps(kMode) ? tap : 0]);
    }
    if (kMode != Mode::kKernelGrad && step >= kSide - 1 && plan.g.result != nullptr) {
      writer.Write(rows.sums[kSide - 1], rows.divisors[kSide - 1], rows.labels[kSide - 1]);
    }
  }
}

// Adds up the lanes of each channel, in a fixed order.
template <typename A, int kTaps>
__device__ __forceinline__ void StoreTapSums(const Plan& plan, const Lane& lane, A (&sums)[kTaps],
                                             A* partials) {
#pragma unroll 1
  for (int distance = 16; distance > 0; distance /= 2) {
    const bool has_partner = lane.quad < distance && lane.quad + distance < plan.quads;
#pragma unroll
    for (A& sum : sums) {
      const A other = __shfl_down_sync(kAllLanes, sum, distance * plan.channels);
      if (has_partner) sum += other;
    }
  }
  if (threadIdx.x >= plan.channels) return;
  const int step = (plan.g.transposed ? -plan.p.groups : plan.p.groups) * sizeof(A);
  A* first = partials + (plan.g.transposed ? (kTaps - 1) * plan.p.groups : 0);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) *Advance(first, tap, step) = sums[tap];
}

template <Mode kMode, typename A, typename L, int kDepth, int kSide>
__global__ void __launch_bounds__(32,
                                  Window{kDepth, kSide}.ResidentWarps(kMode, sizeof(A) == 8 ||
                                                                                 sizeof(L) == 8))
    WalkKernel(const __grid_constant__ Plan plan) {
  constexpr Window kWindow = {kDepth, kSide};
  constexpr int kTaps = kWindow.taps();
  const Problem& p = plan.p;
  const Lane lane(plan);
  int split = blockIdx.x;
  const int set = plan.sets.DivMod(split);

  if (kMode != Mode::kKernelGrad && lane.active)
    LoadWeights<kMode, A, kDepth, kSide>(plan, lane, set);
  A tap_sums[kDepth][kSide * kSide] = {};
#pragma unroll 1
  for (int index = split; index < plan.tracks_per_set; index += plan.splits) {
    Walk<kMode, A, L, kDepth, kSide>(plan, lane, Track(plan, set, index), tap_sums);
    if (!SumsTaps(kMode)) break;
  }
  if constexpr (SumsTaps(kMode)) {
    A* partials =
        static_cast<A*>(plan.b.scratch) + (int64_t{set} * plan.splits + split) * kTaps * p.groups;
    StoreTapSums(plan, lane, reinterpret_cast<A(&)[kTaps]>(tap_sums), partials + lane.plane);
  }
}

// The plan's mode is one of kModes.
template <Mode... kModes>
cudaError_t EnqueueWalks(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  return WithConstant<int(kModes)...>(int(plan.mode), [&](auto mode) {
    return WithConstant<0, 1, 2, 3>(IndexOf(kWindows, plan.window), [&](auto index) {
      constexpr Mode kMode = Mode(decltype(mode)::value);
      constexpr Window kWindow = kWindows[index];
      auto kernel = WalkKernel<kMode, float, int32_t, kWindow.depth, kWindow.side>;
      if constexpr (index == 0) {
        const bool wide_labels = p.labels == LabelType::kInt64;
        if (p.type == ValueType::kF64) {
          kernel = wide_labels ? WalkKernel<kMode, double, int64_t, 1, 3>
                               : WalkKernel<kMode, double, int32_t, 1, 3>;
        } else if (wide_labels) {
          kernel = WalkKernel<kMode, float, int64_t, 1, 3>;
        }
      }
      return Enqueue(kernel, int64_t{plan.splits} * p.sets, 32, plan.shared_bytes, stream, plan);
    });
  });
}

}  // namespace rrconv::rolling
