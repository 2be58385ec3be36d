// The small family: 3x3 depthwise convolution at stride 1 or 2, which memory bandwidth limits.
//
// A thread holds four channels of a 2x2 tile of pixels, and reads the tile's halo straight from
// global memory with every load in flight at once. One label comparison serves the four channels.
// The gradients tile the input, so that dx and dkernel use the same loads and comparisons.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::small {

constexpr int kWindow = 3, kTaps = kWindow * kWindow;
constexpr int kVector = 4, kTileHeight = 2, kTileWidth = 2, kTilePixels = kTileHeight * kTileWidth;
constexpr int kThreads = 128;
constexpr int kGatherResidency = 5, kBackwardResidency = 3;  // blocks on a multiprocessor

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  ChannelSplit split;
  // Transposed at stride 2, tiles start at even positions of the padded input: up to one pixel
  // early.
  int top, left;
  Divisor tiles_across, tiles_down, images;  // tiles are numbered (set, image, down, across)
  int tiles_per_set;
  Divisor splits;  // blocks that share a set's kernel gradient
};

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::small
