// The forward pass and the input gradient. A block computes 256 rows of a *slice* of the columns:
// `fragments` x 8 channels of each of `supergroups` supergroups, in one stride phase. Its main loop
// goes through the chunks of the window, and in each through the *parts* of a supergroup's source
// channels. A box and its weights make one *stage* of that loop.
#pragma once

#include <optional>

#include "cuda/common/kept_taps.h"
#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::gemm {

constexpr int kGatherRows = kMaxTileRows;

struct GatherShape {
  int supergroups, fragments;
  // Whether the channels are dealt out to the columns so that a thread's sums make whole vectors.
  bool dealt = false;

  RR_HOST_DEVICE constexpr int columns() const { return 8 * supergroups * fragments; }
  RR_HOST_DEVICE constexpr bool Suits(size_t value_bytes, bool tensor_cores) const {
    if (supergroups > 1 && columns() > 32 && value_bytes > 1) return false;
    return columns() * value_bytes % kVectorBytes == 0 && (tensor_cores || columns() <= 32);
  }
  RR_HOST_DEVICE constexpr int BlocksPerSm(size_t value_bytes, bool tensor_cores,
                                           bool warpgroups = true) const {
    if (columns() > 32) return warpgroups && value_bytes < 4 ? 3 : 2;
    return tensor_cores ? 4 : 3;
  }
  // The kernels that divide are compiled apart, since their epilogue would spill the others' sums,
  // and in fewer shapes.
  RR_HOST_DEVICE constexpr bool Divides() const { return fragments != 2 && fragments != 3; }
  // Whether it has the code of split.cuh, which slows a kernel by about 3%.
  RR_HOST_DEVICE constexpr bool Splits() const {
    return supergroups == 1 && (fragments == 1 || fragments == 4);
  }
  // Which of the slice's channels a column computes, if a vector has `width` values.
  RR_HOST_DEVICE constexpr int Channel(int column, int width) const {
    if (!dealt) return column;
    return column / (4 * width) * 4 * width + column % 8 / 2 * width +
           column / 8 % (width / 2) * 2 + column % 2;
  }
  constexpr bool operator==(GatherShape other) const {
    return supergroups == other.supergroups && fragments == other.fragments;
  }
};
constexpr GatherShape kGatherShapes[] = {{1, 1}, {1, 2}, {1, 3}, {1, 4},
                                         {1, 8}, {2, 2}, {4, 1}, {4, 2}};

struct GatherPlan {
  Tiling tiling;
  GroupMerge merge;
  GatherShape shape;
  FastDivisor slices, supergroup_slices, parts, tiles;
  FastDivisor splits;              // blocks that share out the stages; see split.cuh
  int split_stages, split_blocks;  // those of each such block, and the most that there are
  VectorLayout src, dst;
  int channels;      // of the destination
  int steps;         // in a stage; a step multiplies two vectors
  int weight_bytes;  // of a stage: (vectors, fragments, 8 columns, a vector)
  int pool_windows;  // pooling windows in a tile
  bool pool_is_padded;
  int pool_rows[kMaxPoolTaps];  // of a window's positions, from its first
  double cycles;                // that a multiprocessor takes, as estimated
  struct {
    int k_offsets, patches, rows, pool_windows, bits, slots, stages, stage_bytes, size;
  } shared;

  RR_HOST_DEVICE int stages() const { return tiling.chunks * parts; }
  RR_HOST_DEVICE int64_t pieces(const Problem& p) const { return int64_t{p.sets} * tiles * slices; }
  int64_t partial_bytes() const {
    return int64_t{split_blocks} * kGatherRows * shape.columns() * sizeof(float);
  }
  // A piece that is split has one, or in the wide family one for each of its eight warps.
  RR_HOST_DEVICE int arrival_counters() const { return split_blocks / 2 * 8; }
  RR_HOST_DEVICE int64_t slice_weight_bytes() const { return int64_t{stages()} * weight_bytes; }
};

// Everything but the tiling and what follows from it, for stages of a chunk of `vectors` vectors.
GatherPlan DraftGather(const Problem& p, const AxisMaps& maps, const GroupMerge& merge,
                       GatherShape shape, int vectors, const Extents& chunk);

// Null if the pooling windows do not fit a tile.
std::optional<GatherPlan> PlanGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps);

struct GatherArgs : BasicPlan {
  GatherPlan plan;
  LabelMasks masks;
  int64_t src_set_bytes, dst_set_bytes;  // from one set to the next
  // Whether each thread holds whole pooling windows, and takes their maxima before anything else.
  bool pools_sums;
  // In scratch memory.
  char* weights;  // (kernels, slices, stages, weight_bytes)
  float* biases;  // (biases, slices, columns)
  char* k_offsets;
  // (stride phases, chunks): a bit for each tap that lies in the window, or 1 if none does.
  uint32_t* chunk_taps;
  RelativeCoord *slot_coords, *row_coords, *pool_window_coords;
  char* partials;    // (pieces, splits, sums of a thread, threads)
  int* arrivals;     // for each piece, how many of its splits are done
  KeptWeights kept;  // only with Normalize::kWeight
};

size_t ScratchBytes(const Problem& p, const GatherPlan& plan);
// Fills in `args`, and enqueues the kernels that write what it points to.
cudaError_t PrepareGather(const Problem& p, const Buffers& b, const GatherPlan& plan,
                          cudaStream_t stream, GatherArgs& args);
template <typename T, bool kTensorCores, bool kDivides = false>
cudaError_t LaunchGather(const GatherArgs& args, cudaStream_t stream);

}  // namespace rrconv::gemm
