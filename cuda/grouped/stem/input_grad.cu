// The stem family's input gradient.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/stem/gradients.h"

namespace rrconv::stem {
namespace {

using Plan = InputGradPlan;
constexpr int kTiles = Plan::kWarpTiles, kInputs = Plan::kInputs;
constexpr int64_t kNoOutput = INT64_MAX;  // in the place of a label

// An operand's 64 channels for a lane, as two vectors of 8. Both operands deal them out alike, and
// their order in a sum is free.
template <typename T>
struct Channels {
  Packed<T, 8> vectors[2];

  // `first` is the lane's, and `count` the channels that are left for all.
  static __device__ __forceinline__ Channels Load(const T* first, int count, bool wanted) {
    const int channel = threadIdx.x % 4 * 8;
    return {{Packed<T, 8>::LoadIf(wanted && channel < count, first),
             Packed<T, 8>::LoadIf(wanted && channel + 32 < count, first + 32)}};
  }
  __device__ __forceinline__ uint32_t word(int i) const { return vectors[i / 4].words[i % 4]; }
};

struct InputTile {
  int set, image, y, x;  // the corner counts strides

  __device__ __forceinline__ explicit InputTile(const Plan& plan) : set(blockIdx.x) {
    x = plan.tiles_across.DivMod(set) * plan.columns;
    y = plan.tiles_down.DivMod(set) * plan.row_groups * kInputs;
    image = plan.images.DivMod(set);
  }

  // The pixel of one of the block's outputs, or -1.
  __device__ __forceinline__ int Output(const Plan& plan, int index) const {
    const int column = x + plan.left + plan.halo_width.DivMod(index), row = y + plan.top + index;
    const bool exists = index < plan.halo_height && InRange(row, plan.p.height.out) &&
                        InRange(column, plan.p.width.out);
    return exists ? row * plan.p.width.out + column : -1;
  }
};

// Lists for each phase the taps that reach it, as tap << 16 | the output that the tap joins to the
// phase's first input. INT_MAX ends a list. Then copies the outputs' labels.
__device__ __forceinline__ void FillTables(const Plan& plan, const InputTile& tile) {
  const Problem& p = plan.p;
  const int taps = p.height.taps * p.width.taps, lane = threadIdx.x % 32;
#pragma unroll 1
  for (int phase = threadIdx.x / 32; phase < plan.phases(); phase += Plan::kWarps) {
    int* links = Shared<int>(Plan::kTable) + phase * (taps + 1);
#pragma unroll 1
    for (int tap = lane; tap - lane < taps; tap += 32) {
      // Both count from one output before the first, so that they are not negative.
      int down = phase, row = tap;
      int x = plan.phases_across.DivMod(down) + p.width.pad -
              plan.window_width.DivMod(row) * p.width.dilation - (plan.left - 1) * p.width.stride;
      int y = down + p.height.pad - Min(row, p.height.taps - 1) * p.height.dilation -
              (plan.top - 1) * p.height.stride;
      const bool reaches =
          (plan.phases_across.DivMod(x) | plan.phases_down.DivMod(y)) == 0 && tap < taps;
      const uint32_t all = __ballot_sync(kAllLanes, reaches);
      if (reaches)
        links[__popc(all & (1u << lane) - 1)] = tap << 16 | (y - 1) * plan.halo_width + x - 1;
      links += __popc(all);
    }
    if (lane == 0) *links = INT_MAX;
  }
  const Side& src = plan.g.src;
  const int* labels = static_cast<const int*>(src.labels) + src.first_label(tile.set, tile.image);
  for (int i = threadIdx.x; i < Plan::kOutputs; i += Plan::kThreads) {
    const int pixel = tile.Output(plan, i);
    Shared<int64_t>(Plan::kLabels)[i] = pixel < 0      ? kNoOutput
                                        : p.labelled() ? __ldg(labels + pixel)
                                                       : 0;
  }
}

// Writes the shares of this warp's outputs, for a group of taps and a slice of the channels.
template <typename T, int kChannels>
__device__ __forceinline__ void WriteShares(const Plan& plan, const uint32_t (&dy)[kTiles][4][4],
                                            const Channels<T> (&weights)[kChannels],
                                            int taps_left) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kTiles * 16;
#pragma unroll
  for (int m = 0; m < kTiles; ++m) {
    if (first + 16 * m >= plan.halo_height * plan.halo_width) break;
    float shares[kPixelChannels][4] = {};
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const uint32_t b[2] = {weights[c].word(k), weights[c].word(k + 1)};
        Mma(T(), shares[c], dy[m][k / 2], b);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tap = lane % 4 * 2 + i % 2, output = first + 16 * m + i / 2 * 8 + lane / 4;
      if (tap < taps_left) {
        Shared<float4>(tap * Plan::kTapBytes)[output] = {shares[0][i], shares[1][i], shares[2][i],
                                                         shares[3][i]};
      }
    }
  }
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(Plan::kThreads, 2)
    CollectKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const InputTile tile(plan);
  const int lane = threadIdx.x % 32, taps = p.height.taps * p.width.taps;
  FillTables(plan, tile);

  int phase = threadIdx.x;
  const int column = plan.columns.DivMod(phase), row = plan.row_groups.DivMod(phase) * kInputs;
  const bool collects = phase < plan.phases();
  const int* links = Shared<int>(Plan::kTable) + phase * (taps + 1);
  const int x = (tile.x + column) * p.width.stride + plan.phases_across.DivMod(phase);
  const auto pixel_of = [&](int i) {
    const int y = (tile.y + row + i) * p.height.stride + phase;
    return collects && y < dst.height && x < dst.width ? y * dst.width + x : -1;
  };
  int own[kInputs] = {};
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    const int* labels = static_cast<const int*>(dst.labels) + dst.first_label(tile.set, tile.image);
    if (p.labelled() && pixel_of(i) >= 0) own[i] = __ldg(labels + pixel_of(i));
  }

  const T* cotangents = static_cast<const T*>(src.values) +
                        src.first_value(tile.set, tile.image) * p.out_per_group + lane % 4 * 8;
  const T* kernel = KeepInRegisters(static_cast<const T*>(plan.b.kernel) +
                                    p.steps.kernel(tile.set, 0) * p.kernel_size() + lane % 4 * 8);
  float sums[kInputs][kChannels] = {};
#pragma unroll 1
  for (int slice = 0; slice < p.out_per_group;
       slice += kGradChannels, kernel += kGradChannels, cotangents += kGradChannels) {
    Channels<T> rows[2 * kTiles], weights[kChannels];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int pixel = tile.Output(plan, threadIdx.x / 32 * kTiles * 16 + 8 * i + lane / 4);
      rows[i] = Channels<T>::Load(Advance(cotangents, pixel, 2 * p.out_per_group),
                                  p.out_per_group - slice, pixel >= 0);
    }
    const auto load_weights = [&](int first_tap) {
      const int tap = Min(first_tap + lane / 4, taps - 1);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const T* line =
            Advance(kernel, tap * p.in_per_group + Min(c, p.in_per_group - 1), 2 * p.out_per_group);
        weights[c] = Channels<T>::Load(line, p.out_per_group - slice, true);
      }
    };
    load_weights(0);
    // An operand needs adjacent registers. A shuffle, unlike a move, is not repeated at each use.
    uint32_t dy[kTiles][4][4];
#pragma unroll
    for (int i = 0; i < 16 * kTiles; ++i) {
      dy[i / 16][i / 4 % 4][i % 4] =
          __shfl_sync(kAllLanes, rows[i / 16 * 2 + i % 2].word(i / 2 % 8), lane);
    }
    const int* link = links;
#pragma unroll 1
    for (int first_tap = 0; first_tap < taps; first_tap += kGroupTaps) {
      WriteShares(plan, dy, weights, taps - first_tap);
      if (first_tap + kGroupTaps < taps) load_weights(first_tap + kGroupTaps);
      __syncthreads();
#pragma unroll 1
      for (; collects && *link >> 16 < first_tap + kGroupTaps; ++link) {
        const int tap = *link >> 16;
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
          const int output = (*link & 0xffff) + (row + i) * plan.halo_width + column;
          const float4 share = Shared<float4>((tap - first_tap) * Plan::kTapBytes)[output];
          const float terms[] = {share.x, share.y, share.z, share.w};
          const bool matches = Shared<int64_t>(Plan::kLabels)[output] == own[i];
#pragma unroll
          for (int c = 0; c < kChannels && matches; ++c) sums[i][c] += terms[c];
        }
      }
      __syncthreads();
    }
  }

  T* dx = static_cast<T*>(plan.g.result) +
          p.dense_steps()(tile.set, tile.image) * dst.pixels() * p.in_per_group;
#pragma unroll
  for (int i = 0; i < kInputs * kChannels; ++i) {
    const int pixel = pixel_of(i / kChannels), c = i % kChannels;
    if (pixel < 0 || c >= p.in_per_group) continue;
    dx[int64_t{pixel} * p.in_per_group + c] =
        T(IsPad(p, own[i / kChannels]) ? 0.f : sums[i / kChannels][c]);
  }
}

}  // namespace

cudaError_t LaunchInputGrad(const InputGradPlan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, Plan::kThreads, stream, [&](auto zero) {
    using T = decltype(zero);
    return plan.p.in_per_group < 4 ? CollectKernel<T, 3> : CollectKernel<T, 4>;
  });
}

}  // namespace rrconv::stem
