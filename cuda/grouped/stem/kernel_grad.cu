// The stem family's kernel gradient.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/stem/gradients.h"

namespace rrconv::stem {
namespace {

using Plan = KernelGradPlan;
constexpr int kSide = Plan::kSide, kGroups = Plan::kWarpGroups;

// Outputs past the edge or under the pad label get zeros for cotangents. So do inputs in the
// padding or under that label, so that nothing there can make a NaN.
template <typename T>
__device__ __forceinline__ void LoadTile(const Plan& plan, int set, int first_channel, int index) {
  const Problem& p = plan.p;
  const int left = plan.tiles_across.DivMod(index) * kSide,
            top = plan.tiles_down.DivMod(index) * kSide;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const int* labels = static_cast<const int*>(src.labels) + src.first_label(set, index);
  const int* own_labels = static_cast<const int*>(dst.labels) + dst.first_label(set, index);

  // A thread copies one vector of each pixel in a column.
  const int column = threadIdx.x / 8, channel = first_channel + threadIdx.x % 8 * 8;
  const T* dy = static_cast<const T*>(dst.values) + dst.first_value(set, index) * p.out_per_group +
                Min(channel, p.out_per_group - 8);
  const int corner = top * dst.width + left + column;
  const int rows = left + column < dst.width ? Min(dst.height - top, kSide) : 0;
  uint32_t live = (1u << rows) - 1;
  if (p.has_pad_label) {
#pragma unroll
    for (int row = 0; row < kSide; ++row) {
      const int* label = Advance(own_labels, corner + row * dst.width, sizeof(int));
      if (row < rows && __ldg(label) == p.pad_label) live &= ~(1 << row);
    }
  }
#pragma unroll
  for (int row = 0; row < kSide; ++row) {
    CopyAsync<16>((row * kSide + column) * Plan::kRowBytes + threadIdx.x % 8 * 16,
                  Advance(dy, row < rows ? corner + row * dst.width : 0, 2 * p.out_per_group),
                  TestBit(live, row));
  }
  for (int row = threadIdx.x % 8; p.labelled() && row < kSide; row += 8) {
    CopyAsync<4>(Plan::kOwnLabels + (row * kSide + column) * 4,
                 own_labels + (row < rows ? corner + row * dst.width : 0), row < rows);
  }

  constexpr int kBatch = 4;
  const uint16_t* x =
      static_cast<const uint16_t*>(src.values) + src.first_value(set, index) * p.in_per_group;
#pragma unroll 1
  for (int first = threadIdx.x; first < plan.box_pixels; first += kBatch * kThreads) {
    uint32_t values[kBatch][kPixelChannels];
    int seen[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int row = Min(first + i * kThreads, plan.box_pixels - 1);
      const int across = left * p.width.stride - p.width.pad + plan.box_width.DivMod(row);
      const int down = top * p.height.stride - p.height.pad + row;
      const bool inside = InRange(down, src.height) && InRange(across, src.width);
      const int pixel = inside ? down * src.width + across : 0;
      const uint16_t* address = Advance(x, pixel, 2 * p.in_per_group);
      seen[i] = p.labelled() ? __ldg(labels + pixel) : 0;
#pragma unroll
      for (int c = 0; c < kPixelChannels; ++c)
        values[i][c] = inside && c < p.in_per_group ? __ldg(address + c) : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int slot = Min(first + i * kThreads, plan.box_pixels - 1);
      const uint2 pixel = {values[i][0] | values[i][1] << 16, values[i][2] | values[i][3] << 16};
      if (slot != first + i * kThreads) continue;
      Shared<uint2>(Plan::kBox)[slot] = IsPad(p, seen[i]) ? uint2{} : pixel;
      Shared<int>(plan.labels_offset())[slot] = seen[i];
    }
  }
  AwaitCopies();
}

// Brings a tile into the L2 cache, so that `LoadTile` will wait less.
__device__ __forceinline__ void PrefetchTile(const Plan& plan, int set, int first_channel,
                                             int index) {
  const Problem& p = plan.p;
  const int left = plan.tiles_across.DivMod(index) * kSide,
            top = plan.tiles_down.DivMod(index) * kSide;
  const auto prefetch = [&](const Side& side, int y, int x, int channels, int channel) {
    const int pixel = Max(Min(y, side.height - 1), 0) * side.width + Max(Min(x, side.width - 1), 0);
    Prefetch(static_cast<const uint16_t*>(side.values) +
             (side.first_value(set, index) + pixel) * channels + channel);
    if (p.labelled())
      Prefetch(static_cast<const int*>(side.labels) + side.first_label(set, index) + pixel);
  };
#pragma unroll 1
  for (int i = threadIdx.x; i < kSide * kSide; i += kThreads) {
    prefetch(plan.g.dst, top + i / kSide, left + i % kSide, p.out_per_group, first_channel);
  }
#pragma unroll 1
  for (int i = threadIdx.x * 8; i < plan.box_pixels; i += kThreads * 8) {
    int row = i;
    const int x = left * p.width.stride - p.width.pad + plan.box_width.DivMod(row);
    prefetch(plan.g.src, top * p.height.stride - p.height.pad + row, x, p.in_per_group, 0);
  }
}

// Element [group][c][m][2 * h + e] belongs to output channel 16 * m + 8 * h + lane / 4 of the slice
// and tap 2 * (lane % 4) + e of the group.
template <int kChannels>
using Sums = float[kGroups][kChannels][kGradChannels / 16][4];

// Of the 16 terms of a step, lane % 4 supplies the pixels lane % 4 + 4 * i, for tap lane / 4.
template <typename T, int kChannels>
__device__ __forceinline__ void AddRow(const Plan& plan, int row, const int (&taps)[kGroups],
                                       int groups, Sums<kChannels>& sums) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32;
  const int pixel =
      lane / 16 * 8 + lane % 2 * 4 + lane % 8 / 2;  // of term lane / 16 * 8 + lane % 8
  uint32_t a[kGradChannels / 16][4];
#pragma unroll
  for (int m = 0; m < kGradChannels / 16; ++m) {
    LoadMatrices<4, true>(a[m],
                          (row * kSide + pixel) * Plan::kRowBytes + 32 * m + lane / 8 % 2 * 16);
  }
  int own[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    own[i] = p.labelled() ? Shared<int>(Plan::kOwnLabels)[row * kSide + lane % 4 + 4 * i] : 0;
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group >= groups) break;
    uint2 x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot =
          taps[group] + row * p.height.stride * plan.box_width + 4 * i * p.width.stride;
      x[i] = Shared<uint2>(Plan::kBox)[slot];
      if (p.labelled() && Shared<int>(plan.labels_offset())[slot] != own[i]) x[i] = {};
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const auto pair = [&](int i) {
        return __byte_perm(c < 2 ? x[i].x : x[i].y, c < 2 ? x[i + 1].x : x[i + 1].y,
                           c % 2 ? 0x7632 : 0x5410);
      };
      const uint32_t b[2] = {pair(0), pair(2)};
#pragma unroll
      for (int m = 0; m < kGradChannels / 16; ++m) Mma(T(), sums[group][c][m], a[m], b);
    }
  }
}

template <typename T, int kChannels>
__global__ void __launch_bounds__(kThreads, kChannels < 4 ? Plan::kBlocksPerSm : 2)
    SumKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, row_warp = warp / plan.tap_warps;
  int set = blockIdx.x;
  const int first_channel = plan.slices.DivMod(set) * kGradChannels;
  const int first_tap =
      (plan.tap_parts.DivMod(set) * plan.tap_warps + warp % plan.tap_warps) * kGroups * kGroupTaps;
  const int split = plan.splits.DivMod(set), all_taps = p.taps();
  int taps[kGroups];  // the slots of this lane's, for the tile's first pixel
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    int y = Min(first_tap + group * kGroupTaps + lane / 4, all_taps - 1);
    const int x = plan.window_width.DivMod(y);
    taps[group] =
        y * p.height.dilation * plan.box_width + x * p.width.dilation + lane % 4 * p.width.stride;
  }

  Sums<kChannels> sums = {};
#pragma unroll 1
  for (int index = split; index < plan.tiles_per_set; index += plan.splits) {
    LoadTile<T>(plan, set, first_channel, index);
    __syncthreads();
    if (index + plan.splits < plan.tiles_per_set)
      PrefetchTile(plan, set, first_channel, index + plan.splits);
#pragma unroll 1
    for (int row = row_warp; row < kSide; row += plan.row_warps()) {
      AddRow<T, kChannels>(plan, row, taps, (all_taps - first_tap + kGroupTaps - 1) / kGroupTaps,
                           sums);
    }
    __syncthreads();
  }

  float* partials =
      static_cast<float*>(plan.b.scratch) +
      ((int64_t{set} * plan.splits + split) * plan.row_warps() + row_warp) * p.kernel_size();
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < sizeof(sums) / sizeof(float); ++i) {
    const int e = i % 2, h = i / 2 % 2, m = i / 4 % 4, c = i / 16 % kChannels,
              group = i / 16 / kChannels;
    const int tap = first_tap + group * kGroupTaps + lane % 4 * 2 + e;
    const int channel = first_channel + 16 * m + 8 * h + lane / 4;
    if (tap < all_taps && c < p.in_per_group && channel < p.out_per_group) {
      partials[(tap * p.in_per_group + c) * p.out_per_group + channel] =
          sums[group][c][m][2 * h + e];
      has_nan |= isnan(sums[group][c][m][2 * h + e]);
    }
  }
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchKernelGrad(const KernelGradPlan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream, [&](auto zero) {
    using T = decltype(zero);
    return plan.p.in_per_group < 4 ? SumKernel<T, 3> : SumKernel<T, 4>;
  });
}

}  // namespace rrconv::stem
