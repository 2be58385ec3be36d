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
constexpr int kLongestChunk = 2048, kLargestTeam = 1024;
// A block sorts its own chunk for up to this many regions, with a thread for each.
constexpr int kFewRegions = kThreads;

// The channels that a thread holds. Twice as many in half types are no faster.
constexpr int kWidth = 4;

// The blocks that a multiprocessor has registers for.
constexpr int BlocksAtOnce(Step step) {
  return step == Step::kGradientMeans || step == Step::kInputGrad ? 3 : 4;
}

// How a thread loads its channels: as one vector, one by one, or as the only one that there is.
enum class Access { kVector, kScalars, kSingle };

struct Plan : Statistic {
  Access access;
  int position_bytes, scalar_pitch;  // the latter in values, between a thread's channels
  FastDivisor group_channels;
  bool shares_groups;  // whether each thread's channels are of one group
  // Neighbouring `lanes` threads hold one position's slice. A block has the threads for
  // `block_slices`, and a row has `slice_blocks` for each of its `chunks`.
  FastDivisor lanes, slice_blocks, chunks, chunk;
  int block_slices;
  // Whether the arrays are too large to stay in the L2 cache, and so should be the first to leave.
  bool streams;

  // A reduction's scratch memory begins with the size of each piece, (rows, regions, chunks). With
  // sorted rows it has where each region begins and ends instead.
  size_t pieces_offset, needed_bytes;
  int64_t row_pieces;
  // In the second kernel, a team of threads merges a region's group. These are powers of two.
  FastDivisor team_channels, team_chunks, block_teams;
  // Where there are many, a team takes `kWidth` groups, which lie `region_teams` apart.
  bool has_wide_teams;
  FastDivisor region_teams, row_regions;

  RR_HOST_DEVICE int region_sizes() const { return order ? 2 : int{chunks}; }
  int64_t blocks() const { return int64_t{rows} * chunks * slice_blocks; }
  // It has a tally for each channel.
  template <typename Tally>
  RR_HOST_DEVICE Tally* Piece(int row, int chunk, int region) const {
    const int64_t piece = row * row_pieces + int64_t{chunk} * (order ? 1 : regions) + region;
    return reinterpret_cast<Tally*>(static_cast<char*>(scratch) + pieces_offset) + piece * channels;
  }
};

// Why the kernels cannot run the call, or null.
const char* Limits(const Statistic& s);

// It is the same for every GPU, and keeps within `s.scratch_bytes` if it can.
Plan MakePlan(const Statistic& s);

cudaError_t LaunchReduction(const Plan& p, cudaStream_t stream);
cudaError_t LaunchMap(const Plan& p, cudaStream_t stream);

}  // namespace rrconv::regions
