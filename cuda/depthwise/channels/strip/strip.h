// The strip family: depthwise convolution with any window, stride and dilation.
//
// A thread owns a *strip*, kStrip destination pixels of one row, for one or two channels, and
// neighbouring threads take neighbouring channels. The window is cut into *chunks*: up to 16 taps
// of a kernel row, over all kernel rows of one depth tap. Strips and chunks are spaced so that
// pixel t and tap j always meet at source column t + j, whatever the stride, dilation and
// direction. One row of a chunk is then the same unrolled block of multiply-adds in every case:
//
//   source column   0   1   2   3   4  ...
//   pixel 0         w0  w1  w2                each w is a multiply-add,
//   pixel 1             w0  w1  w2            predicated on one bit of a mask
//   pixel 2                 w0  w1  w2
//
// Labels are compared once for all channels. A first kernel fills a table that gives, for each
// strip and chunk, the rows and columns where anything matches, and those masks. The arithmetic
// kernels follow that table. They know nothing of labels or padding, and neither load nor multiply
// what cannot match.
//
// With a channel multiplier, each *filter* counts as a channel. The filters of a group read the
// same x, and the threads of an input gradient add up theirs at the end.
//
// On an H100 instruction issue limits it: a 15x15 window in float32 keeps issue slots 70% busy and
// the multiply-add pipe 61%. Comparing labels takes a tenth of the time.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/depthwise/channels/strip/leftovers.h"

namespace rrconv::strip {

constexpr int kStrip = 16;

// The chunk widths that are compiled, for threads with two channels and with one.
#define RR_STRIP_PAIR_WIDTHS 3, 5, 7, 9, 11, 13, 15, 16
#define RR_STRIP_SINGLE_WIDTHS 4, 8, 16

// The source columns that a strip reads in one row of a chunk.
RR_HOST_DEVICE constexpr int Columns(int chunk_width) { return kStrip + chunk_width - 1; }

// A row's masks take 16 bits for each column, padded to whole 16-byte loads.
RR_HOST_DEVICE constexpr int MaskVectors(int chunk_width) { return (Columns(chunk_width) + 7) / 8; }

// The first pixel that a column can meet. The column's mask counts pixels from there.
RR_HOST_DEVICE constexpr int FirstPixel(int chunk_width, int column) {
  return column < chunk_width ? 0 : column - chunk_width + 1;
}

// Reorders 16 flags so that the first 14 lie in bits 0 to 6 of a byte: one instruction turns those
// seven bits into predicates (see TestBit).
RR_HOST_DEVICE constexpr uint32_t Spread(uint32_t flags) {
  return (flags & 0x807f) | (flags & 0x3f80) << 1 | (flags & 0x4000) >> 7;
}
RR_HOST_DEVICE constexpr int SpreadBit(int flag) {
  return flag == 14 ? 7 : flag == 15 ? 15 : flag + flag / 7;
}

// One strip and chunk. Offsets count elements from the start of the operand.
struct alignas(16) Entry {
  int64_t src;       // column 0 in row 0, which may lie outside the image
  int line;          // of the weights, for row 0
  uint32_t columns;  // a bit for each column with a match, and kWhole
  int64_t dst;       // pixel 0
  uint32_t live;     // a bit for each pixel that exists and is not padding
  uint32_t rows;     // as two members, they would be unpacked, and so waited for, when loaded

  // The rows with a match.
  RR_HOST_DEVICE int row_begin() const { return rows & 0xffff; }
  RR_HOST_DEVICE int row_end() const { return rows >> 16; }

  // Every pair in those rows exists and matches. The first row's masks then stand for all.
  static constexpr uint32_t kWhole = 1u << 31;
  RR_HOST_DEVICE bool whole() const { return columns & kWhole; }
};

// Steps along one axis that keep destination, tap and source in line: moving the destination by
// `dst` or the tap by `tap` both move the source by `src`.
struct Steps {
  int dst, tap, src;
};

// A batch whose table would be too large is done in several passes, each over a run of the strips
// of a run of sets.
struct Pass {
  int first_set, sets;
  int first_strip;
  FastDivisor strips;
};

struct Plan {
  Problem p;  // with a group for each filter
  Buffers b;
  Gather g;
  Leftovers leftovers;

  FastDivisor filters;             // for each channel of x
  int src_channels;                // x's, or dy's
  int vector;                      // channels a thread
  int chunk_width;                 // taps a chunk
  Steps across;                    // along the width
  int row_tap_step, row_src_step;  // from one row of a chunk to the next, in kernel and source rows
  int64_t row_pixels;              // the same in source pixels
  int64_t src_pitch;               // and in elements
  int rows;                        // in a chunk
  int mask_rows;                   // `rows`, or 1 without labels: all rows then share their masks

  // A set's strips are numbered (image, depth, block, phase, row), so that neighbours share source
  // rows. Chunks are numbered (depth tap, block, phase).
  FastDivisor dst_height, strip_phases, strip_blocks, dst_depth;
  FastDivisor chunk_phases, chunk_blocks, chunks;
  int strips_per_set;

  // The copy of the weights, which the kernel gradient does without. Sizes count its vectors.
  FastDivisor line_loads, line_slices, line_phases, kernel_rows;
  int line_size;
  int64_t weight_pitch, weights_per_set;

  ChannelSplit split;
  int sets_per_pass, strips_per_pass;

  // Kernel gradient only. A thread sums one chunk row over one of `splits` runs of strips. A set's
  // are numbered (run, chunk, row), and a block takes a group of `split.rows` of them.
  FastDivisor row_groups, splits;
  bool direct;  // whether one thread has a weight's whole sum, so that no partial sums are needed

  // The scratch memory.
  Entry* entries;
  uint4 *masks, *weights;
  float* partials;

  int multiprocessors;
};

// Where a strip lies: pixel t is at (z, y, x + t * across.dst) of the image.
struct StripPosition {
  int set, image, z, y, x;
};

// `index` counts the strips of the pass.
RR_HOST_DEVICE StripPosition Locate(const Plan& plan, const Pass& pass, int index) {
  StripPosition position;
  int rest = pass.first_strip + pass.strips.DivMod(index);
  position.set = pass.first_set + index;
  position.y = plan.dst_height.DivMod(rest);
  position.x = plan.strip_phases.DivMod(rest);
  position.x += plan.strip_blocks.DivMod(rest) * kStrip * plan.across.dst;
  position.z = plan.dst_depth.DivMod(rest);
  position.image = rest;
  return position;
}

// The source's channel for one of the plan's.
RR_HOST_DEVICE int SourceChannel(const Plan& plan, int vector, int channel) {
  if (vector == 1 && !plan.g.transposed) plan.filters.DivMod(channel);
  return channel;
}

// Tap j of a chunk is at (z, x + j * across.tap) of the window, in the forward direction.
struct ChunkPosition {
  int z, x, line;  // the last counts within a kernel row
};

RR_HOST_DEVICE ChunkPosition LocateChunk(const Plan& plan, int chunk) {
  const int phase = plan.chunk_phases.DivMod(chunk), block = plan.chunk_blocks.DivMod(chunk);
  return {chunk, phase + block * plan.chunk_width * plan.across.tap,
          block * plan.line_phases + phase};
}

// Wide float32 rows load in two halves, which frees the registers for a fourth block.
RR_HOST_DEVICE constexpr bool InHalves(int vector_bytes, int chunk_width) {
  return vector_bytes == 8 && chunk_width > 9;
}
// The blocks on a multiprocessor.
RR_HOST_DEVICE constexpr int BlocksPerSm(int vector_bytes, int chunk_width) {
  return chunk_width <= 9 || InHalves(vector_bytes, chunk_width) ? 4 : 3;
}

constexpr int kGatherThreads = 128;
constexpr int kKernelGradThreads = 128;

cudaError_t LaunchTable(const Plan& plan, const Pass& pass, cudaStream_t stream);
cudaError_t LaunchGather(const Plan& plan, const Pass& pass, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const Plan& plan, const Pass& pass, cudaStream_t stream);

}  // namespace rrconv::strip
