// The stem family: a network's first layer, a dense convolution of half values with up to four
// input channels. Its sums are so short that the gemm family's tables cost more than they do. This
// is the forward pass; gradients.h has the rest.
//
// Outputs come in *quads* of 2x2 pixels, and a block takes a tile of quads. It keeps in shared
// memory all the weights and the tile's *box*: the inputs that it reads.
//
//   upper half  | q q q q q q q q | . .      A warp's work item is 8 quads of each half of the
//   lower half  | q q q q q q q q | . .      tile, by a *slice* of 32 output channels.
//
// The halves go together because `mma` takes two rows from each lane. So a *slot* of the box holds
// a pixel of each half, padded to four channels. Each *step* of the product adds four taps. A
// thread ends with eight channels of two whole quads, which it pools and stores by itself.
//
// With labels a slot also has those of its two pixels, and a lane puts zeros in the place of a
// pixel whose label is not its output's.
//
// On an H100 the L1 pipe is 64 to 72% busy and the issue slots half. Some reads of the box have
// bank conflicts, but padding its rows to avoid them gains under 3%.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv::stem {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kBlocksPerSm = 4;  // blocks on a multiprocessor
constexpr int kPixelChannels = 4, kSlotBytes = 16, kSlotLabelBytes = 8;
constexpr int kItemQuads = 8, kSliceChannels = 32, kThreadChannels = 8, kStepTaps = 4;
constexpr int kStepBytes = 2 * kStepTaps * kPixelChannels * kSliceChannels;  // of a slice's weights

struct ForwardPlan : BasicPlan {
  int quads_down, quads_across;
  FastDivisor tiles_across, tiles_down, images;  // blocks are numbered (set, image, down, across)
  FastDivisor tile_width, box_width, window_width;
  int half_height, slots;
  FastDivisor steps, slices;

  // Shared memory holds the weights, each tap's offset in the box, the box, and its labels.
  RR_HOST_DEVICE int taps_offset() const { return slices * steps * kStepBytes; }
  RR_HOST_DEVICE int box_offset() const { return taps_offset() + steps * kStepTaps * sizeof(int); }
  RR_HOST_DEVICE int labels_offset() const { return box_offset() + slots * kSlotBytes; }
  int box_bytes() const { return slots * (kSlotBytes + (p.labelled() ? kSlotLabelBytes : 0)); }
  int shared_bytes() const { return box_offset() + box_bytes(); }

  RR_HOST_DEVICE int half_quads() const { return half_height * tile_width; }
  int64_t blocks() const { return p.batch() * tiles_down * tiles_across; }
};

cudaError_t LaunchForward(const ForwardPlan& plan, cudaStream_t stream);
// For a maximum whose winners are not wanted, and no activation but ReLU.
cudaError_t LaunchMaxima(const ForwardPlan& plan, cudaStream_t stream);

}  // namespace rrconv::stem
