// The gemm family: convolution as a matrix product that is never written out, for any groups.
// tiling.h has the terms. A tap that does not count reads zeros in place of its slot, so labels
// cost no arithmetic. Zeros times an infinity or a NaN would spoil sums that should not have seen
// it, so every NaN result is computed again, tap by tap.
#pragma once

#include <optional>

#include "cuda/common/gather.h"
#include "cuda/gemm/tiling.h"

namespace rrconv::gemm {

// Shared memory starts with zeros, and a block takes no more than every GPU from sm_80 can give it.
constexpr int kZeroBytes = 512, kMaxSharedBytes = 99 << 10;

// The tables of tile.cuh, and the size of their entries.
struct ChartEntry;
constexpr int kPatchBytes = 64, kChartBytes = 16, kPlaceBytes = 8, kTermBytes = 8;

// How many blocks of this size run on a multiprocessor, if their registers allow `most`.
constexpr int Resident(int most, int shared_bytes) {
  return Min(most, (228 << 10) / (shared_bytes + 1024));
}

// How much slower blocks are for there being too few of them to hide each other's waits.
constexpr double Crowding(int most, int shared_bytes) {
  return 0.6 + 0.4 * most / Max(Resident(most, shared_bytes), 1);
}

// Hands out offsets in shared or scratch memory.
template <typename Offset>
struct Arena {
  Offset size = 0;

  Offset Take(int64_t bytes, int alignment = 128) {
    const Offset offset = RoundUp(size, alignment);
    size = offset + RoundUp(bytes, alignment);
    return offset;
  }
};

// What the labels say, in scratch memory. Null without labels.
struct Survey {
  // (sets, chunks, patches, rows of a patch). Bit t says that tap t of the chunk counts for the
  // row, and kLiveBit that the row's label is not the pad label.
  uint32_t* bits = nullptr;
  // Only with a pad label: each set's patches, first those with work to do, and how many they are.
  int *order = nullptr, *busy = nullptr;
  uint8_t* is_busy = nullptr;
};
constexpr uint32_t kLiveBit = 1u << kMaxChunkTaps;

size_t SurveyBytes(const Problem& p, const Tiling& tiling);
cudaError_t LaunchSurvey(const Problem& p, const Gather& g, const Tiling& tiling, void* scratch,
                         cudaStream_t stream, Survey& survey);

// The forward pass and the input gradient. A block computes 256 rows of a *slice* of the columns:
// `fragments` x 8 channels of each of `bundles` bundles. It goes through the chunks, and in each
// through the *parts* of a bundle's source channels; a box and its weights make a *stage*.
constexpr int kGatherRows = 256, kMaxPoolTaps = 64;

struct GatherShape {
  int bundles, fragments;

  RR_HOST_DEVICE constexpr int columns() const { return 8 * bundles * fragments; }
  RR_HOST_DEVICE constexpr bool Suits(size_t value_bytes, bool tensor_cores) const {
    return columns() * value_bytes % kUnitBytes == 0 && (tensor_cores || columns() <= 32);
  }
  RR_HOST_DEVICE constexpr int Residency(size_t value_bytes, bool tensor_cores,
                                         bool warpgroups = true) const {
    if (columns() > 32) return warpgroups && value_bytes < 4 ? 3 : 2;
    return tensor_cores ? 4 : 3;
  }
};
constexpr GatherShape kGatherShapes[] = {{1, 1}, {1, 2}, {1, 3}, {1, 4}, {1, 8}, {2, 2}, {4, 1}};

struct GatherPlan {
  Tiling tiling;
  Bundling bundling;
  int shape;  // in kGatherShapes
  Divisor slices, bundle_slices, parts, tiles;
  Units src, dst;
  int channels;      // of the destination
  int steps;         // in a stage; a step multiplies two units
  int weight_bytes;  // of a stage: (units, fragments, 8 columns, a unit)
  int cells;         // pooling windows in a tile
  bool pool_is_padded;

  int pool_rows[kMaxPoolTaps];  // of a window's positions, from its first
  struct {
    int terms, patches, rows, cells, bits, slots, stages, stage_bytes, size;
  } shared;

  RR_HOST_DEVICE int stages() const { return tiling.chunks * parts; }
  RR_HOST_DEVICE int64_t slice_weight_bytes() const { return int64_t{stages()} * weight_bytes; }
};

// Null if the pooling windows do not fit a tile.
std::optional<GatherPlan> PlanGather(const Problem& p, const Walks& walks);

struct GatherArgs {
  Problem p;
  Buffers b;
  Gather g;
  GatherPlan plan;
  Survey survey;
  int64_t src_set_bytes, dst_set_bytes;  // from one set to the next
  // Whether each thread holds whole pooling windows, and takes their maxima before anything else.
  bool pools_sums;
  // In scratch memory, and written by LaunchPreparation.
  char* weights;     // (kernels, slices, stages, weight_bytes)
  uint32_t* biases;  // (biases, slices, columns), in the type of the sums
  char* terms;
  ChartEntry *slot_chart, *row_chart, *cell_chart;
};

size_t PreparationBytes(const Problem& p, const GatherPlan& plan);
cudaError_t LaunchPreparation(GatherArgs& args, void* scratch, cudaStream_t stream);
template <typename T, bool kTensorCores>
cudaError_t LaunchGather(const GatherArgs& args, cudaStream_t stream);

// The kernel gradient sums over rows. Its own rows are *strands*, each a tap and 8 input channels.
// A warp holds 2 x `m` strands by `n` x 8 output channels of one bundle. A block takes one *job*
// (some bundles, a chunk, a part of the input channels and a slice of the output channels) over
// every `splits`-th tile.
struct GradShape {
  int m, n;

  RR_HOST_DEVICE constexpr int Residency() const { return m * n > 21 ? 2 : m * n > 10 ? 3 : 4; }
  // Whether all warps have the same output channels, which Hopper then multiplies in one go.
  RR_HOST_DEVICE constexpr bool shares_columns() const { return n == 8; }
};
constexpr GradShape kGradShapes[] = {{5, 1}, {5, 2}, {5, 4}, {7, 3}, {5, 8}};

struct GradPlan {
  Tiling tiling;
  Bundling bundling;
  int shape;  // in kGradShapes
  int rows;   // in a tile, a multiple of 16
  int block_bundles;
  Divisor m_warps, n_warps;
  Divisor octets;  // of input channels in a part
  Divisor slices, parts, chunks, bundle_runs, splits;
  int wave;  // blocks that run at once
  Units x, dy;
  struct {
    int slot_chart, row_chart, offsets, patches, slots, rows, stages, dy, bits, stage_bytes, size;
  } shared;

  size_t partial_bytes() const {
    return size_t{16} * wave * kThreads * kGradShapes[shape].m * kGradShapes[shape].n;
  }
  int64_t jobs() const { return int64_t{slices} * parts * chunks * bundle_runs; }
};

GradPlan PlanKernelGrad(const Problem& p, const Walks& walks);

struct GradArgs {
  Problem p;
  Buffers b;
  Gather g;
  GradPlan plan;
  Survey survey;
  float4* partials;  // (blocks of a wave, m, n, threads)
};

cudaError_t LaunchKernelGrad(const GradArgs& args, cudaStream_t stream);

inline bool UsesTensorCores(const Problem& p) { return p.type != ValueType::kF32 || p.tf32; }

// Cycles that a warp's 16 x 8 x 32-byte product takes on an H100.
inline double ProductCycles(const Problem& p, bool warpgroup) {
  return !UsesTensorCores(p) ? 40 : warpgroup ? 4 : 7;
}

}  // namespace rrconv::gemm
