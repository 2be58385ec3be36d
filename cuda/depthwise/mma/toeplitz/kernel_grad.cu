// The toeplitz family's kernel gradient.
//
// Here an `mma` sums over the 16 jobs. It gives the products of 8 source tokens with 4 tokens of
// the cotangent, for each channel with each, and a lane keeps the two that stay within a channel.
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/depthwise/mma/toeplitz/tile.cuh"

namespace rrconv::toeplitz {
namespace {

// Source quad s meets quad u of the cotangent on the *diagonal* s - u. On diagonal d, lane 4 * r +
// t sums channel r % 2 of tap 4 * d + r / 2 - t.
constexpr int kDiagonals = kPartReach * kQuads + 1;
using Sums = float[kDiagonals];

// A segment's quads, transposed: lane 4 * r + t has channel r % 2 of token r / 2, in the rows 2 * t
// and 2 * t + 1 of each half of the pass. They are [quad][half], or with kQuadsFirst in pairs of
// quads, [quad / 2][half][quad % 2]. Tokens that `bytes` leaves out are zeros.
template <bool kQuadsFirst>
__device__ __forceinline__ void LoadTransposed(uint32_t rows, const uint8_t (&bytes)[4][8][2],
                                               uint32_t (&words)[kQuads / 2][4]) {
  const int lane = threadIdx.x % 32;
  const uint32_t kept = *reinterpret_cast<const uint32_t*>(bytes[lane / 8][lane % 4 * 2]);
#pragma unroll
  for (int s = 0; s < kQuads; s += 2) {
    LoadMatricesAt<4, true>(words[s / 2], rows + 16 * s);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = s + (kQuadsFirst ? i % 2 : i / 2), half = kQuadsFirst ? i / 2 : i % 2;
      words[s / 2][i] &= SpreadSigns(kept << (7 - quad), half ? 0xbb99 : 0xaa88);
    }
  }
}

using Cotangents = uint32_t[kQuads / 2][4];

// With kLast, the later diagonals lie beyond the window.
template <typename T, int kSegment, bool kLast>
__device__ __forceinline__ void AddSegment(const Pass& pass, uint32_t rows, const Cotangents& dy,
                                           Sums& sums) {
  constexpr int kFirst = kSegment * kQuads, kHighest = kLast ? kFirst : kDiagonals - 1;
  uint32_t source[kQuads / 2][4];
  LoadTransposed<true>(rows + 4 * kSegment * kSegmentPitch, pass.sources[kSegment], source);
  const bool is_second = threadIdx.x & 4;
#pragma unroll
  for (int d = kFirst + 1 - kQuads; d < kFirst + kQuads - 1; ++d) {
    if (d < -1 || d > kHighest) continue;
    // Tensor cores round toward zero, so they add only a few products in a row.
    float products[4] = {};
#pragma unroll
    for (int s = 0; s < kQuads; s += 2) {
      const int u = kFirst + s - d;
      if (InRange(u, kQuads)) Mma(T(), products, source[s / 2], dy[u / 2] + u % 2 * 2);
    }
    if (d >= 0) sums[Max(d, 0)] += is_second ? products[1] : products[0];
    if (d < kHighest) sums[Min(d + 1, kHighest)] += is_second ? products[3] : products[2];
  }
}

template <typename T, int kSegment = 0>
__device__ __forceinline__ void AddSegments(int reach, const Pass& pass, uint32_t rows,
                                            const Cotangents& dy, Sums& sums) {
  if constexpr (kSegment < kPartReach) {
    if (kSegment == 0 || kSegment < reach) {
      AddSegment<T, kSegment, false>(pass, rows, dy, sums);
      return AddSegments<T, kSegment + 1>(reach, pass, rows, dy, sums);
    }
  }
  AddSegment<T, kSegment, true>(pass, rows, dy, sums);
}

template <typename T>
__device__ __forceinline__ void AddPlane(const Plan& plan, const Pass& pass, int pair, Sums& sums) {
  Cotangents dy;
  LoadTransposed<false>(RowAddress(pass, plan.dst.Plane(pair)), pass.results, dy);
  AddSegments<T>(plan.reach, pass, RowAddress<true>(pass, plan.src.Plane(pair)), dy, sums);
}

// Adds up the four lanes that hold each weight, through the planes' memory.
__device__ __forceinline__ void StoreSums(const Plan& plan, const Block& block, int pair,
                                          const Sums& sums) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, channel = block.channel + 2 * pair + lane % 2,
            first = block.part * kPartTaps;
  float* lanes = Shared<float>(4 * plan.src.start) + threadIdx.x / 32 * kDiagonals * 32;
  __syncwarp();
#pragma unroll
  for (int d = 0; d < kDiagonals; ++d) lanes[d * 32 + lane] = sums[d];
  __syncwarp();
  float* partials =
      plan.partials() + (int64_t{block.set} * plan.splits + block.split) * p.kernel_size();
  const int taps = block.part + 1 < plan.parts ? kPartTaps : p.width.taps - first;
  for (int tap = lane / 2; tap < taps && channel < p.groups; tap += 16) {
    float sum = 0;
    for (int t = 0; t < 4; ++t) sum += lanes[(tap + t) * 8 + lane % 2 * 4 + t];
    partials[int64_t{first + tap} * p.groups + channel] = sum;
    if (isnan(sum)) ReportNan(plan.b);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kKernelGradBlocksPerSm)
    KernelGradKernel(const __grid_constant__ Plan plan) {
  const Block block(plan);
  Sums sums[kWarpPairs] = {};
#pragma unroll 1
  for (int index = block.split; index < plan.tiles_per_set; index += plan.splits) {
    const Tile tile(plan, block.part, index);
    const PassCopy first_pass(Passes(plan, block.set, block.part, index));
    PlaneCopy<kResultSteps>(plan, block, plan.g.dst, tile.image, tile.first, plan.dst).Store();
    first_pass.Store(0);
    PlaneCopy<kSourceSteps>(plan, block, plan.g.src, tile.image, tile.first_source, plan.src)
        .Store();
    ForEachPass(plan, block, index, [&](const Pass& pass) {
#pragma unroll
      for (int i = 0; i < kWarpPairs; ++i)
        AddPlane<T>(plan, pass, i * kWarps + threadIdx.x / 32, sums[i]);
    });
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kWarpPairs; ++i)
    StoreSums(plan, block, i * kWarps + threadIdx.x / 32, sums[i]);
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream,
                       [](auto zero) { return KernelGradKernel<decltype(zero)>; });
}

}  // namespace rrconv::toeplitz
