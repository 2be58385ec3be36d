// The stencil family: depthwise windows without stride or dilation, on images and volumes of one or
// three channels. The channels and the window's width are compiled in.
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
// The kernel gradient is a second pass over the same halo, in which a lane keeps to one row of the
// window and walks down the tile. Divisors are a second pass too, over a row of ones.
//
// In a volume a block has a warp for each depth of the window, and follows a *track*: the same tile
// of successive planes. Their halos pass through a ring, so that each is loaded once.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/depthwise/elementwise.h"

namespace rrconv::stencil {

constexpr int kRun = 16, kTileRows = 16, kTileColumns = 2 * kRun;
constexpr int kMostDepth = 7, kMostHeight = 16;  // of the window

// The bytes from one row to the next. An odd number of quads puts rows in different banks.
RR_HOST_DEVICE constexpr int Pitch(int elements) { return (elements / kQuad | 1) * 16; }

// Of a tile's values, labels or sums.
RR_HOST_DEVICE constexpr int SumsBytes(int channels) {
  return kTileRows * Pitch(kTileColumns * channels);
}

struct Shape {
  int channels, width;

  // The halo's columns on each side of the tile, and how many of them a window does not read. They
  // keep the quads of a centred window aligned.
  RR_HOST_DEVICE constexpr int reach() const { return RoundUp(width / 2, kQuad); }
  RR_HOST_DEVICE constexpr int margin() const { return reach() - width / 2; }
  RR_HOST_DEVICE constexpr int row_weights() const { return RoundUp(width * channels, kQuad); }
  // On a multiprocessor, as far as registers decide.
  RR_HOST_DEVICE constexpr int resident_warps() const {
    return channels > 1 ? 12 : width > 5 ? 16 : 20;
  }
};

// The widths that are compiled, for one channel and for three.
#define RR_STENCIL_GREY_WIDTHS 3, 5, 7, 9, 11, 13, 15
#define RR_STENCIL_COLOUR_WIDTHS 3, 5, 7, 9

// An array, and where a tile's rectangle of it lies in a slot of shared memory.
struct Array {
  const void* data;
  BatchSteps steps;
  bool is_halo, is_half;
  bool has_quads;  // whether the rectangle's quads are aligned in the array
  bool by_pixel;   // whether the array has one element for all the channels of a pixel
  FastDivisor channels, row_quads;
  int offset, pitch;  // in bytes
  int warp;           // that loads it
};

enum ArrayIndex { kValues, kLabels, kOwnLabels, kOwnValues, kArrays };

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  Shape shape;
  bool has_epilogue;
  bool stores_quads;  // whether the sums are the results, and their quads aligned

  // A set's tracks are numbered (image, band of planes, down, across).
  FastDivisor tiles_across, tiles_down, bands;
  int band_planes, tracks_per_set;
  // Blocks are numbered (split, set). Each takes every `splits`-th track.
  FastDivisor sets;
  int splits;

  // The kernel gradient's lanes are numbered (half of the tile, group, row of the window). Each
  // group takes every `row_groups`-th row of the tile.
  FastDivisor window_height;
  int row_groups;

  // What is loaded for each plane; and what multiplies the halo's values in a backward pass.
  // Those that a call lacks have no data.
  Array arrays[kArrays], factors, quotients;

  // Shared memory, in bytes. It starts with the ring, whose slots have a halo's values and labels.
  // The slots for the tile itself have its labels and, for a kernel gradient, its values.
  int ahead;  // 1 if the next plane loads during this one's arithmetic, or else 0
  FastDivisor slots;
  int halo_rows, halo_labels, halo_bytes;
  int own_labels, own_values, own_bytes;
  // Each warp has its own sums, divisors and weights. Sums lie over whatever is used up by then.
  int sums, divisors, weights, ones, flags, shared_bytes;

  RR_HOST_DEVICE int warps() const { return p.depth.taps; }
  RR_HOST_DEVICE bool sums_taps() const {
    return p.direction == Direction::kKernelGrad || p.direction == Direction::kBackward;
  }
};

// Writes any y or dx, and any partial sums, of shape (sets, splits, kernel size), to the scratch
// memory. They take the shapes with one channel and with three.
cudaError_t LaunchGrey(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchColour(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::stencil
