// One sweep over a convolution, split into tasks. Nothing under cpu/ knows of XLA or Python.
#pragma once

#include <array>

#include "core/mixer.h"
#include "core/statistics.h"
#include "cpu/blocking.h"

namespace rrconv::cpu {

// A tile is up to this many consecutive destination pixels of one image, and a batch of taps
// likewise.
constexpr int kTilePixels = 128, kBatchTaps = 64;

// Up to this many taps, depthwise convolution is bound by memory and not by the cache.
constexpr int kSmallWindow = 9;

// The pixel method takes this many output channels. They are one block on every instruction set.
constexpr int kMostPixelChannels = 16;

// Returns index % size and leaves index / size in index.
inline int DivMod(int64_t& index, int64_t size) {
  const int64_t remainder = index % size;
  index /= size;
  return static_cast<int>(remainder);
}

// Part `index` of `parts` nearly equal parts of [0, size).
struct Share {
  int64_t begin, end;

  Share(int64_t size, int64_t parts, int64_t index)
      : begin(size * index / parts), end(size * (index + 1) / parts) {}
};

// Taps carry values from source pixels to destination pixels: from inputs to outputs, or the other
// way if transposed. The split into tasks depends on the problem alone, never on the threads.
struct Pass {
  Problem problem;
  Buffers buffers;
  bool transposed = false;
  // Whether the result is dy times the activation's slope, in place of the activation.
  bool slopes = false;
  void* result = nullptr;

  Blocking blocking;
  int tile_pixels = kTilePixels;
  int64_t tiles = 1;  // of an image
  int ranges = 1;     // of blocks
  // The pixel method has tiles of this depth, height and width, and its ranges are of a set's
  // tiles.
  std::array<int, 3> tile = {1, 1, 1};
  // The kernel gradient also splits the taps into batches, and the tiles of a set into partial
  // sums.
  int batches = 1, splits = 1;

  // Weights, or partial sums of their gradient, in the accumulator's type and padded with zeros to
  // (sets, splits, blocks, rows, steps, vectors of a full block). A row is a tap, or last the bias.
  void* packed = nullptr;
  int64_t rows = 1;

  bool scales_sums() const {
    return problem.direction == Direction::kForward &&
           (problem.normalize != Normalize::kNone || problem.given_factors());
  }
  int64_t source_pixels() const { return transposed ? problem.out_pixels() : problem.in_pixels(); }
  int64_t pixels() const { return transposed ? problem.in_pixels() : problem.out_pixels(); }
  int64_t source_channels() const {
    return transposed ? problem.out_channels() : problem.in_channels();
  }
  int64_t channels() const { return transposed ? problem.in_channels() : problem.out_channels(); }
  int64_t row_vectors() const { return int64_t{blocking.steps} * blocking.vectors; }
  int64_t packed_offset(int set, int split, int block) const {
    return ((int64_t{set} * splits + split) * blocking.count + block) * rows * row_vectors();
  }
};

using Kernel = void (*)(const Pass&, int64_t task);

// A strip of a mixer's channels, which lies in one part and has whole heads. On packed rows also a
// run of the positions of all strands, each counted as long as the longest.
struct MixerTask {
  int part, first_channel, channels;
  int run = 0, begin = 0, end = 0;
};

// The comments give the axes of each kernel's tasks.
struct Kernels {
  Kernel pack_weights;                // (sets, blocks)
  Kernel depthwise, grouped, folded;  // (sets, images, ranges, tiles)
  Kernel partial_sums;                // (sets, splits, ranges, batches)
  Kernel reduce;                      // (sets, blocks)
  Kernel pixel, pixel_partial_sums;   // (sets, ranges)
  Kernel scale_cotangents, maximum;   // (sets, images, tiles)
  void (*update)(const Update&, const MixerTask&);
  void (*mix_forward)(const PackedMixer&, const MixerTask&);
  void (*mix_backward)(const PackedMixer&, const MixerTask&);
  void (*add_up_runs)(const PackedMixer&, const MixerTask&, int runs);
};

struct StatisticKernels;

// cpu/kernels/kernels.cc defines one of these each time that it is compiled.
struct InstructionSet {
  int vector_bytes;
  Kernels (*kernels)(ValueType, bool widens_cotangent);
  StatisticKernels (*statistic_kernels)(const Statistic&);
};

}  // namespace rrconv::cpu
