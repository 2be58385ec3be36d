// Statistics within regions: one skeleton for reductions and one for maps, each given a step.
//
// A block of a reduction takes a *chunk* of a row's positions, and first sorts it by label. Each of
// its warps then walks along a *part* of that list with a *slice* of the channels, and keeps their
// tallies in registers until the label changes. So the work is the same for any labels, but for one
// exchange between lanes at each change, and positions in no region are never read.
//
//     chunk   0 0 1 1 1 - 0 0 1 1 1 - 2 2        pieces in scratch memory
//     list    0 0 0 0 1 1 | 1 1 1 1 2 2          (chunk, 0) (chunk, 1) (chunk, 2)
//             warp 0        warp 1
//
// A region's tallies in one chunk are a *piece*, and a second kernel merges the pieces in a fixed
// order. With many regions a piece for each region and chunk would take too much room. The caller
// then sorts whole rows, so that neighbouring chunks share at most one region.
#pragma once

#include "core/statistics.h"
#include "cuda/common/index.h"

namespace rrconv::regions {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kLongestChunk = 2048;
// A block sorts its own chunk for up to this many regions, with a thread for each.
constexpr int kFewRegions = kThreads;

#ifndef WIDE
#define WIDE 1
#endif
// The channels that a thread holds, where they are one load and where each is a load of its own.
constexpr int VectorWidth(Step step, size_t value_bytes) {
  const bool is_backward = step == Step::kGradientSums || step == Step::kInputGrad;
  if (WIDE == 1 && step == Step::kMoments) return 4;
  return value_bytes == 2 && !is_backward && WIDE ? 8 : 4;
}
constexpr int kScalarWidth = 4;

#ifndef NORM_BLOCKS
#define NORM_BLOCKS 3
#endif
#ifndef RED_BLOCKS
#define RED_BLOCKS 4
#endif
// The blocks that a multiprocessor has registers for.
constexpr int BlocksAtOnce(Step step) { return IsOfNorm(step) ? NORM_BLOCKS : RED_BLOCKS; }

struct Plan : Statistic {
  bool has_vectors;
  int width;
  int position_bytes, scalar_pitch;  // the latter in values, between a thread's channels
  FastDivisor group_channels;
  // Neighbouring `lanes` threads hold one position's slice. A block has the threads for
  // `block_slices`, and a row has `slice_blocks` for each of its `chunks`.
  FastDivisor lanes, slice_blocks, chunks;
  int block_slices, chunk;

  // A reduction's scratch memory begins with the size of each piece, (rows, regions, chunks). With
  // sorted rows it has where each region begins and ends instead.
  size_t pieces_offset, needed_bytes;
  int64_t row_pieces;
  // In the second kernel, a team of threads merges each region's group. Both are powers of two.
  int team_channels, team_chunks;
  FastDivisor by_groups, by_regions;

  int64_t blocks() const { return int64_t{rows} * chunks * slice_blocks; }
  RR_HOST_DEVICE int64_t Piece(int row, int chunk, int region) const {
    return (row * row_pieces + int64_t{chunk} * (order ? 1 : regions) + region) * channels;
  }
};

// Why the kernels cannot run the call, or null.
const char* Limits(const Statistic& s);

// It is the same for every GPU, and so are the bits of the results. It keeps within
// `s.scratch_bytes` if it can.
Plan MakePlan(const Statistic& s);

cudaError_t LaunchReduction(const Plan& p, cudaStream_t stream);
cudaError_t LaunchMap(const Plan& p, cudaStream_t stream);

}  // namespace rrconv::regions
