// The stem family's gradients. The first two put 8 taps of one input channel in the columns of an
// `mma`, so that three channels cost no fourth, and take the output channels in *slices* of 64.
#pragma once

#include "cuda/grouped/stem/stem.h"

namespace rrconv::stem {

constexpr int kGroupTaps = 8, kGradChannels = 64;

// The kernel gradient: (output channels x pixels) times (pixels x taps). A block takes every
// `splits`-th tile of 16 x 16 outputs, and copies its cotangents and its box to shared memory. Each
// row of the tile is one step of the product. A warp has two groups of taps; where there are few,
// the warps share out the rows.
struct KernelGradPlan {
  static constexpr int kSide = 16, kWarpGroups = 2, kBlocksPerSm = 3;
  static constexpr int kRowBytes = 2 * kGradChannels + 16;  // which keeps 8 rows in different banks

  Problem p;
  Buffers b;
  Gather g;
  FastDivisor tiles_across, tiles_down, box_width, window_width;
  int tiles_per_set, box_pixels;
  // Blocks are numbered (set, split, part of the taps, slice).
  FastDivisor slices, tap_parts, splits;
  int tap_warps;

  RR_HOST_DEVICE int row_warps() const { return kWarps / tap_warps; }
  // Shared memory holds the cotangents, the outputs' labels, the box and its labels.
  static constexpr int kOwnLabels = kSide * kSide * kRowBytes,
                       kBox = kOwnLabels + kSide * kSide * 4;
  RR_HOST_DEVICE int labels_offset() const { return kBox + box_pixels * 8; }
  int shared_bytes() const { return labels_offset() + box_pixels * 4; }
  int64_t blocks() const { return int64_t{p.sets} * splits * tap_parts * slices; }
};

// The input gradient. A block takes a tile of inputs, and keeps in registers the cotangents of the
// outputs that reach it. For each group of taps it multiplies them by the weights, which gives
// every (output, tap) pair's share of its input. The inputs then collect the shares whose labels
// match, so nothing is multiplied by zero.
//
// Inputs that are a stride apart use the same taps, and form a *phase*. A thread has four of one
// phase, in a column.
struct InputGradPlan : BasicPlan {
  static constexpr int kWarps = 8, kThreads = 32 * kWarps, kWarpTiles = 3, kInputs = 4;
  static constexpr int kOutputs = 16 * kWarpTiles * kWarps;
  static constexpr int kTapBytes = 16 * (kOutputs + 1);  // of the shares of one tap

  FastDivisor tiles_across, tiles_down, images;  // blocks are numbered (set, image, down, across)
  FastDivisor columns, row_groups;  // of a phase; threads are numbered (phase, row group, column)
  FastDivisor phases_down, phases_across, window_width, halo_width;
  int halo_height, top, left;  // the last two: the first output, for the tile at the origin

  // Shared memory holds the shares, the outputs' labels, and the taps of each phase.
  static constexpr int kLabels = kGroupTaps * kTapBytes, kTable = kLabels + 8 * kOutputs;
  RR_HOST_DEVICE int phases() const { return p.height.stride * p.width.stride; }
  int shared_bytes() const { return kTable + phases() * (p.taps() + 1) * sizeof(int); }
  int64_t blocks() const { return p.batch() * tiles_down * tiles_across; }
};

// A compiled window of the backward pass through a pool. Its *columns* are its (tap, input
// channel).
struct PoolWindow {
  int side, channels;

  RR_HOST_DEVICE constexpr int columns() const { return side * side * channels; }
  // One more column, of ones, gives the bias gradient.
  RR_HOST_DEVICE constexpr int fragments() const { return CeilDiv(columns() + 1, 8); }
  RR_HOST_DEVICE constexpr int halo() const { return side / 2; }  // in quads
  constexpr bool operator==(PoolWindow other) const {
    return side == other.side && channels == other.channels;
  }
};
constexpr PoolWindow kPoolWindows[] = {{3, 3}, {3, 4}, {5, 1}};

// All gradients through a 2x2 maximum and any ReLU, for one slice. They read the pooled arrays
// once, and the cotangents of the sums, four times as many, exist only in registers. A block is a
// warp. It walks down every `splits`-th *track*: a band of a strip of 16 quads, with a halo above
// and to the left.
struct PoolBackwardPlan : BasicPlan {
  static constexpr int kQuads = 16, kBlocksPerSm = 8;

  PoolWindow window;
  FastDivisor strips, bands, splits;  // a set's tracks are numbered (image, band, strip)
  int quads_down, band_rows, tracks_per_set;

  RR_HOST_DEVICE int64_t partial_size() const { return p.kernel_size() + p.out_per_group; }
  int shared_bytes() const { return 0; }  // its kernel has only static arrays
  int64_t blocks() const { return int64_t{p.sets} * splits; }
};

cudaError_t LaunchPoolBackward(const PoolBackwardPlan& plan, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const KernelGradPlan& plan, cudaStream_t stream);
cudaError_t LaunchInputGrad(const InputGradPlan& plan, cudaStream_t stream);

}  // namespace rrconv::stem
