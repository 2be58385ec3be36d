// The toeplitz family's forward pass and input gradient.
#include "cuda/common/epilogue.cuh"
#include "cuda/depthwise/mma/toeplitz/tile.cuh"

namespace rrconv::toeplitz {
namespace {

constexpr int kLeadingZeros = 8;  // before a pair's first weight

// Lane 4 * r + t has both channels of token t of each quad, in the rows r and r + 8.
using Sums = float[kQuads][4];

__device__ __forceinline__ void LoadWeights(const Plan& plan, const Block& block) {
  const Problem& p = plan.p;
  const uint32_t* kernel = static_cast<const uint32_t*>(plan.b.kernel) +
                           (p.steps.kernel(block.set, 0) * p.kernel_size() + block.channel) / 2;
  const int pair = threadIdx.x % kPairs;
#pragma unroll 4
  for (int i = threadIdx.x / kPairs; i < plan.weight_pitch(); i += kThreads / kPairs) {
    const int tap = plan.g.transposed ? p.width.taps - 1 - (i - kLeadingZeros) : i - kLeadingZeros;
    const bool exists = InRange(tap, p.width.taps) && block.channel + 2 * pair < p.groups;
    *Words(plan.dst.start + pair * plan.weight_pitch() + i) =
        exists ? __ldg(kernel + int64_t{tap} * p.groups / 2 + pair) : 0;
  }
}

// Adds what one segment of the source gives. Its quad s meets quad u of the sums on the *diagonal*
// s - u, and only the diagonals from kLowest to kHighest have weights.
template <typename T, int kLowest, int kHighest>
__device__ __forceinline__ void AddSegment(const Pass& pass, uint32_t rows, const uint32_t* weights,
                                           int segment, Sums& sums) {
  const int lane = FreshThreadIndex() % 32;
  const uint32_t channel = lane & 4 ? 0xffff0000 : 0xffff;
  const uint32_t kept =
      *reinterpret_cast<const uint16_t*>(pass.sources[segment][lane % 4][lane / 4]);
  uint32_t diagonals[2 * kQuads - 1], source[kQuads][2];
#pragma unroll
  for (int s = 0; s < kQuads; s += 2)
    LoadMatricesAt<4>(source[s], rows + 4 * (segment * kSegmentPitch + 4 * s));
#pragma unroll
  for (int d = 1 - kQuads; d < kQuads; ++d) {
    diagonals[d + kQuads - 1] =
        kLowest <= d && d <= kHighest ? weights[segment * kSegmentTokens + 4 * d] & channel : 0;
  }
#pragma unroll
  for (int i = 0; i < 2 * kQuads; ++i) {
    if (!TestBit(kept, i)) source[i % kQuads][i / kQuads] = 0;
  }
#pragma unroll
  for (int s = 0; s < kQuads; s += 2) {
#pragma unroll
    for (int u = 0; u < kQuads; ++u) {
      if (kLowest <= s + 1 - u && s - u <= kHighest)
        Mma(T(), sums[u], source[s], diagonals + s - u + kQuads - 1);
    }
  }
}

// The epilogue's vector i is of quad i / 2, in the lane's row i % 2.
template <typename T>
struct PassOutputs : BasicOutputs {
  using Vector = Packed<T, 2>;

  const Plan& plan;
  const Pass& pass;
  int set, image, first, channel, plane;
  int r = FreshThreadIndex() % 32 / 4, t = FreshThreadIndex() % 4;
  uint32_t taken = *reinterpret_cast<const uint16_t*>(pass.results[t][r]);
  uint32_t segments[2] = {pass.segments[r][0], pass.segments[r][1]};
  uint32_t live = *reinterpret_cast<const uint16_t*>(pass.is_live[r]);

  __device__ __forceinline__ bool Takes(int i) const {
    return TestBit(taken, i % 2 * kQuads + i / 2);
  }
  __device__ __forceinline__ bool AllLive() const { return !plan.p.has_pad_label; }
  __device__ __forceinline__ bool Live(int i) const { return TestBit(live, i % 2 * 8); }

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
    const Vector values = Vector::Load(static_cast<const T*>(bias.data) +
                                       bias.steps(set, image) * plan.p.groups + channel);
    const float pair[2] = {values[0], values[1]};
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) f(i / 2, i % 2, pair[i % 2]);
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
    const int64_t token = residual.steps(set, image) * plan.g.dst.width + first + t;
    const T* start = static_cast<const T*>(residual.data) + token * plan.p.groups + channel;
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      const Vector values = Vector::LoadIf(
          Takes(i),
          Advance(start, segments[i % 2] * kSegmentTokens + i / 2 * 4, 2 * plan.p.groups));
      f(i, 0, values[0]), f(i, 1, values[1]);
    }
  }
  __device__ __forceinline__ void Store(int i, const Vector& vector) const {
    uint32_t* row = Words(plane + segments[i % 2] * kSegmentPitch + t);
    if (Takes(i)) row[i / 2 * 4] = vector.words[0];
  }
};

// Results replace the source one segment earlier in its plane, where no later job reads.
__device__ __forceinline__ int ResultPlane(const Plan& plan, int pair) {
  return plan.src.Plane(pair) - kSegmentPitch;
}

// Returns whether any result may be NaN.
template <typename T>
__device__ __forceinline__ bool ConvolvePlane(const Plan& plan, const Block& block,
                                              const Tile& tile, const Pass& pass, int pair) {
  // Lane 4 * r + t has the weight from token t of a source quad to channel r % 2 of token r / 2.
  const int lane = FreshThreadIndex() % 32;
  const uint32_t* weights =
      Words(plan.dst.start + pair * plan.weight_pitch() + kLeadingZeros + lane % 4 - lane / 8);
  const uint32_t rows = RowAddress(pass, plan.src.Plane(pair));
  Sums sums = {};
  AddSegment<T, 0, kQuads>(pass, rows, weights, 0, sums);
#pragma unroll 1
  for (int segment = 1; segment < plan.reach; ++segment)
    AddSegment<T, -kQuads, kQuads>(pass, rows, weights, segment, sums);
  AddSegment<T, -kQuads, 0>(pass, rows, weights, plan.reach, sums);
  __syncwarp();
  const PassOutputs<T> outputs = {{},
                                  plan,
                                  pass,
                                  block.set,
                                  tile.image,
                                  tile.first,
                                  block.channel + 2 * pair,
                                  ResultPlane(plan, pair)};
  // A plane has room for one result, so kept sums are activated as they leave it.
  Epilogue epilogue = Epilogue::Of(plan.p, plan.b);
  if (plan.p.keeps_sums) epilogue.activation = Activation::kNone;
  return Finish(epilogue, outputs, reinterpret_cast<float (&)[2 * kQuads][2]>(sums));
}

template <typename T>
__device__ __forceinline__ void StoreResults(const Plan& plan, const Block& block,
                                             const Tile& tile) {
  const Mover mover;
  const int channels = plan.p.groups, channel = block.channel + 2 * mover.pair;
  const int64_t row =
      plan.p.dense_steps()(block.set, tile.image) * plan.g.dst.width * channels + channel;
#pragma unroll
  for (int step = 0; step < kResultSteps * Mover::kTokenStep; step += Mover::kTokenStep) {
    if (step + mover.token >= plan.dst.tokens()) break;
    Packed<T, 8> quads[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      quads[w] = Packed<T, 8>::template Load<true>(reinterpret_cast<T*>(
          Words(ResultPlane(plan, mover.pair) + w * plan.src.pitch + InPlane(step + mover.token))));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = tile.first + step + mover.token + i;
      Packed<T, 8> values = {
          {quads[0].words[i], quads[1].words[i], quads[2].words[i], quads[3].words[i]}};
      const auto store = [&](void* array) {
        values.StoreIf(channel < channels && token < plan.g.dst.width,
                       Advance(static_cast<T*>(array) + row, token, 2 * channels));
      };
      if (plan.p.keeps_sums) {
        store(plan.b.sums);
        float sums[8];
#pragma unroll
        for (int c = 0; c < 8; ++c) sums[c] = values[c];
        Activate<8>(plan.p.activation, sums);
        values = Packed<T, 8>::Round(sums);
      }
      store(plan.g.result);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kGatherBlocksPerSm)
    GatherKernel(const __grid_constant__ Plan plan) {
  const Block block(plan);
  LoadWeights(plan, block);
  bool has_nan = false;
#pragma unroll 1
  for (int index = block.split; index < plan.tiles_per_set; index += plan.splits) {
    const Tile tile(plan, 0, index);
    const PassCopy first_pass(Passes(plan, block.set, 0, index));
    const PlaneCopy<kSourceSteps> source(plan, block, plan.g.src, tile.image, tile.first_source,
                                         plan.src);
    __syncthreads();  // the last tile's results have been read
    first_pass.Store(0);
    source.Store();
    ForEachPass(plan, block, index, [&](const Pass& pass) {
#pragma unroll 1
      for (int pair = FreshThreadIndex() / 32;
           pair < kPairs && block.channel + 2 * pair < plan.p.groups; pair += kWarps) {
        has_nan |= ConvolvePlane<T>(plan, block, tile, pass, pair);
      }
    });
    __syncthreads();
    StoreResults<T>(plan, block, tile);
  }
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream,
                       [](auto zero) { return GatherKernel<decltype(zero)>; });
}

}  // namespace rrconv::toeplitz
