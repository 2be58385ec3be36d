// The stencil family's forward pass and input gradient.
#include "cuda/depthwise/pixels/stencil/load.cuh"
#include "cuda/depthwise/pixels/stencil/store.cuh"

namespace rrconv::stencil {
namespace {

// Returns whether all are finite.
template <typename S>
__device__ __forceinline__ bool LoadWeights(const Plan& plan, int set) {
  const Problem& p = plan.p;
  const int taps = plan.window_rows * S::kWidth;
  bool is_finite = true;
  for (int i = threadIdx.x; i < taps * S::kChannels; i += blockDim.x) {
    const int tap = plan.g.transposed ? taps - 1 - i / S::kChannels : i / S::kChannels;
    const int index = (p.steps.kernel(set, 0) * taps + tap) * S::kChannels + i % S::kChannels;
    const float weight = LoadValue<float>(p, plan.b.kernel, index);
    Shared<float>(plan.weights)[i / S::kRowTaps * S::kRowWeights + i % S::kRowTaps] = weight;
    is_finite &= isfinite(weight);
  }
  return __syncthreads_and(is_finite);
}

// Each channel's divisor where all taps count. They follow the weights.
template <typename S>
__device__ __forceinline__ float* WholeDivisors(const Plan& plan) {
  return Shared<float>(plan.weights) + plan.window_rows * S::kRowWeights;
}

// The whole divisors are summed in the order of `AddWindow`, so that they have the same bits.
template <typename S>
__device__ __forceinline__ void PrepareDivisors(const Plan& plan) {
  for (int i = threadIdx.x; i < kTileColumns * S::kChannels; i += blockDim.x)
    Shared<float>(plan.ones)[i] = 1;
  if (threadIdx.x >= S::kChannels) return;
  float sum = 0;
#pragma unroll 1
  for (int row = 0; row < plan.window_rows; ++row) {
    const float* weights = Shared<float>(plan.weights) + row * S::kRowWeights + threadIdx.x;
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

template <typename S>
__device__ __forceinline__ Pass MakePass(const Plan& plan, const Tile& tile, bool divisors) {
  const int y = Lane() % kTileRows, run = Lane() / kTileRows;
  const int values = run * S::kRunValues * sizeof(float), labels = run * kRun * sizeof(int);
  const bool counts = divisors && plan.p.normalize == Normalize::kCount;
  return {
      plan.p.depth.taps,
      plan.p.height.taps,
      divisors ? plan.ones : tile.halo(plan) + y * S::kPitch + values,
      divisors ? 0 : S::kPitch,
      divisors ? 0 : plan.halo_bytes,
      counts ? plan.ones : plan.weights,
      counts ? 0 : S::kRowWeights * int{sizeof(float)},
      tile.halo(plan) + plan.halo_labels + y * S::kLabelPitch + labels,
      plan.halo_bytes,
      tile.own(plan) + plan.own_labels + y * S::kOwnLabelPitch + labels,
      tile.own(plan) + (divisors ? plan.divisors : plan.own_values) + y * S::kOwnPitch + values};
}

template <int N>
__device__ __forceinline__ void WriteRun(const Pass& pass, const float (&sums)[N]) {
  __syncwarp();  // they may lie over what other lanes read
#pragma unroll
  for (int i = 0; i < N; i += kQuad) WriteQuad(sums + i, Shared<float>(pass.sums) + i);
}

template <typename S, bool kCompares>
__device__ __forceinline__ void AddWindow(Pass pass, const Borders<S>& borders) {
  const int y = Lane() % kTileRows, run = Lane() / kTileRows;
  int own_labels[kRun];
  if (kCompares) ReadQuads(pass.own_labels, own_labels);
  float sums[S::kRunValues] = {};
  int plane = 0;
#pragma unroll 1
  do {
    int source = pass.source, labels = pass.labels, row = 0;
#pragma unroll 1
    do {
      float line[S::kRowWeights];
      ReadQuads(pass.weights, line);
      ForEachPair<S, kCompares>(
          source, labels, borders.Columns(plane, y + row, run), own_labels,
          [&](int own, int tap, float value) { sums[own] = fmaf(value, line[tap], sums[own]); });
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

template <typename S>
__global__ void __launch_bounds__(S::kMostThreads, 1)
    GatherKernel(const __grid_constant__ Plan plan) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  int split = blockIdx.x;
  const int set = plan.sets.DivMod(split);
  ClearUnlessLabelled(plan);
  const bool has_finite_weights = LoadWeights<S>(plan, set);
  if (plan.p.normalize != Normalize::kNone) PrepareDivisors<S>(plan);
#pragma unroll 1
  for (int index = split; index < plan.work_per_set; index += plan.splits) {
    const Tile tile(plan, set, index, warp);
    const Loader<S, false> loader(plan, tile);
    loader.Load();
    if (tile.z >= plan.g.dst.depth) continue;
    const Borders<S> borders(plan, tile);
    int label;
    const bool has_one_label = loader.HasOnly(label), all_exist = borders.AllExist(plan);
#pragma unroll 1
    for (int divisors = 0; divisors <= (plan.p.normalize != Normalize::kNone); ++divisors) {
      const Pass pass = MakePass<S>(plan, tile, divisors);
      // The zeros in the padding add nothing to a sum with finite weights.
      if (!has_one_label || !(all_exist || (has_finite_weights && !divisors))) {
        AddMatches(pass, borders);
      } else if (divisors) {
        float sums[S::kRunValues];
#pragma unroll
        for (int i = 0; i < S::kRunValues; ++i) sums[i] = WholeDivisors<S>(plan)[i % S::kChannels];
        WriteRun(pass, sums);
      } else if (!IsPad(plan.p, label)) {  // or else the epilogue clears the results
        AddWindow<S, false>(pass, borders);
      }
    }
    __syncwarp();
    plan.stores_quads ? StoreQuads<S::kChannels>(plan, tile) : StoreElements(plan, tile);
  }
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueTiles(plan, stream, [](auto sizes) { return GatherKernel<decltype(sizes)>; });
}

}  // namespace rrconv::stencil
