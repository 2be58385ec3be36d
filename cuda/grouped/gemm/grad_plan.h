// The kernel gradient is a product that sums over pixels. Its rows are (tap, input channel) and
// come in *tap octets*: one tap of 8 input channels. A warp holds 2 x `m` of those by `n` x 8
// output channels of one supergroup. A block takes one work item (some supergroups, a chunk, a part
// of the input channels and a slice of the output channels) over every `splits`-th tile, as in
// split-K.
#pragma once

#include <optional>

#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::gemm {

struct GradShape {
  int m, n;

  RR_HOST_DEVICE constexpr int BlocksPerSm() const { return m * n > 21 ? 2 : m * n > 10 ? 3 : 4; }
  // Whether all warps have the same output channels, which Hopper then multiplies in one go.
  RR_HOST_DEVICE constexpr bool shares_columns() const { return n >= 8; }
  constexpr bool operator==(GradShape other) const { return m == other.m && n == other.n; }
};
constexpr GradShape kGradShapes[] = {{5, 1}, {5, 2}, {5, 4}, {7, 3}, {5, 8}};

constexpr uint8_t kNoPosition = 127;

struct GradPlan {
  Tiling tiling;
  GroupMerge merge;
  GradShape shape;
  int rows;  // in a tile, a multiple of 16
  int block_supergroups;
  FastDivisor m_warps, n_warps;
  FastDivisor octets;  // of input channels in a part
  FastDivisor slices, parts, chunks, supergroup_runs, splits;
  int last_splits;  // in the last wave, where a planner may ask for more
  int wave;         // blocks that run at once
  double cycles;    // as estimated
  VectorLayout x, dy;
  // In a backward pass through a pool, a window owns all rows up to the next window, gaps included.
  // For each there is its distance from the first, and its position in the window or kNoPosition.
  int pool_windows, pool_window_rows;
  uint8_t pool_window_offsets[kMaxPoolTaps], pool_window_positions[kMaxPoolTaps];
  struct {
    int slot_coords, row_coords, offsets, patches, slots, rows, stages, dy, bits, stage_bytes, size;
    int pool_window_coords, pool_windows, output, pooled_dy, winners;  // for output_grad.cuh
  } shared;

  size_t partial_bytes() const { return size_t{16} * wave * kThreads * shape.m * shape.n; }
  int64_t items() const { return int64_t{slices} * parts * chunks * supergroup_runs; }

  // Splits each work item at least `wanted` ways, in waves of at most `capacity` blocks.
  void Split(int sets, int64_t capacity, int64_t wanted = 1) {
    const int64_t all = sets * items();
    splits = last_splits = std::clamp<int64_t>(std::max(wanted, capacity / all), 1, tiling.tiles());
    wave = std::min(all, capacity / splits) * splits;
  }
};

// How a block's warps share out its work item.
struct Warps {
  int supergroups, m, n;
};

// Everything but the tiling and what follows from it, for parts of at most so many octets.
GradPlan DraftGrad(const Problem& p, const GroupMerge& merge, GradShape shape, const Warps& warps,
                   int most_octets);

std::optional<GradPlan> PlanKernelGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps);

// The scratch memory has the partial sums of the kernel, any of the bias, and the label masks.
inline size_t BiasPartialBytes(const Problem& p, const GradPlan& plan) {
  return p.has_output ? RoundUp(sizeof(float) * p.sets * plan.splits * p.out_channels(), 128) : 0;
}
inline size_t ScratchBytes(const Problem& p, const GradPlan& plan) {
  return plan.partial_bytes() + BiasPartialBytes(p, plan) + LabelMaskBytes(p, plan.tiling);
}

// What output_grad.cuh needs in a backward pass. The dy of the buffers beside it is then dz.
struct OutputGrad {
  const void *dy = nullptr, *output = nullptr;
  int64_t set_size;      // of those and of the winners
  float* bias_partials;  // (sets, splits, channels)
};

struct GradArgs {
  Problem p;
  Buffers b;
  Gather g;
  GradPlan plan;
  LabelMasks masks;
  float4* partials;  // (blocks of a wave, m, n, threads)
  OutputGrad output_grad;
};

cudaError_t LaunchKernelGrad(const GradArgs& args, const GradPlan&, cudaStream_t stream);
cudaError_t LaunchFinish(const GradArgs& args, int first_block, int blocks, cudaStream_t stream);

// Calls `launch(args, first_block, blocks)` for each wave of blocks and finishes its sums, so that
// the next wave can reuse their memory.
template <typename Launch>
cudaError_t LaunchWaves(GradArgs args, cudaStream_t stream, Launch launch) {
  GradPlan& plan = args.plan;
  const int64_t items = args.p.sets * plan.items(), in_wave = plan.wave / plan.splits;
  if (items * Max(plan.splits, plan.last_splits) > INT_MAX) return cudaErrorInvalidConfiguration;
  for (int64_t first = 0; first < items; first += in_wave) {
    if (first + in_wave >= items) plan.splits = plan.last_splits;
    const int first_block = first * plan.splits;
    const int blocks = std::min(in_wave, items - first) * plan.splits;
    RR_RETURN_IF_ERROR(launch(args, first_block, blocks));
    RR_RETURN_IF_ERROR(LaunchFinish(args, first_block, blocks, stream));
  }
  return cudaSuccess;
}

}  // namespace rrconv::gemm
