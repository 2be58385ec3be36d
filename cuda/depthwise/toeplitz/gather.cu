// The toeplitz family's forward pass and input gradient.
#include "cuda/common/element.cuh"
#include "cuda/depthwise/toeplitz/tile.cuh"

namespace rrconv::toeplitz {
namespace {

constexpr int kLeadingZeros = 8;  // before a pair's first weight

// The sums of a Fragment, for both channels.
using Sums = float[kQuads][4];

__device__ __forceinline__ void LoadWeights(const Plan& plan, const Block& block) {
  const Problem& p = plan.p;
  const uint32_t* kernel = static_cast<const uint32_t*>(plan.b.kernel) + (p.steps.kernel(block.set, 0) * p.kernel_size() + block.channel) / 2;
  const int pair = threadIdx.x % kPairs;
#pragma unroll 4
  for (int i = threadIdx.x / kPairs; i < plan.weight_pitch(); i += kThreads / kPairs) {
    const int tap = plan.g.transposed ? p.width.taps - 1 - (i - kLeadingZeros) : i - kLeadingZeros;
    const bool exists = InRange(tap, p.width.taps) && block.channel + 2 * pair < p.groups;
    *Words(plan.dst.start + pair * plan.weight_pitch() + i) = exists ? __ldg(kernel + int64_t{tap} * p.groups / 2 + pair) : 0;
  }
}

// Adds what one segment of the source gives. Its quad s meets quad u of the sums on the *diagonal*
// s - u, and only the diagonals from kLowest to kHighest have weights.
template <typename T, int kLowest, int kHighest>
__device__ __forceinline__ void AddSegment(const Plan& plan, const Passes& passes, int pair, int segment, Sums& sums) {
  // Lane 4 * r + t has the weight from token t of a source quad to channel r % 2 of token r / 2.
  const int lane = threadIdx.x % 32;
  const uint32_t* weights = Words(plan.dst.start + pair * plan.weight_pitch() + kLeadingZeros + segment * kSegmentTokens + lane % 4 - lane / 8);
  const uint32_t channel = lane & 4 ? 0xffff0000 : 0xffff;
  uint32_t diagonals[2 * kQuads - 1];
#pragma unroll
  for (int d = 1 - kQuads; d < kQuads; ++d) diagonals[d + kQuads - 1] = kLowest <= d && d <= kHighest ? weights[4 * d] & channel : 0;
#pragma unroll
  for (int s = 0; s < kQuads; s += 2) {
    uint32_t source[4];
    passes.LoadSource(source, pair, segment, s);
#pragma unroll
    for (int u = 0; u < kQuads; ++u) {
      if (kLowest <= s + 1 - u && s - u <= kHighest) Mma(T(), sums[u], source, diagonals + s - u + kQuads - 1);
    }
  }
}

template <typename T>
struct PassOutputs : BasicOutputs {
  using Vector = Packed<T, 2>;

  const Plan& plan;
  const Passes& passes;
  int set, image, first, channel;
  Fragment& results;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
    const Vector values = Vector::Load(static_cast<const T*>(bias.data) + bias.steps(set, image) * plan.p.groups + channel);
    const float pair[2] = {values[0], values[1]};
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) f(i / 2, i % 2, pair[i % 2]);
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
    const int lane = threadIdx.x % 32;
    const int64_t token = residual.steps(set, image) * plan.g.dst.width + first + lane / 4 * kSegmentTokens + lane % 4;
    const T* start = static_cast<const T*>(residual.data) + token * plan.p.groups + channel;
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const Vector values = Vector::LoadIf(passes.Takes(i / 2, i % 2), Advance(start, i % 2 * 8 * kSegmentTokens + i / 2 * 4, 2 * plan.p.groups));
      f(i, 0, values[0]), f(i, 1, values[1]);
    }
  }
  __device__ __forceinline__ void Store(int i, const Vector& vector) const {
    if (passes.Takes(i / 2, i % 2)) results[i / 2][i % 2] = vector.words[0];
  }
};

// Replaces a plane with its results, and returns whether any may be NaN.
template <typename T>
__device__ __forceinline__ bool ConvolvePlane(const Plan& plan, const Block& block, const Tile& tile, int pair) {
  Fragment results = {};
  bool has_nan = false;
  for (Passes passes(plan, tile); passes.Next();) {
    Sums sums = {};
    AddSegment<T, 0, kQuads>(plan, passes, pair, 0, sums);
#pragma unroll 1
    for (int segment = 1; segment < plan.reach; ++segment) AddSegment<T, -kQuads, kQuads>(plan, passes, pair, segment, sums);
    AddSegment<T, -kQuads, 0>(plan, passes, pair, plan.reach, sums);
    const PassOutputs<T> outputs = {{}, plan, passes, block.set, tile.image, tile.first, block.channel + 2 * pair, results};
    has_nan |= Finish(Epilogue::Of(plan.p, plan.b), outputs, reinterpret_cast<float(&)[2 * kQuads][2]>(sums));
  }
  __syncwarp();
  const int lane = threadIdx.x % 32;
  uint32_t* words = Words(plan.src.Plane(pair) + lane / 4 * kSegmentPitch + lane % 4);
#pragma unroll
  for (int i = 0; i < 2 * kQuads; ++i) words[i % 2 * 8 * kSegmentPitch + i / 2 * 4] = results[i / 2][i % 2];
  return has_nan;
}

template <typename T>
__device__ __noinline__ void MendNans(const Plan& plan, Block block, Tile tile) {
  for (int i = threadIdx.x; i < 2 * kPairs * kTileTokens; i += kThreads) {
    const int c = i % (2 * kPairs), token = i / (2 * kPairs), channel = block.channel + c, x = tile.first + token;
    T& result = reinterpret_cast<T*>(Words(plan.src.Plane(c / 2) + InPlane(token)))[c % 2];
    if (channel >= plan.p.groups || !__hisnan(result)) continue;
    result = plan.g.transposed ? ElementValue<T, true>(plan.p, plan.b, plan.g, block.set, tile.image, 0, 0, x, channel)
       : ElementValue<T, false>(plan.p, plan.b, plan.g, block.set, tile.image, 0, 0, x, channel);
  }
  __syncthreads();
}

template <typename T>
__device__ __forceinline__ void StoreResults(const Plan& plan, const Block& block, const Tile& tile) {
  const Mover mover;
  const int channels = plan.p.groups, channel = block.channel + 2 * mover.pair;
  T* row = static_cast<T*>(plan.g.result) + plan.p.dense_steps()(block.set, tile.image) * plan.g.dst.width * channels + channel;
#pragma unroll
  for (int step = 0; step < kTileTokens; step += Mover::kTokenStep) {
    Packed<T, 8> quads[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      quads[w] = Packed<T, 8>::template Load<true>(reinterpret_cast<T*>(Words(plan.src.Plane(mover.pair + w) + InPlane(step + mover.token))));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = tile.first + step + mover.token + i;
      const Packed<T, 8> values = {{quads[0].words[i], quads[1].words[i], quads[2].words[i], quads[3].words[i]}};
      values.StoreIf(channel < channels && token < plan.g.dst.width, Advance(row, token, 2 * channels));
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kGatherBlocksPerSm) GatherKernel(const __grid_constant__ Plan plan) {
  const Block block(plan);
  LoadWeights(plan, block);
#pragma unroll 1
  for (int index = block.split; index < plan.tiles_per_set; index += plan.splits) {
    const Tile tile(plan, block, index), next(plan, block, index + plan.splits);
    const TileLabels labels(plan, block, tile);
    LoadPlanes<3>(plan, block, plan.g.src, tile.image, tile.first_source, plan.src);
    labels.Store(plan);
    if (next.image < plan.p.images) PrefetchPlanes(plan, block, plan.g.src, next.image, next.first_source, plan.src);
    __syncthreads();
    bool has_nan = false;
#pragma unroll 1
    for (int pair = threadIdx.x / 32; pair < kPairs && block.channel + 2 * pair < plan.p.groups; pair += kWarps) {
      has_nan |= ConvolvePlane<T>(plan, block, tile, pair);
    }
    if (__syncthreads_or(has_nan)) MendNans<T>(plan, block, tile);
    // A thread stores the very words into which it then loads, so no barrier is needed.
    StoreResults<T>(plan, block, tile);
  }
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueBlocks(plan, stream, [](auto zero) { return GatherKernel<decltype(zero)>; });
}

}  // namespace rrconv::toeplitz
