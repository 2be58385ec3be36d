// The stencil family's forward pass and input gradient.
#pragma once

#include "cuda/depthwise/pixels/stencil/tile.cuh"

namespace rrconv::stencil {

// Returns whether all are finite.
template <typename S, typename A = typename S::A>
__device__ __forceinline__ bool LoadWeights(const Plan& plan, int set) {
  const int size = plan.window_rows * S::kRowTaps, first = plan.p.steps.kernel(set, 0) * size;
  bool is_finite = true;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    const A weight = LoadValue<A>(plan.p, plan.b.kernel, first + WeightIndex<S>(plan, i));
    Shared<A>(plan.weights)[i / S::kRowTaps * S::kRowWeights + i % S::kRowTaps] = weight;
    is_finite &= isfinite(weight);
  }
  return __syncthreads_and(is_finite);
}

// Each channel's divisor where all taps count. They follow the weights.
template <typename S, typename A = typename S::A>
__device__ __forceinline__ A* WholeDivisors(const Plan& plan) {
  return Shared<A>(plan.weights) + plan.window_rows * S::kRowWeights;
}

// The whole divisors are summed in the order of `AddWindow`, so that they have the same bits.
template <typename S, typename A = typename S::A>
__device__ __forceinline__ void PrepareDivisors(const Plan& plan) {
  for (int i = threadIdx.x; i < kTileColumns * S::kChannels; i += blockDim.x)
    Shared<A>(plan.ones)[i] = 1;
  if (threadIdx.x >= S::kChannels) return;
  A sum = 0;
#pragma unroll 1
  for (int row = 0; row < plan.window_rows; ++row) {
    const A* weights = Shared<A>(plan.weights) + row * S::kRowWeights + threadIdx.x;
#pragma unroll
    for (int tap = 0; tap < S::kRowTaps; tap += S::kChannels)
      sum += DivisorTerm(plan.p, weights[tap]);
  }
  WholeDivisors<S>(plan)[threadIdx.x] = sum;
}

// One pass of the window over a tile. All but its sizes are offsets in shared memory, or steps
// between them. A step of 0 repeats the row of ones.
struct Pass {
  int depth, height;
  int source, source_pitch, source_plane, weights, weight_pitch;
  int labels, label_plane, own_labels, sums;
};

template <typename S, typename A = typename S::A>
__device__ __forceinline__ Pass MakePass(const Plan& plan, const Tile& tile, bool divisors) {
  const int y = Lane() % kTileRows, run = Lane() / kTileRows;
  const int values = run * S::kRunValues * sizeof(A), labels = run * kRun * sizeof(int);
  const bool counts = divisors && plan.p.normalize == Normalize::kCount;
  return {
      plan.p.depth.taps,
      plan.p.height.taps,
      divisors ? plan.ones : tile.halo(plan) + y * S::kPitch + values,
      divisors ? 0 : S::kPitch,
      divisors ? 0 : plan.halo_bytes,
      counts ? plan.ones : plan.weights,
      counts ? 0 : S::kRowWeights * int{sizeof(A)},
      tile.halo(plan) + plan.halo_labels + y * S::kLabelPitch + labels,
      plan.halo_bytes,
      tile.own(plan) + plan.own_labels + y * S::kOwnLabelPitch + labels,
      tile.own(plan) + (divisors ? plan.divisors : plan.own_values) + y * S::kOwnPitch + values};
}

template <typename A, int N>
__device__ __forceinline__ void WriteRun(const Pass& pass, const A (&sums)[N]) {
  __syncwarp();  // they may lie over what other lanes read
#pragma unroll
  for (int i = 0; i < N; i += kQuad) WriteQuad(sums + i, Shared<A>(pass.sums) + i);
}

template <typename S, bool kCompares, typename A = typename S::A>
__device__ __forceinline__ void AddWindow(Pass pass, const Borders<S>& borders) {
  const int y = Lane() % kTileRows, run = Lane() / kTileRows;
  int own_labels[kRun];
  if (kCompares) ReadQuads(pass.own_labels, own_labels);
  A sums[S::kRunValues] = {};
  int plane = 0;
#pragma unroll 1
  do {
    int source = pass.source, labels = pass.labels, row = 0;
#pragma unroll 1
    do {
      A line[S::kRowWeights];
      ReadQuads(pass.weights, line);
      ForEachPair<S, kCompares>(
          source, labels, borders.Columns(plane, y + row, run), own_labels,
          [&](int own, int tap, A value) { sums[own] = fma(value, line[tap], sums[own]); });
      pass.weights += pass.weight_pitch, source += pass.source_pitch, labels += S::kLabelPitch;
    } while (++row < pass.height);
    pass.source += pass.source_plane, pass.labels += pass.label_plane;
  } while (++plane < pass.depth);
  WriteRun(pass, sums);
}

// A comparison takes over ten cycles, so several must be under way. In a function of its own, the
// loop has all the predicate registers for that.
template <typename S>
__device__ __noinline__ void AddMatches(Pass pass, Borders<S> borders) {
  AddWindow<S, true>(pass, borders);
}

// What a pass over a tile has to do.
enum Effort { kFill, kAdd, kCompare };

// Leaves a tile's sums in shared memory, and any divisors.
template <typename S, typename A = typename S::A>
__device__ __forceinline__ void GatherTile(const Plan& plan, const Tile& tile,
                                           const Borders<S>& borders, int effort,
                                           int divisors_effort, int passes) {
#pragma unroll 1
  for (int divisors = 0; divisors < passes; ++divisors, effort = divisors_effort) {
    const Pass pass = MakePass<S>(plan, tile, divisors);
    if (effort == kCompare) {
      AddMatches(pass, borders);
    } else if (effort == kAdd) {
      AddWindow<S, false>(pass, borders);
    } else {
      A sums[S::kRunValues];
#pragma unroll
      for (int i = 0; i < S::kRunValues; ++i)
        sums[i] = i >= S::kChannels ? sums[i - S::kChannels]
                  : divisors        ? WholeDivisors<S>(plan)[i]
                                    : 0;
      WriteRun(pass, sums);
    }
  }
  __syncwarp();
}

}  // namespace rrconv::stencil
