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

  static __device__ __forceinline__ Channels Load(const T* row, int first, int count, bool wanted) {
    const int channel = first + threadIdx.x % 4 * 8;
    return {{Packed<T, 8>::LoadIf(wanted && channel < count, row + channel),
             Packed<T, 8>::LoadIf(wanted && channel + 32 < count, row + channel + 32)}};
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
    const bool exists = index < plan.halo_height && InRange(row, plan.p.height.out) && InRange(column, plan.p.width.out);
    return exists ? row * plan.p.width.out + column : -1;
  }
};

// For each phase and tap: the output that it joins to the phase's first input, or -1.
__device__ __forceinline__ void FillTables(const Plan& plan, const InputTile& tile) {
  const Problem& p = plan.p;
  const int taps = p.height.taps * p.width.taps;
  for (int i = threadIdx.x; i < plan.phases() * taps; i += Plan::kThreads) {
    int phase = i / taps, tap = i % taps;
    const int x = plan.phases_across.DivMod(phase) + p.width.pad - plan.window_width.DivMod(tap) * p.width.dilation;
    const int y = phase + p.height.pad - tap * p.height.dilation;
    const bool reaches = x % p.width.stride == 0 && y % p.height.stride == 0;
    Shared<int>(Plan::kTable)[i] =
        reaches ? (y / p.height.stride - plan.top) * plan.halo_width + x / p.width.stride - plan.left : -1;
  }
  const Side& src = plan.g.src;
  const int* labels = static_cast<const int*>(src.labels) + src.first_label(tile.set, tile.image);
  for (int i = threadIdx.x; i < Plan::kOutputs; i += Plan::kThreads) {
    const int pixel = tile.Output(plan, i);
    Shared<int64_t>(Plan::kLabels)[i] = pixel < 0 ? kNoOutput : p.labelled() ? __ldg(labels + pixel) : 0;
  }
}

// Writes the shares of this warp's outputs, for a group of taps and a slice of the channels.
template <typename T, int kChannels>
__device__ __forceinline__ void WriteShares(const Plan& plan, const Channels<T> (&dy)[kTiles][2],
                                            const Channels<T> (&weights)[kChannels], int taps_left) {
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kTiles * 16;
#pragma unroll
  for (int m = 0; m < kTiles; ++m) {
    if (first + 16 * m >= plan.halo_height * plan.halo_width) break;
    float shares[kPixelChannels][4] = {};
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
      const uint32_t a[4] = {dy[m][0].word(k), dy[m][1].word(k), dy[m][0].word(k + 1), dy[m][1].word(k + 1)};
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const uint32_t b[2] = {weights[c].word(k), weights[c].word(k + 1)};
        Mma(T(), shares[c], a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int tap = lane % 4 * 2 + i % 2, output = first + 16 * m + i / 2 * 8 + lane / 4;
      if (tap < taps_left) {
        Shared<float4>(tap * Plan::kTapBytes)[output] = {shares[0][i], shares[1][i], shares[2][i], shares[3][i]};
      }
    }
  }
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(Plan::kThreads, 2) CollectKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const InputTile tile(plan);
  const int lane = threadIdx.x % 32, taps = p.height.taps * p.width.taps;
  FillTables(plan, tile);

  int phase = threadIdx.x;
  const int column = plan.columns.DivMod(phase), row = plan.row_groups.DivMod(phase) * kInputs;
  const bool collects = phase < plan.phases();
  const int* table = Shared<int>(Plan::kTable) + phase * taps;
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

  const T* cotangents = static_cast<const T*>(src.values) + src.first_value(tile.set, tile.image) * p.out_per_group;
  const T* kernel = static_cast<const T*>(plan.b.kernel) + p.steps.kernel(tile.set, 0) * p.kernel_size();
  float sums[kInputs][kChannels] = {};
#pragma unroll 1
  for (int slice = 0; slice < p.out_per_group; slice += kGradChannels) {
    Channels<T> dy[kTiles][2], weights[kChannels];
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int pixel = tile.Output(plan, threadIdx.x / 32 * kTiles * 16 + 8 * i + lane / 4);
      dy[i / 2][i % 2] = Channels<T>::Load(Advance(cotangents, pixel, 2 * p.out_per_group), slice, p.out_per_group, pixel >= 0);
    }
    const auto load_weights = [&](int first_tap) {
      const int tap = Min(first_tap + lane / 4, taps - 1);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const T* line = kernel + (tap * p.in_per_group + Min(c, p.in_per_group - 1)) * p.out_per_group;
        weights[c] = Channels<T>::Load(line, slice, p.out_per_group, true);
      }
    };
    load_weights(0);
#pragma unroll 1
    for (int first_tap = 0; first_tap < taps; first_tap += kGroupTaps) {
      WriteShares(plan, dy, weights, taps - first_tap);
      if (first_tap + kGroupTaps < taps) load_weights(first_tap + kGroupTaps);
      __syncthreads();
#pragma unroll 1
      for (int tap = first_tap; collects && tap < Min(first_tap + kGroupTaps, taps); ++tap) {
        if (table[tap] < 0) continue;
#pragma unroll
        for (int i = 0; i < kInputs; ++i) {
          const int output = table[tap] + (row + i) * plan.halo_width + column;
          const float4 share = Shared<float4>((tap - first_tap) * Plan::kTapBytes)[output];
          const float terms[] = {share.x, share.y, share.z, share.w};
          const bool matches = Shared<int64_t>(Plan::kLabels)[output] == own[i];
#pragma unroll
          for (int c = 0; c < kChannels; ++c) sums[i][c] += matches ? terms[c] : 0.f;
        }
      }
      __syncthreads();
    }
  }

  T* dx = static_cast<T*>(plan.g.result) + p.dense_steps()(tile.set, tile.image) * dst.pixels() * p.in_per_group;
#pragma unroll
  for (int i = 0; i < kInputs * kChannels; ++i) {
    const int pixel = pixel_of(i / kChannels), c = i % kChannels;
    if (pixel < 0 || c >= p.in_per_group) continue;
    dx[int64_t{pixel} * p.in_per_group + c] = T(IsPad(p, own[i / kChannels]) ? 0.f : sums[i / kChannels][c]);
  }
}

}  // namespace

cudaError_t LaunchInputGrad(const InputGradPlan& plan, cudaStream_t stream) {
  return WithConstant<3, 4>(Max(plan.p.in_per_group, 3), [&](auto channels) {
    const auto kernel = plan.p.type == ValueType::kF16 ? CollectKernel<__half, channels.value>
                                                       : CollectKernel<__nv_bfloat16, channels.value>;
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kPortableSharedBytes));
    return Enqueue(kernel, plan.blocks(), Plan::kThreads, plan.shared_bytes(), stream, plan);
  });
}

}  // namespace rrconv::stem
