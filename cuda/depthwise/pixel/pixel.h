// The pixel family: depthwise convolution of images, volumes and signals with few channels.
//
// The other depthwise families spread threads across channels. Here they spread across pixels, and
// channels take turns. A block copies one channel of its tile, with the halo and the labels, to
// shared memory. A thread then owns a run of 16 outputs in a row, and slides the window along it in
// registers:
//
//   block: 64 x 32 pixels     warp: 32 x 16 pixels     thread, for one kernel row
//   +--------+--------+       lane  0  1
//   | warp 0 | warp 1 |             2  3               source   . . . . . . . . . . . . . . . . . .
//   | warp 2 | warp 3 |              ...               outputs    o o o o o o o o o o o o o o o o
//   +--------+--------+            30 31
//
// A warp that sees one label alone compares none.
//
// Strides and dilations are reduced to this case (a polyphase decomposition). A tile takes every
// n-th pixel, so that its source is evenly spaced too, and the taps are dealt out to passes, each
// with a halo of its own. Each depth of a 3-D window is a pass as well. A 1-D signal is folded into
// rows of 64.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::pixel {

constexpr int kRun = 16;   // outputs of a thread
constexpr int kChunk = 8;  // taps of a kernel row that are unrolled
constexpr int kQuad = 4;   // values that one instruction reads from shared memory
constexpr int kWarpWidth = 32, kRunsAcross = kWarpWidth / kRun, kWarpHeight = 32 / kRunsAcross;
constexpr int kTileWidth = 64, kTileHeight = 32;
constexpr int kThreads = kTileWidth * kTileHeight / kRun, kWarps = kThreads / 32;

// The blocks on a multiprocessor, as far as registers decide.
RR_HOST_DEVICE constexpr int BlocksPerSm(size_t value_bytes, size_t label_bytes) {
  return value_bytes == 8 || label_bytes == 8 ? 3 : 5;
}

// How tiles and passes cover the height or the width.
struct AxisPlan {
  int dst_step, src_step;  // between neighbours in a tile, and in its halo
  FastDivisor tap_step;    // between the taps of a pass
  FastDivisor phases;      // tiles that interleave
  FastDivisor tiles;       // of each phase
  FastDivisor passes;
  int most_taps;  // of a pass
};

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  AxisPlan down, across;
  bool folded;  // whether the rows of a tile follow each other along the width
  FastDivisor depth, images, channels, passes;
  int tiles_per_set;
  FastDivisor splits;  // the blocks that share a kernel gradient's tiles

  // Shared memory starts with the halo's values. Pitches count elements and offsets count bytes.
  FastDivisor border_width;  // the halo's columns beyond the tile's
  int halo_pitch, weight_pitch, result_pitch;
  int labels_offset;
  int weights_offset;  // a pass's weights; in a kernel gradient, each warp's sums for them
  int results_offset;  // the finished tile, with its channels interleaved
  int shared_bytes;
};

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);

// Writes partial sums of shape (sets, splits, kernel size) to the scratch memory.
cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::pixel
