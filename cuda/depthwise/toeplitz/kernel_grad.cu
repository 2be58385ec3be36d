// The toeplitz family's kernel gradient.
//
// Here an `mma` sums over the 16 segments. It gives the products of 8 source tokens with 4 tokens of
// the cotangent, for each channel with each, and a lane keeps the two that stay within a channel.
#include "cuda/common/ptx/transpose.cuh"
#include "cuda/depthwise/toeplitz/tile.cuh"

namespace rrconv::toeplitz {
namespace {

// Source quad s meets quad u of the cotangent on the *diagonal* s - u. On diagonal d, lane 4 * r + t
// sums channel r % 2 of tap 4 * d + r / 2 - t.
constexpr int kDiagonals = kPartReach * kQuads + 1;
using Sums = float[kDiagonals];

// With kLast, the later diagonals lie beyond the window.
template <typename T, int kSegment, bool kLast>
__device__ __forceinline__ void AddSegment(const Passes& passes, int pair, const Fragment& dy, Sums& sums) {
  constexpr int kFirst = kSegment * kQuads, kHighest = kLast ? kFirst : kDiagonals - 1;
  uint32_t source[kQuads / 2][4];
#pragma unroll
  for (int s = 0; s < kQuads; s += 2) {
    uint32_t words[4];
    passes.LoadSource(words, pair, kSegment, s);
#pragma unroll
    for (int i = 0; i < 4; ++i) source[s / 2][i] = TransposeMatrix(words[i / 2 + i % 2 * 2]);
  }
  const bool is_second = threadIdx.x & 4;
#pragma unroll
  for (int d = kFirst + 1 - kQuads; d < kFirst + kQuads - 1; ++d) {
    if (d < -1 || d > kHighest) continue;
    // Tensor cores round toward zero, so they add only a few products in a row.
    float products[4] = {};
#pragma unroll
    for (int s = 0; s < kQuads; s += 2) {
      const int u = kFirst + s - d;
      if (InRange(u, kQuads)) Mma(T(), products, source[s / 2], dy[u]);
    }
    if (d >= 0) sums[Max(d, 0)] += is_second ? products[1] : products[0];
    if (d < kHighest) sums[Min(d + 1, kHighest)] += is_second ? products[3] : products[2];
  }
}

template <typename T, int kSegment = 0>
__device__ __forceinline__ void AddSegments(int reach, const Passes& passes, int pair, const Fragment& dy, Sums& sums) {
  if constexpr (kSegment < kPartReach) {
    if (kSegment == 0 || kSegment < reach) {
      AddSegment<T, kSegment, false>(passes, pair, dy, sums);
      return AddSegments<T, kSegment + 1>(reach, passes, pair, dy, sums);
    }
  }
  AddSegment<T, kSegment, true>(passes, pair, dy, sums);
}

template <typename T>
__device__ __forceinline__ void AddPlane(const Plan& plan, const Tile& tile, int pair, Sums& sums) {
  for (Passes passes(plan, tile); passes.Next();) {
    Fragment dy;
#pragma unroll
    for (int quad = 0; quad < kQuads; quad += 2) LoadQuads(dy[quad], plan.dst.Plane(pair), quad);
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) dy[i / 2][i % 2] = TransposeMatrix(passes.Takes(i / 2, i % 2) ? dy[i / 2][i % 2] : 0);
    AddSegments<T>(plan.reach, passes, pair, dy, sums);
  }
}

// The block's sum for one weight, from the pairs of tokens that belong in it.
template <typename T>
__device__ __noinline__ float ExactSum(const Plan& plan, Block block, int tap, int channel) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  float sum = 0;
  for (int index = block.split; index < plan.tiles_per_set; index += plan.splits) {
    const Tile tile(plan, block, index);
    const auto label = [&](const Side& side, int token) {
      return p.labelled() ? LoadLabel(p.labels, side.labels, side.first_label(block.set, tile.image) + token) : 0;
    };
    const auto value = [&](const Side& side, int token) -> float {
      return static_cast<const T*>(side.values)[(side.first_value(block.set, tile.image) + token) * p.groups + channel];
    };
    for (int out = tile.first; out < Min(tile.first + kTileTokens, dst.width); ++out) {
      const int in = out + tap - plan.before;
      if (!InRange(in, src.width) || label(src, in) != label(dst, out) || IsPad(p, label(dst, out))) continue;
      sum += value(src, in) * value(dst, out);
      if (isnan(sum)) return sum;
    }
  }
  return sum;
}

// Adds up the four lanes that hold each weight, through the planes' memory.
template <typename T>
__device__ __forceinline__ void StoreSums(const Plan& plan, const Block& block, int pair, const Sums& sums) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, channel = block.channel + 2 * pair + lane % 2, first = block.part * kPartTaps;
  float* lanes = Shared<float>(4 * plan.src.start) + threadIdx.x / 32 * kDiagonals * 32;
  __syncwarp();
#pragma unroll
  for (int d = 0; d < kDiagonals; ++d) lanes[d * 32 + lane] = sums[d];
  __syncwarp();
  float* partials = static_cast<float*>(plan.b.scratch) + (int64_t{block.set} * plan.splits + block.split) * p.kernel_size();
  const int taps = block.part + 1 < plan.parts ? kPartTaps : p.width.taps - first;
  for (int tap = lane / 2; tap < taps && channel < p.groups; tap += 16) {
    float sum = 0;
    for (int t = 0; t < 4; ++t) sum += lanes[(tap + t) * 8 + lane % 2 * 4 + t];
    partials[int64_t{first + tap} * p.groups + channel] = isnan(sum) ? ExactSum<T>(plan, block, first + tap, channel) : sum;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kKernelGradBlocksPerSm) KernelGradKernel(const __grid_constant__ Plan plan) {
  const Block block(plan);
  Sums sums[kWarpPairs] = {};
#pragma unroll 1
  for (int index = block.split; index < plan.tiles_per_set; index += plan.splits) {
    const Tile tile(plan, block, index), next(plan, block, index + plan.splits);
    const TileLabels labels(plan, block, tile);
    LoadPlanes<2>(plan, block, plan.g.dst, tile.image, tile.first, plan.dst);
    labels.Store(plan);
    LoadPlanes<3>(plan, block, plan.g.src, tile.image, tile.first_source, plan.src);
    if (next.image < plan.p.images) {
      PrefetchPlanes(plan, block, plan.g.dst, next.image, next.first, plan.dst);
      PrefetchPlanes(plan, block, plan.g.src, next.image, next.first_source, plan.src);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpPairs; ++i) AddPlane<T>(plan, tile, i * kWarps + threadIdx.x / 32, sums[i]);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kWarpPairs; ++i) StoreSums<T>(plan, block, i * kWarps + threadIdx.x / 32, sums[i]);
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  return EnqueueBlocks(plan, stream, [](auto zero) { return KernelGradKernel<decltype(zero)>; });
}

}  // namespace rrconv::toeplitz
