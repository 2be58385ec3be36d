// The stencil family: depthwise windows without stride or dilation, on images and volumes of up to
// four channels. The type of the sums, the channels and the window's width are compiled in.
//
// A warp takes a *tile* of 16 rows of 32 pixels, and copies the tile's *halo*, the source that it
// reads, to shared memory as it lies in the image. A lane owns a *run* of 16 pixels with all their
// channels, so one comparison of labels serves every channel:
//
//   . . . . . . . . . . . . . .
//   . . [ lane 0  ][ lane 16 ] .       For each row of the window, a lane reads one row of the halo
//   . . [ lane 1  ][ lane 17 ] .       and slides that row's weights along its run. Where the warp
//   . . [   ...   ][   ...   ] .       sees one label alone, it compares none.
//   . . . . . . . . . . . . . .
//
// In the kernel gradient a lane keeps to one row of the window instead, and goes from run to run.
// In a volume, the warps of a block take the same tile of successive planes, and share their halos.
//
// A block is otherwise one warp, so a multiprocessor runs all parts of a kernel at once. Those that
// most tiles need must fit in its instruction cache, which holds about 2000 instructions. That is
// why only a narrow window has both gradients in one kernel, and why divisors are a second pass
// through the code for the sums.
//
// On an H100, memory limits a 3x3 window, and instruction issue the larger ones: 77% busy at 15x15,
// with a quarter of the tiles comparing labels. With one channel, each product in such a tile needs
// its own comparison, which is most of the time of a 5x5x5 window.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/depthwise/pixels/elementwise.h"

namespace rrconv::stencil {

constexpr int kRun = 16, kTileRows = 16, kTileColumns = 2 * kRun;
constexpr int kMostWarps = 4;

// The bytes from one row of 32-bit words to the next. An odd number of quads puts rows in different
// banks.
RR_HOST_DEVICE constexpr int Pitch(int words) { return (words / kQuad | 1) * 16; }

// Of a tile's values, labels or sums, with this many words in a pixel.
RR_HOST_DEVICE constexpr int TileBytes(int words) {
  return kTileRows * Pitch(kTileColumns * words);
}

struct Shape {
  int channels, width;
  int sum_bytes = 4;

  RR_HOST_DEVICE constexpr int words() const { return channels * sum_bytes / 4; }  // of a pixel
  // The halo's columns on each side of the tile, and how many of them a window does not read. They
  // keep the quads of a centred window aligned.
  RR_HOST_DEVICE constexpr int reach() const { return RoundUp(width / 2, kQuad); }
  RR_HOST_DEVICE constexpr int margin() const { return reach() - width / 2; }
  RR_HOST_DEVICE constexpr int halo_columns() const { return kTileColumns + 2 * reach(); }
  RR_HOST_DEVICE constexpr int row_weights() const { return RoundUp(width * channels, kQuad); }
  // On a multiprocessor, as far as registers decide.
  RR_HOST_DEVICE constexpr int resident_warps() const { return Max(24 - 4 * words(), 12); }
  constexpr bool has_fused_backward() const { return width * width * channels <= 50; }
  constexpr bool operator==(const Shape& other) const {
    return channels == other.channels && width == other.width && sum_bytes == other.sum_bytes;
  }
};

// Those that are compiled.
constexpr Shape kShapes[] = {{1, 3}, {1, 5}, {1, 7}, {1, 9}, {1, 11}, {1, 13},   {1, 15},
                             {2, 3}, {2, 5}, {2, 7}, {2, 9}, {3, 3},  {3, 5},    {3, 7},
                             {3, 9}, {4, 3}, {4, 5}, {4, 7}, {4, 9},  {1, 3, 8}, {1, 5, 8}};

struct Plan : BasicPlan {
  Shape shape;
  bool has_epilogue;
  bool halo_has_quads, tile_has_quads;  // whether they are aligned in the arrays
  bool stores_sums, stores_quads;       // which function of store.cuh writes the results

  // A set's work is numbered (image, group of `warps` planes, down, across).
  int warps;
  FastDivisor tiles_across, tiles_down, plane_groups;
  int work_per_set;
  // Blocks are numbered (split, set). Each takes every `splits`-th piece of work.
  FastDivisor sets;
  int splits;

  // The window's rows count through all its depths. The kernel gradient's lanes are numbered
  // (group, row of the window), and each group takes every `run_groups`-th run of the tile.
  FastDivisor window_height, window_rows;
  int run_groups;

  // Shared memory, in bytes. It starts with the halos, each of which has values and then labels.
  int halos, halo_rows, halo_labels, halo_bytes;
  // These are the first warp's, and the next one's lie `own_bytes` further. `own_values` has the
  // kernel gradient's other operand, and then the sums, which like the divisors lie over whatever
  // is used up by then.
  int own_labels, own_values, divisors, own_bytes;
  int summaries, weights, ones, shared_bytes;
};

// A kernel gradient writes partial sums of shape (sets, splits, warps, kernel size) to the scratch
// memory.
cudaError_t Launch(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::stencil
