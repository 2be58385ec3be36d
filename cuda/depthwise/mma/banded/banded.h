// The banded family: half-precision depthwise convolution with large windows, on tensor cores.
//
// Sliding one row of weights over one row of pixels is a product with a banded (Toeplitz) matrix:
//
//   [ y0 ]   [ w0 w1 w2  0  0 ]   [ x0 ]
//   [ y1 ] = [  0 w0 w1 w2  0 ] * [ .. ]      and `mma` does that for many rows of pixels at once
//   [ y2 ]   [  0  0 w0 w1 w2 ]   [ x4 ]
//
// All three directions slide a *filter* of up to 32x32 over a *plane*, one channel's 64x64 source
// pixels or fewer, and give a tile of up to 32x32 sums. The filter is the kernel, or for the kernel
// gradient a tile of the cotangent. A warp takes one channel at a time. Planes and filters lie in
// shared memory as *pairs* of rows, two values to a word, and columns are counted in *groups* of
// eight. One `mma` maps 2x8 source pixels to 2x8 sums, for eight pairs of rows at once.
//
// The product runs once for each label of the tile, with the other labels' pixels cleared by AND.
// A first kernel scans the labels for all channels, and records for each label its bit masks and
// the parts of the product that can be nonzero. It leaves tiles with too many labels to the strip
// family, and all tiles if that family would be faster on most.
//
// On an H100 the rate of `mma` limits it, with the tensor pipe 59% busy at 31x31, so stack.cuh
// gives the densest products to `wgmma`. Beyond images of one tile, each tile also loads a border,
// and a pixel of a 13x13 window costs 30% more.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/depthwise/channels/strip/leftovers.h"

namespace rrconv::banded {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kBlocksPerSm = 2;  // blocks on a multiprocessor
constexpr int kTileWidth = 32, kTileGroups = kTileWidth / 8;
constexpr int kBandRows = 16;  // the rows of sums that one mma covers; a tile has one band or two
constexpr int kPlaneSize = 64, kMaxWindow = 31;
constexpr int kMaxLabels = 24;  // in a tile
// Tensor cores round their sums toward zero, so a kernel gradient moves to memory after this many.
constexpr int kTilesPerRun = 16;

// A compiled piece of the product: source groups v in [0, groups) against groups of sums u in
// [first_sum, end_sum), on the diagonals v - u in [low, high].
struct Shape {
  int groups, first_sum, end_sum, low, high;

  RR_HOST_DEVICE constexpr bool Has(int v, int u) const {
    return v < groups && first_sum <= u && u < end_sum && low <= v - u && v - u <= high;
  }
};

// Rectangles two groups wide suit small regions. Bands four wide load less for each `mma`.
constexpr int kShapes = 17;
RR_HOST_DEVICE constexpr Shape ShapeOf(int index) {
  constexpr Shape kAll[kShapes] = {
      {2, 0, 1, 0, 1},  {2, 1, 2, -1, 0},  {2, 2, 3, -2, -1}, {2, 3, 4, -3, -2}, {2, 0, 2, -1, 1},
      {2, 1, 3, -2, 0}, {2, 2, 4, -3, -1}, {2, 0, 3, -2, 1},  {2, 1, 4, -3, 0},  {2, 0, 4, -3, 1},
      {4, 0, 4, 0, 1},  {4, 0, 2, -1, 3},  {4, 0, 4, 0, 2},   {4, 0, 4, -1, 1},  {4, 0, 4, 0, 3},
      {4, 0, 4, -3, 0}, {4, 0, 4, -2, 2}};
  return kAll[index];
}

// Part of one label's product: a shape that starts at source group `group`, for the filter's pairs
// [first_step, end_step). All zeros is no job.
struct alignas(4) Job {
  uint8_t shape, group, first_step, end_step;
};

struct alignas(16) LabelRecord {
  // Up to kPlaneSize / 16 jobs, and then empty ones. With the flag they fill whole 16-byte vectors,
  // so that copying a record reads no unwritten padding.
  Job jobs[7];
  uint32_t stacked;  // whether the tile goes through stacks instead
  static_assert(sizeof(jobs) / sizeof(Job) > kPlaneSize / 16 && sizeof(jobs) % 16 == 12);
  // The destination pixels with this label, a word a lane. For the kernel gradient a lane is a
  // column and a bit a row. Otherwise they are the lane's sums, by `SumBit`.
  uint32_t dst[32];
  // The source pixels with it: `src[pair][column % 4]`, by `SourceBit`.
  uint32_t src[kPlaneSize / 2][4];
};

// Shifting a word left by a group's number brings that group's bits to the top of each byte.
RR_HOST_DEVICE constexpr int SourceBit(int row, int column) {
  return 16 * (column / 4 % 2) + 8 * (row % 2) + 7 - column / 8;
}

// As `mma` lays them out, element i of a lane's sums [band][group] lies in column
// 8 * group + lane / 4, and this many rows below row 4 * bands * (lane % 4). Bands interleave pair
// by pair, so that what the second needs at one step, the first needs at the next.
RR_HOST_DEVICE constexpr int SumRow(int bands, int band, int i) {
  return 2 * (band + bands * (i % 2)) + i / 2;
}
RR_HOST_DEVICE constexpr int SumBit(int bands, int band, int group, int i) {
  return 8 * group + SumRow(bands, band, i);
}

// Where a pair of a plane starts, in words. The eight pairs of one `ldmatrix` lie `bands` apart,
// and with a pitch that is a multiple of 16 the skew puts them in different banks.
RR_HOST_DEVICE constexpr int PlanePair(int bands, int pitch, int pair) {
  return pair * pitch + (pair >> (bands - 1)) * 4;
}

// Likewise for a filter. Pair -1 and the 16 words between pairs hold the band's zeros.
constexpr int kFilterPitch = kTileWidth + 16;
RR_HOST_DEVICE constexpr int FilterPair(int pair) { return 16 + (pair + 1) * kFilterPitch; }

// Rows [top, bottom) and columns [left, right).
struct Box {
  int top, bottom, left, right;

  RR_HOST_DEVICE bool Holds(int row, int column) const {
    return (top <= row) & (row < bottom) & (left <= column) & (column < right);
  }
};

// The stacks of stack.cuh, one for each warpgroup. They take the place of the records that a tile
// with so few labels leaves unused.
constexpr int kStacks = 2, kStackRuns = kTileWidth / 4, kMaxStackLabels = 3;
constexpr int kStackSteps = 2;  // that start together; a filter is padded with zeros to suit
struct StackLayout {
  Box box;            // the source pixels
  FastDivisor pairs;  // in it
  int pitch;          // from one run of four columns to the next, in pairs
  int vectors = 0;    // of 16 bytes; none if the problem does not suit stacks

  RR_HOST_DEVICE int Start(int stack) const {
    return kMaxStackLabels * sizeof(LabelRecord) + 16 * stack * vectors;
  }
};

struct Plan : BasicPlan {
  int bands, tile_height;
  // A plane starts this far above and to the left of its tile, and the window's first tap is in
  // column `shift` of the filter. The shift lines up the groups with the image's left edge.
  int above, before, shift;
  FastDivisor tiles_across, tiles_down, images;  // tiles are numbered (set, image, down, across)
  int tiles_per_set;
  int scanned_tiles;  // tiles with records: without labels, those of one image serve all
  int label_limit;    // records for each

  // A block takes one slice of the channels, and one of `splits` runs of a set's tiles. Each warp
  // does `rounds` channels: with two, a pixel fills a memory sector.
  int rounds;
  FastDivisor slices, splits;
  int shortest_run, longer_runs;  // the first runs have one tile more

  // Whether a kernel gradient is stored without partial sums. Nothing can then be added to it, so
  // the strip family takes all tiles or none.
  bool direct;

  // A channel's shared memory, in words. Only the part of a plane inside the image is kept.
  int plane_pitch, plane_words, channel_words;
  int record_words;  // before the channels
  StackLayout stack;

  // The scratch memory.
  LabelRecord* records;
  int* label_counts;  // for each scanned tile; negative if the tile is left to the strip family
  // For each too: positive if this family is faster on it, negative if slower, zero if it is left.
  int* gains;
  strip::Share* left;
  float* partials;

  RR_HOST_DEVICE bool kernel_grad() const { return p.direction == Direction::kKernelGrad; }
  RR_HOST_DEVICE int steps() const { return p.height.taps / 2 + 1; }  // the kernel's pairs
  // Whether tiles that this family could do may go to the strip family.
  RR_HOST_DEVICE bool weighs() const { return p.labelled() && !p.forced; }
  // The records, then the channels. The offsets keep a warp's transposing stores in different
  // banks.
  RR_HOST_DEVICE int ChannelStart(int channel) const {
    return record_words + channel * (channel_words + 4) + channel / 8 * 16;
  }
  int64_t blocks() const { return int64_t{p.sets} * splits * slices; }
  int shared_bytes() const { return 4 * ChannelStart(rounds * kWarps); }
};

struct OutputTile {
  int set, image, top, left, record;

  RR_HOST_DEVICE OutputTile(const Plan& plan, int index) : record(index) {
    const int across = plan.tiles_across.DivMod(index), down = plan.tiles_down.DivMod(index);
    if (!plan.p.labelled()) record = down * plan.tiles_across + across;
    left = across * kTileWidth;
    top = down * plan.tile_height;
    image = plan.images.DivMod(index);
    set = index;
  }

  // The part of the tile that lies in the image.
  RR_HOST_DEVICE Box Destination(const Plan& plan) const {
    return {0, Min(plan.tile_height, plan.g.dst.height - top), 0,
            Min(kTileWidth, plan.g.dst.width - left)};
  }

  // The part of the plane that lies in the image and within the window's reach.
  RR_HOST_DEVICE Box Source(const Plan& plan) const {
    const Box dst = Destination(plan);
    const int y = top - plan.above, x = left - plan.before;
    return {Max(0, -y), Min(dst.bottom + plan.p.height.taps - 1, plan.g.src.height - y),
            Max(plan.shift, -x),
            Min(plan.shift + dst.right + plan.p.width.taps - 1, plan.g.src.width - x)};
  }

  // Where the tile and the plane start within their images. The plane may start outside.
  RR_HOST_DEVICE int64_t FirstDestination(const Plan& plan) const {
    return int64_t{top} * plan.g.dst.width + left;
  }
  RR_HOST_DEVICE int64_t FirstSource(const Plan& plan) const {
    return int64_t{top - plan.above} * plan.g.src.width + left - plan.before;
  }
};

cudaError_t LaunchLabelScan(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::banded
