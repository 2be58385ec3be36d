// The diagonal family: depthwise 3x3, 5x5, 7x7 and 3x3x3 windows, in half precision on tensor
// cores. floats.cu walks the same tracks in float32.
//
// A depthwise tap is a product with a diagonal matrix. One `mma` takes 8 channels of 16 pixels, as
// they lie in memory, through two taps:
//
//                tap 0      tap 1       [ w0  .  ]
//   pixel 0    [ a  b  ..   a  b  .. ]  [ .   w0 ]     Seven eighths of the products are with
//   pixel 1    [ a  b  ..   a  b  .. ]  [ w1  .  ]     zeros, and it is still faster than
//   ...                                 [ .   w1 ]     multiply-adds, and needs no widening.
//
// The 16 pixels are two *runs* of 8 in a row. A block walks down a *track*, a band of rows of two
// runs, with a warp for each 8 of its 32 channels. Each *step* reads one source row, or one
// *line* for each depth or each phase of a stride, and adds it to all the result rows that the
// window spans, whose sums stay in registers. The taps of a step that go to one result row are its
// *columns*.
//
// Labels are compared once for all channels, into a mask for each pixel of each step. A pair that
// does not count reads zeros. Where all live result rows of a chunk want the same sources, as
// beside an upright edge, those are masked once and not for each row. Inside a large region they
// are not masked at all, and a chunk in which no pair counts is skipped.
//
// In a backward pass the kernel gradient first takes each chunk's cotangents back through the
// activation, and writes them out for the input gradient.
//
// On an H100 the integer pipe, which applies those masks, limits a call with labels. A 5x5 window
// without them that keeps its sums, and its kernel gradient, wait for the L2 cache, about 75% busy.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::diagonal {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kWarpChannels = 8;
constexpr int kSliceChannels = kWarps * kWarpChannels;
constexpr int kRun = 8, kPixels = 2 * kRun, kVectorBytes = 16;
// Steps are loaded, and their results stored, a *chunk* at a time. The ring holds several.
constexpr int kChunkSteps = 4, kRingChunks = 3;

// In shared memory a pixel has a vector for each warp. Their order changes from one pair of pixels
// to the next, so that a warp's vectors of a run lie in different banks.
constexpr int kPixelBytes = kWarps * kVectorBytes;
RR_HOST_DEVICE constexpr int VectorOffset(int pixel, int warp) {
  return pixel * kPixelBytes + ((warp ^ pixel >> 1) & (kWarps - 1)) * kVectorBytes;
}

// In float32, a block has a warp for each run, and each of those a ring of single steps.
constexpr int kFloatThreads = 64, kFloatRingSteps = 3,
              kFloatPixelBytes = kSliceChannels * sizeof(float);

// In a mask, these bits say that the pixel exists and is not padding, in the newest result row and
// in the oldest,
constexpr int kLiveBit = 63, kOldestLiveBit = 31;
// and these that the live rows do not all have the same columns, and that any source needs masking.
constexpr int kRowsDifferBit = 15, kSkipsBit = 47;

// How sources are masked: not at all, for all result rows at once, or for each.
enum class Masking { kNone, kOnce, kByRow };

// A compiled window.
struct Window {
  int depth, side, stride = 1;

  // The result rows that a step adds to, and the source rows that it reads.
  RR_HOST_DEVICE constexpr int ages() const { return CeilDiv(side, stride); }
  RR_HOST_DEVICE constexpr int lines() const { return depth * stride; }
  RR_HOST_DEVICE constexpr int columns() const { return lines() * side; }
  // At stride 2 the window ends before the oldest row's second line.
  RR_HOST_DEVICE constexpr int ColumnsAt(int age) const {
    return depth * Min(stride, side - age * stride) * side;
  }
  // The kernel's tap for a column, and for the result row that is `age` steps old.
  RR_HOST_DEVICE constexpr int Tap(int age, int column) const {
    const int line = column / side;
    return (line / stride * side + age * stride + line % stride) * side + column % side;
  }

  // A run's sources in a line. At stride 2 the even ones come first, so that those of a tap are
  // neighbours.
  RR_HOST_DEVICE constexpr int phase_sources() const { return kRun + ages() - 1; }
  RR_HOST_DEVICE constexpr int run_sources() const { return stride * phase_sources(); }

  // The bit of a mask for an age and a column. The age `ages()` stands for any row.
  RR_HOST_DEVICE constexpr int Bit(int age, int column) const {
    return age * (ages() <= 3 ? 16 : 8) + column;
  }

  // The same in float32. One instruction turns bits 0 to 6 of a byte into predicates, and these are
  // then of different sums.
  RR_HOST_DEVICE constexpr int FloatBit(int age, int column) const {
    return column / (7 / side) * 8 + column % (7 / side) * side + age;
  }
  RR_HOST_DEVICE constexpr uint64_t FloatPairs() const {
    uint64_t bits = 0;
    for (int i = 0; i < side * columns(); ++i) bits |= uint64_t{1} << FloatBit(i % side, i / side);
    return bits;
  }

  // In bytes. A step's place in the ring has its source, its masks, and some arrays on the results'
  // grid: a kernel gradient's cotangents, and what the forward pass kept for them.
  RR_HOST_DEVICE constexpr int masks() const { return 2 * lines() * run_sources() * kPixelBytes; }
  RR_HOST_DEVICE constexpr int cotangents() const { return masks() + kPixels * sizeof(uint64_t); }
  RR_HOST_DEVICE constexpr int StepBytes(int own_arrays) const {
    return cotangents() + own_arrays * kPixels * kPixelBytes;
  }
  RR_HOST_DEVICE constexpr int RingBytes(int own_arrays) const {
    return kRingChunks * kChunkSteps * StepBytes(own_arrays);
  }

  RR_HOST_DEVICE constexpr int FloatStepBytes(int own_arrays) const {
    return (depth * run_sources() + own_arrays * kRun) * kFloatPixelBytes + kRun * sizeof(uint64_t);
  }

  // As far as registers decide.
  RR_HOST_DEVICE constexpr int BlocksPerSm(bool kernel_grad) const {
    return kernel_grad && side == 7 ? 3 : 4;
  }
  RR_HOST_DEVICE constexpr int FloatBlocksPerSm() const { return side == 7 ? 6 : 8; }
  constexpr bool operator==(const Window& other) const {
    return depth == other.depth && side == other.side && stride == other.stride;
  }
};

constexpr Window kWindows[] = {{1, 3}, {1, 5}, {1, 7}, {3, 3}, {1, 5, 2}};

// Finished sums wait after the ring, in float32. Two chunks take turns.
constexpr int kSumsPitch = (kSliceChannels + 8) * sizeof(float);
constexpr int kChunkSumsBytes = kChunkSteps * kPixels * kSumsPitch;

struct Plan : BasicPlan {
  Window window;
  bool votes;  // whether each chunk looks for steps that need less masking, or none of their pairs

  // The first tap reads this far before its result. Transposed, the window is taken backwards, so
  // that its taps come in the order of their sources.
  int before_depth, before_height, before_width;

  // A set's runs are numbered (image, depth, across), and its tracks (pair of runs, band).
  FastDivisor runs_across, depth, runs_per_set, bands;
  int band_rows, tracks_per_set;
  // Blocks are numbered (set, split, slice of the channels). Each takes every `splits`-th track.
  FastDivisor slices, splits;

  // The scratch memory has any masks, as (sets, runs, steps, pixels), and then any partial sums.
  FastDivisor steps;

  RR_HOST_DEVICE int64_t mask_count() const {
    return p.labelled() ? int64_t{p.sets} * runs_per_set * steps * kRun : 0;
  }
  RR_HOST_DEVICE uint64_t* masks() const { return static_cast<uint64_t*>(b.scratch); }
  RR_HOST_DEVICE float* partials() const {
    return reinterpret_cast<float*>(masks() + mask_count());
  }

  // Those of a backward pass include the bias.
  RR_HOST_DEVICE int64_t partial_size() const { return p.kernel_size() + p.has_output * p.groups; }

  bool kernel_grad() const { return p.sums_over_batch(); }
  bool has_floats() const { return p.type == ValueType::kF32; }
  int64_t blocks() const { return int64_t{p.sets} * splits * slices; }
  int shared_bytes() const {
    const int own_arrays = kernel_grad() + p.has_output;
    if (has_floats()) return 2 * kFloatRingSteps * window.FloatStepBytes(own_arrays);
    return window.RingBytes(own_arrays) + (kernel_grad() ? 0 : 2 * kChunkSumsBytes);
  }
};

cudaError_t LaunchMasks(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchFloats(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::diagonal
