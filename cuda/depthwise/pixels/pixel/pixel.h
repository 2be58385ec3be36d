// The pixel family: depthwise convolution of images, volumes and signals with few channels.
//
// Most depthwise families spread threads across channels. Here they spread across pixels. A block
// copies a tile with its halo to shared memory, as one plane for each channel and one of labels. A
// warp takes 32 x 16 pixels of one plane. A thread owns a run of 16 outputs in a row, and slides
// the window along it in registers:
//
//   block: 3 planes of 32 x 32     warp            thread, for one kernel row
//   +--------+--------+--------+   lane  0  1
//   | warp 0 | warp 1 | warp 2 |         2  3      source   . . . . . . . . . . . . . . . . . .
//   | warp 3 | warp 4 | warp 5 |          ...      outputs    o o o o o o o o o o o o o o o o
//   +--------+--------+--------+        30 31
//
// A warp that sees one label alone compares none. The sums go back through shared memory, so that
// the epilogue reads and writes in the order of memory. The backward pass has its tiles over the
// inputs, so that dx and dkernel use the same halo and comparisons.
//
// Strides and dilations are reduced to this case (a polyphase decomposition). A tile takes every
// n-th pixel, so that its source is evenly spaced too, and the taps are dealt out to passes, each
// with a halo of its own. Each depth of a 3-D window is a pass as well. A 1-D signal is folded into
// rows.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/depthwise/pixels/elementwise.h"

namespace rrconv::pixel {

constexpr int kRun = 16;  // outputs of a thread
constexpr int kWarpWidth = 32, kRunsAcross = kWarpWidth / kRun, kWarpHeight = 32 / kRunsAcross;
constexpr int kMostWarps = 8;

// The warps on a multiprocessor, as far as registers decide. Values or labels of 8 bytes are wide.
RR_HOST_DEVICE constexpr int ResidentWarps(Mode mode, bool is_wide) {
  if (is_wide) return mode == Mode::kGather ? 12 : kMostWarps;
  return mode == Mode::kGather ? 20 : mode == Mode::kQuotientBackward ? 12 : 16;
}

// How tiles and passes cover the height or the width.
struct AxisPlan {
  int dst_step, src_step;  // between neighbours in a tile, and in its halo
  FastDivisor tap_step;    // between the taps of a pass
  FastDivisor phases;      // tiles that interleave
  FastDivisor tiles;       // of each phase
  FastDivisor passes;
  FastDivisor most_taps;  // of a pass
};

// A tile or its halo, in shared memory. Sizes count elements.
struct Planes {
  int height, width, pitch, size;
  int column_step;       // between neighbours in the image
  FastDivisor row_step;  // along the height, or if folded along the width
};

// How the threads share out some planes. A task is a column of one plane, over a band of rows, and
// neighbouring tasks are neighbours in the image's memory.
struct Deal {
  FastDivisor planes, columns;  // the latter of all planes together
  int band_rows, tasks;
};

// An array that a block copies to planes. Without `data` they get zeros.
struct Copy {
  const void* data;
  BatchSteps steps;
  int64_t image_bytes;
  int element_bytes, pixel_bytes;
  int channel_bytes;  // 0 if one channel stands for all
  int columns;        // of a task: 1, or 16 bytes' worth where those are adjacent and aligned
  int offset;         // of the first plane, in bytes
  Deal deal;
};

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  Mode mode;
  bool has_epilogue;
  AxisPlan down, across;
  bool folded;  // whether the rows of a tile follow each other along the width
  FastDivisor depth, images, passes;
  int tiles_per_set;

  // Blocks are numbered (split, set, slice of the channels). Each takes every `splits`-th tile.
  // Warps are numbered (down, across, channel).
  FastDivisor slices, sets, channels, warps_across;
  int splits, warps;

  Planes tile, halo;
  Deal results;
  bool
      stores_sums;  // whether the results are the sums themselves, and no channel lies between them
  int shift;        // columns before the halo's first, which make its copies aligned

  // Shared memory starts with the halo's values. Offsets count bytes.
  Copy values, factors, quotients, labels;
  Copy own;            // x or dy of the tile itself, in a kernel gradient
  int results_offset;  // the sums and then any divisors, in the place of the halo or of those
  int weights_offset;  // (channel, pass, row, column)
  int totals_offset;   // the kernel gradient: (warp, pass, row, column)
  FastDivisor weight_pitch;
  int pass_weights, shared_bytes;
};

// Forward and input gradient.
cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);

// Writes any dx, and partial sums of shape (sets, splits, kernel size) to the scratch memory.
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::pixel
