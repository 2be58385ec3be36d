// The rolling family: depthwise 3x3, 5x5, 3x3x3 and 5x5x5 windows without stride or dilation, for
// images and volumes with few channels.
//
// A block is one warp, and walks down a *track*: a band of rows of a strip of the image. A lane
// owns one channel of a quad of four pixels in each row, and keeps in registers the sums of all the
// rows that the window spans. So each source row is loaded once, and finishes the oldest of them:
//
//   source row     a b c d e f          Rows come through a small ring in shared memory, which
//                                       sorts the channels apart and lets the next rows load
//   output rows      2 2 2 2  finished  while this one is added. A volume has one source row
//                    1 1 1 1            for each depth in a step.
//                    0 0 0 0  begun
//
// Where the warp sees one label alone, it compares none. The backward pass walks over the inputs,
// so that dx and dkernel use the same rows and comparisons.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/depthwise/pixels/elementwise.h"

namespace rrconv::rolling {

constexpr int kMostChannels = 8;

// A compiled window.
struct Window {
  int depth, side;

  RR_HOST_DEVICE constexpr int taps() const { return depth * side * side; }
  // The steps whose rows are on their way while one is added. Little arithmetic hides little.
  RR_HOST_DEVICE constexpr int steps_ahead() const { return taps() <= 9 ? 3 : 1; }
  // The unused columns before a source row, after which a centred window's quads are aligned.
  RR_HOST_DEVICE constexpr int margin() const { return kQuad - side / 2; }
  // Of a channel's weights in shared memory.
  RR_HOST_DEVICE constexpr int plane_weights() const { return RoundUp(side * side, kQuad); }

  // The warps on a multiprocessor, as far as registers decide. Values or labels of 8 bytes are
  // wide.
  RR_HOST_DEVICE constexpr int ResidentWarps(Mode mode, bool is_wide) const {
    const int row_arrays = mode == Mode::kGather || mode == Mode::kKernelGrad ? 2 : 3;
    const int registers =
        (kQuad * side * row_arrays + SumsTaps(mode) * taps() + 5 * side) * (1 + is_wide) +
        (mode == Mode::kQuotientBackward ? 60 : 44);
    return Max(512 / registers * 4, 8);
  }
  constexpr bool operator==(const Window& other) const {
    return depth == other.depth && side == other.side;
  }
};

// Only the first has kernels for wide values and labels.
constexpr Window kWindows[] = {{1, 3}, {1, 5}, {3, 3}, {5, 5}};

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  Mode mode;
  bool has_epilogue;
  Window window;

  // Lanes are numbered (quad, channel), and the last few may be idle.
  FastDivisor channels;
  int quads;
  bool copies_quads, stores_sums;  // whether rows come and go as aligned quads, with no sorting

  // A set's tracks are numbered (image, band, depth, strip).
  FastDivisor strips, depth, bands;
  int band_rows, tracks_per_set;
  // Blocks are numbered (split, set). Each takes every `splits`-th track.
  FastDivisor sets;
  int splits;

  // In bytes. Shared memory starts with the ring, whose stages each have the tile's own row and
  // then a source row for each depth. A row of values has a line for each channel.
  int line_bytes, row_bytes, stage_bytes;
  int factor_line_bytes;           // 0 if the channels share one line of factors
  int factors, quotients, labels;  // in a source row, after its values
  int own_values, first_row;       // in a stage, after its own labels
  int results, weights, shared_bytes;
  // A normalising call has two more arrays like the weights, this many elements apart: what each
  // tap adds to the divisor, and what each row of taps does.
  int terms;
};

// Forward and input gradient.
cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);

// Writes any dx, and partial sums of shape (sets, splits, kernel size) to the scratch memory.
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::rolling
