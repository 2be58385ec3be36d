// The gemm family: convolution as an implicit GEMM, a matrix product whose left operand is never
// written out, for any groups.
//
//               taps x input channels        output channels
//            +------------------------+     +-------------+       +-------------+
//     output | inputs, read in place  |  x  |   weights   |   =   |    sums     | output
//     pixels | from shared memory     |     |             |       |             | pixels
//            +------------------------+     +-------------+       +-------------+
//
// tiling.h says how those axes are cut up. A tap that does not count reads zeros in place of its
// input, so labels cost no arithmetic.
//
// gather.cuh has the forward pass and the input gradient, and kernel_grad.cu the kernel gradient.
// wide/ has both again for wide groups on Hopper.
//
// On an H100, groups of 64 channels or more wait for shared memory, with the tensor pipe 38% busy.
// Narrow groups are bound by the L1 pipe, 76% busy, and their kernel gradient by DRAM, at 77%.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/gpu.h"
#include "cuda/grouped/gemm/tiling.h"

namespace rrconv::gemm {

// Shared memory starts with this many zeros, which taps that do not count read.
constexpr int kZeroBytes = 256;

// The tables of tile.cuh, and the size of their entries.
struct RelativeCoord;
constexpr int kPatchBytes = 64, kCoordBytes = 16, kPixelRefBytes = 8, kKOffsetBytes = 8;

// A depth so negative that it stays outside every array when a position, or this value itself, is
// added to it. Missing patches and rows have it, and so need no test of their own.
constexpr int kNowhere = -(1 << 30);

// How much slower blocks run when shared memory leaves fewer of them on a multiprocessor than the
// `most` that their registers allow, so that they hide less of each other's latency.
inline double OccupancyPenalty(const Gpu& gpu, int most, int shared_bytes) {
  return 0.6 + 0.4 * most / gpu.Occupancy(most, shared_bytes);
}

// A program of an earlier release has reserved scratch memory for the plans that it knew. Any plan
// that fits there is better than one that does not.
inline double ScratchPenalty(const Problem& p, size_t bytes) {
  return bytes > p.scratch_limit ? 1e6 : 1;
}

// What the labels say, in scratch memory. Null without labels. Each stride phase of a set counts as
// a set of its own.
struct LabelMasks {
  // (sets, chunks, patches, rows of a patch). Bit t says that tap t of the chunk counts for the
  // row, and kLiveBit that the row's label is not the pad label.
  uint32_t* bits = nullptr;
  // Only if the tiling sorts: each set's patches, first those with work to do, and how many they
  // are. If the flag `listed` is set, these are its rows instead, numbered as in `bits`.
  int *order = nullptr, *busy = nullptr, *listed = nullptr;
  int64_t order_size = 0;  // of each set
};
constexpr uint32_t kLiveBit = 1u << kMaxChunkTaps;

size_t LabelMaskBytes(const Problem& p, const Tiling& tiling);
cudaError_t LaunchLabelMasks(const Problem& p, const Gather& g, const Tiling& tiling, void* scratch,
                             cudaStream_t stream, LabelMasks& masks);

inline bool UsesTensorCores(const Problem& p) { return p.type != ValueType::kF32 || p.tf32; }

// Cycles that a warp's 16 x 8 x 32-byte product takes, as measured on an H100. `wide_enough` says
// that the kernel uses wgmma where the GPU has it.
inline double ProductCycles(const Problem& p, const Gpu& gpu, bool wide_enough) {
  return !UsesTensorCores(p) ? 40 : wide_enough && gpu.architecture == 90 ? 4 : 7;
}

}  // namespace rrconv::gemm
