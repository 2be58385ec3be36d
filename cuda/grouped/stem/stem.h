// The stem family: the forward pass of a network's first layer, a dense convolution of half values
// with up to four input channels. Its sums are so short that the gemm family's tables cost more
// than they do. Its gradients are left to that family.
//
// Outputs come in *cells* of 2x2 pixels, and a block takes a *tile* of cells. It keeps all the
// weights in shared memory, and the tile's *box* of inputs. The tile's upper and lower *halves* go
// together: a *slot* of the box holds a pixel of each, padded to four channels, in the order that
// `mma` wants them. A warp's *job* is 8 cells of each half by a *slice* of 32 output channels, and
// each *step* of it adds four taps. A thread ends with eight channels of two whole cells, which it
// pools and stores by itself.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv::stem {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kResidency = 4;  // blocks on a multiprocessor
constexpr int kPixelChannels = 4, kSlotBytes = 16;
constexpr int kJobCells = 8, kSliceChannels = 32, kThreadChannels = 8, kStepTaps = 4;
constexpr int kStepBytes = 2 * kStepTaps * kPixelChannels * kSliceChannels;  // of a slice's weights

struct Plan {
  Problem p;
  Buffers b;
  Gather g;

  int cells_down, cells_across;
  Divisor tiles_across, tiles_down, images;  // blocks are numbered (set, image, down, across)
  Divisor tile_width, box_width, window_width;
  int half_height, slots;
  Divisor steps, slices;

  // Shared memory holds the weights, each tap's offset in the box, and the box.
  RR_HOST_DEVICE int taps_offset() const { return slices * steps * kStepBytes; }
  RR_HOST_DEVICE int box_offset() const { return taps_offset() + steps * kStepTaps * sizeof(int); }
  int shared_bytes() const { return box_offset() + slots * kSlotBytes; }

  RR_HOST_DEVICE int half_cells() const { return half_height * tile_width; }
  int64_t blocks() const { return p.batch() * tiles_down * tiles_across; }
};

cudaError_t LaunchForward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::stem
