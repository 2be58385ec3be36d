// The small family: 3x3 depthwise convolution at stride 1 or 2, which memory bandwidth limits. In
// half types it also has 4x4 at stride 2, the usual window of a transposed convolution, and the
// input gradient of 5x5 at stride 2.
//
// A thread holds four channels of a 2x2 tile of pixels, and reads the tile's halo straight from
// global memory, with every load in flight at once. At stride 1:
//
//   . . . .
//   . o o .      o  the thread's tile
//   . o o .      .  the rest of its halo
//   . . . .
//
// One label comparison serves the four channels. The gradients tile the input instead of the
// output, so that dx and dkernel use the same loads and comparisons. A tile that touches only
// outputs under the pad label loads labels and no values.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::small {

constexpr int kVector = 4, kTileHeight = 2, kTileWidth = 2, kTilePixels = kTileHeight * kTileWidth;
constexpr int kThreads = 128;

// The blocks of the backward kernel on a multiprocessor.
constexpr int BackwardBlocksPerSm(size_t value_bytes, int window, int stride) {
  return value_bytes == 2 && window == 3 && stride == 2 ? 4 : 3;
}

// Where instructions are the limit and not memory, a thread of the gather kernel goes through
// several slices of the channels, which share the work on indices and labels.
RR_HOST_DEVICE constexpr bool SeveralSlices(size_t value_bytes, int window, int stride,
                                            bool transposed) {
  return value_bytes == 2 && (stride == 1 || (window > 3 && transposed));
}

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  ChannelSplit split;
  // Transposed at stride 2, tiles start at even positions of the padded input: up to one pixel
  // early.
  int top, left;
  FastDivisor tiles_across, tiles_down, images;  // tiles are numbered (set, image, down, across)
  int tiles_per_set;
  int slices_per_block;
  FastDivisor slice_groups;
  FastDivisor splits;  // blocks that share a set's kernel gradient
};

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::small
