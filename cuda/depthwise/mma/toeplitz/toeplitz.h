// The toeplitz family: long one-dimensional depthwise windows in half precision, on tensor cores.
//
// Sliding a window along a sequence is a product with a banded (Toeplitz) matrix of its weights. A
// block takes a *tile* of 32 channels and up to 16 *segments* of 32 tokens. It keeps each pair of
// channels as a *plane*, a 32-bit word for each token. A *job* is the tokens of a segment that have
// one label, and a *pass* makes 16 jobs the rows of an `mma`:
//
//   segment 0, label a   [ x0  x1  x2  ... ]   [ w0  0  ]     [ y0  y1  ... ]
//   segment 1, label a   [ x32 x33 0   ... ] * [ w1  w0 ]  =  [ y32 -   ... ]
//   segment 1, label b   [ 0   0   x34 ... ]   [ w2  w1 ]     [ -   y33 ... ]
//
// A row reads its own segment of the source and the next `reach`, with other labels' values
// cleared. One `mma` maps 8 tokens to 4, for both channels of the pair: the matrix has zeros
// between the two. With labels a tile has fewer than 16 segments, so that one with a few boundaries
// still takes a single pass. A first kernel finds the passes, so the others read no labels.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::toeplitz {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kPairs = 16, kWarpPairs = kPairs / kWarps;  // of channels
constexpr int kRows = 16, kSegmentTokens = 32;
// In words. The padding puts the rows of an `ldmatrix` in different banks.
constexpr int kSegmentPitch = kSegmentTokens + 4;
constexpr int kMaxReach = 8, kMaxTaps = kMaxReach * kSegmentTokens + 1;
// A kernel gradient keeps its sums in registers, so a block takes only a *part* of the window.
constexpr int kPartReach = 4, kPartTaps = kPartReach * kSegmentTokens;
constexpr int kGatherBlocksPerSm = 3, kKernelGradBlocksPerSm = 2;

// Where one side's planes lie in shared memory, in words.
struct Planes {
  int start, segments, pitch;

  // The skew keeps the transposing copies in different banks.
  RR_HOST_DEVICE int Plane(int pair) const { return start + pair * pitch + pair / 4 * 8; }
  RR_HOST_DEVICE int tokens() const { return segments * kSegmentTokens; }
};

// The jobs of a pass. Row r + 8 * h is at [r][h], and token 4 * q + t of a segment is bit q of [t].
struct alignas(16) Pass {
  uint8_t sources[kMaxReach + 1][4][8][2], results[4][8][2];  // the tokens with the job's label
  uint8_t segments[8][2], is_live[8][2];
  int jobs;  // of the whole tile
};

struct Plan : BasicPlan {
  int before;  // a destination token's first tap reads this far before it
  int reach;   // the further segments that a segment's windows read, within a part
  // Blocks are numbered (set, split, part, slice of the channels), and take every `splits`-th of a
  // set's tiles.
  FastDivisor slices, parts, splits, tiles_per_row;
  int tiles_per_set;
  // The scratch memory has room for this many passes for each tile and part, and then any partial
  // sums.
  int most_passes;

  // Shared memory, in words. It starts with two passes. `dst` is the cotangent of a kernel
  // gradient, and otherwise the weights start there.
  Planes src, dst;

  RR_HOST_DEVICE bool kernel_grad() const { return p.direction == Direction::kKernelGrad; }
  // A pair's weights lie between zeros, and the odd pitch spreads the pairs over the banks.
  RR_HOST_DEVICE int weight_pitch() const { return reach * kSegmentTokens + 13; }
  RR_HOST_DEVICE int64_t tiles() const { return int64_t{p.sets} * parts * tiles_per_set; }
  RR_HOST_DEVICE int64_t pass_bytes() const { return tiles() * most_passes * sizeof(Pass); }
  RR_HOST_DEVICE float* partials() const {
    return reinterpret_cast<float*>(static_cast<char*>(b.scratch) + pass_bytes());
  }
  int64_t blocks() const { return int64_t{p.sets} * splits * parts * slices; }
  int shared_bytes() const {
    return 4 * (kernel_grad() ? dst.Plane(kPairs) : dst.start + kPairs * weight_pitch());
  }
};

cudaError_t LaunchDeal(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::toeplitz
