// What the diagonal family's kernels share: where a block is, and the ring that feeds its steps.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/mma/diagonal/diagonal.h"

namespace rrconv::diagonal {

struct Block {
  int set, split, channel;

  __device__ __forceinline__ explicit Block(const Plan& plan) : set(blockIdx.x) {
    channel = plan.slices.DivMod(set) * kSliceChannels;
    split = plan.splits.DivMod(set);
  }
};

struct Run {
  int image, z, x;
  bool exists;

  __device__ __forceinline__ Run(const Plan& plan, int number)
      : image(number), exists(number < plan.runs_per_set) {
    x = plan.runs_across.DivMod(image) * kRun;
    z = plan.depth.DivMod(image);
  }
};

// Step s begins the result row `y + s`, and reads the source row that its first tap does.
struct Track {
  int first_run, y, rows;

  __device__ __forceinline__ Track(const Plan& plan, int index) {
    y = plan.bands.DivMod(index) * plan.band_rows;
    rows = Min(plan.band_rows, plan.g.dst.height - y);
    first_run = 2 * index;
  }

  __device__ __forceinline__ int SourceRow(const Plan& plan, int step) const {
    return y + step - plan.before_height;
  }
};

// The steps of a track in which any of these source lines lies in the image.
template <int kStride>
__device__ __forceinline__ Range StepsInside(const Plan& plan, const Track& track,
                                             Range lines = {0, kStride}) {
  static_assert(kStride <= 2);
  const int above = plan.before_height - track.y * kStride;
  return {(above - lines.end + kStride) >> (kStride - 1),
          (above + plan.g.src.height - lines.begin + kStride - 1) >> (kStride - 1)};
}

// Copies the steps of a track from `first` to `end`. Each thread has the same few vectors of every
// step, and what lies outside an array becomes zeros.
template <int kDepth, int kSide, int kStride, int kOwnArrays>
class Ring {
 public:
  static constexpr int kStepBytes = Window{kDepth, kSide, kStride}.StepBytes(kOwnArrays);

  __device__ __forceinline__ Ring(const Plan& plan, const Block& block, const Track& track,
                                  int first, int end) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      Stream& stream = streams_[i] =
          Describe(plan, block, track, i * kThreads + FreshThreadIndex());
      stream.address = Advance(stream.address, first, stream.pitch);
      stream.count = Max(Min(stream.count, end - stream.first), 0);
      stream.first -= first;
    }
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks - 1; ++chunk) StartChunk();
  }

  // Waits for the next chunk, and returns its offset. The one before it must be used up.
  __device__ __forceinline__ int Next() {
    AwaitCommitted<kRingChunks - 2>();
    __syncthreads();
    StartChunk();
    return place_;
  }

 private:
  static constexpr int kRunSources = Window{kDepth, kSide, kStride}.run_sources();
  static constexpr int kSources = 2 * kDepth * kStride * kRunSources * kWarps;
  static constexpr int kValues = kSources + kOwnArrays * kPixels * kWarps;
  static constexpr int kVectors = kValues + kPixels * sizeof(uint64_t) / kVectorBytes;
  static constexpr int kStreams = CeilDiv(kVectors, kThreads);

  // A vector of each step. It exists in `count` steps from `first` on.
  struct Stream {
    const char* address;
    int pitch, first, count;
    int offset;  // negative if the thread has no such vector
  };

  static __device__ __forceinline__ Stream Describe(const Plan& plan, const Block& block,
                                                    const Track& track, int vector) {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    if (vector >= kValues) {
      const int pixel = (vector - kValues) * 2, run = track.first_run + pixel / kRun;
      const int64_t step = (int64_t{block.set} * plan.runs_per_set + run) * plan.steps + track.y;
      return {reinterpret_cast<const char*>(plan.masks() + step * kRun + pixel % kRun),
              kRun * sizeof(uint64_t), 0, run < plan.runs_per_set ? plan.steps - track.y : 0,
              vector < kVectors && plan.p.labelled() ? kWindow.masks() + pixel * 8 : -1};
    }
    const bool is_source = kOwnArrays == 0 || vector < kSources;
    const Side& side = is_source ? plan.g.src : plan.g.dst;
    const int warp = vector % kWarps, pixel = (is_source ? vector : vector - kSources) / kWarps;
    const bool is_kept = kOwnArrays == 2 && !is_source && pixel >= kPixels;
    const int line = is_source ? pixel / kRunSources : pixel / kRun;
    const Run run(plan, track.first_run + line % 2);
    const int phase = line / 2 % kStride, slot = pixel % kRunSources;
    const int across = slot % kWindow.phase_sources() * kStride + slot / kWindow.phase_sources();
    const int z = run.z + (is_source ? line / 2 / kStride - plan.before_depth : 0);
    const int y = is_source ? track.y * kStride + phase - plan.before_height : track.y;
    const int x = is_source ? run.x * kStride + across - plan.before_width : run.x + pixel % kRun;
    const Range steps =
        is_source ? StepsInside<kStride>(plan, track, {phase, phase + 1}) : Range{0, track.rows};
    const int channels = plan.p.groups, channel = block.channel + warp * kWarpChannels;
    const bool exists =
        run.exists && InRange(z, side.depth) && InRange(x, side.width) && channel < channels;
    const int64_t index =
        side.first_value(block.set, run.image) + (int64_t{z} * side.height + y) * side.width + x;
    return {static_cast<const char*>(is_kept ? plan.b.output : side.values) +
                2 * (index * channels + channel),
            2 * side.width * channels * (is_source ? kStride : 1), steps.begin,
            exists ? steps.end - steps.begin : 0,
            (is_source ? 0 : kWindow.cotangents()) + VectorOffset(pixel, warp)};
  }

  __device__ __forceinline__ void StartChunk() {
#pragma unroll
    for (Stream& stream : streams_) {
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        CopyAsync<kVectorBytes>(place_ + step * kStepBytes + stream.offset, stream.address,
                                InRange(step - stream.first, stream.count), stream.offset >= 0);
        stream.address += stream.pitch;
      }
      stream.first -= kChunkSteps;
    }
    CommitCopies();
    constexpr int kChunkBytes = kChunkSteps * kStepBytes;
    place_ = place_ == (kRingChunks - 1) * kChunkBytes ? 0 : place_ + kChunkBytes;
  }

  Stream streams_[kStreams];
  int place_ = 0;  // of the next chunk to start, which follows the oldest one's
};

// The addresses that a lane gives to `ldmatrix` for a column and the next. The matrices are the two
// runs of the first, and then of the second; or with kColumnsFirst the other way round. An odd
// last column comes twice.
template <int kDepth, int kSide, int kStride, bool kColumnsFirst>
class SourceAddresses {
 public:
  __device__ __forceinline__ SourceAddresses() {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    const int lane = threadIdx.x % 32, run = kColumnsFirst ? lane / 16 : lane / 8 % 2;
#pragma unroll
    for (int first = 0; first < kColumns; first += 2) {
      const int column = Min(first + (kColumnsFirst ? lane / 8 % 2 : lane / 16), kColumns - 1);
      const int tap = column % kSide;
      const int pixel = (column / kSide * 2 + run) * kWindow.run_sources() +
                        tap % kStride * kWindow.phase_sources() + tap / kStride + lane % 8;
      addresses_[first / 2] = PinnedAddress(VectorOffset(pixel, threadIdx.x / 32));
    }
  }

  __device__ __forceinline__ uint32_t operator()(int step_offset, int column) const {
    return addresses_[column / 2] + step_offset;
  }

 private:
  static constexpr int kColumns = kDepth * kStride * kSide;

  uint32_t addresses_[(kColumns + 1) / 2];
};

// The masks of two neighbouring pixels.
struct alignas(16) Masks {
  uint32_t words[4];
};

// What the masks of the chunk at an offset say together.
template <int kDepth, int kSide, int kStride, int kStepBytes>
struct MaskVote {
  bool has_pairs, rows_differ, skips;

  __device__ __forceinline__ explicit MaskVote(int offset) {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    constexpr uint32_t kColumns = ((1u << kWindow.columns()) - 1)
                                  << (kWindow.Bit(kWindow.ages(), 0) - 32);
    const int lane = FreshThreadIndex() % 32;
    const Masks pair = Shared<Masks>(offset + kWindow.masks() + lane / 8 * kStepBytes)[lane % 8];
    has_pairs = __any_sync(kAllLanes, (pair.words[1] | pair.words[3]) & kColumns);
    rows_differ = __any_sync(kAllLanes, (pair.words[0] | pair.words[2]) & 1u << kRowsDifferBit);
    skips = __any_sync(kAllLanes, (pair.words[1] | pair.words[3]) & 1u << (kSkipsBit - 32));
  }
};

template <Masking kMasking>
using MaskingConstant = std::integral_constant<Masking, kMasking>;

__device__ __forceinline__ bool IsWholeChunk(int count, int begin, int end) {
  return begin <= 0 && Min(count, end) >= kChunkSteps;
}

// Calls `step(i, has_source)` for the steps of a chunk, of which those in [begin, end) read rows of
// the image. Most chunks are whole, and with kUnrolls then one stretch of code without a branch.
template <bool kUnrolls = true, typename Step>
__device__ __forceinline__ void ForEachStep(int count, int begin, int end, Step step) {
  if (kUnrolls && IsWholeChunk(count, begin, end)) {
#pragma unroll
    for (int i = 0; i < kChunkSteps; ++i) step(i, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < Min(count, kChunkSteps); ++i) step(i, i >= begin && i < end);
  }
}

// Calls `launch(depth, side, stride)` with the plan's window as constants.
template <typename Launch>
cudaError_t WithWindow(const Plan& plan, Launch launch) {
  return WithIndex(kWindows, plan.window, [&](auto index) {
    constexpr Window kWindow = kWindows[index];
    return launch(std::integral_constant<int, kWindow.depth>{},
                  std::integral_constant<int, kWindow.side>{},
                  std::integral_constant<int, kWindow.stride>{});
  });
}

// `choose(T{}, depth, side, stride)` gives the kernel for a half type and a window.
template <typename Choose>
cudaError_t EnqueueTracks(const Plan& plan, cudaStream_t stream, Choose choose) {
  return WithWindow(plan, [&](auto depth, auto side, auto stride) {
    return EnqueueHalves(plan, kThreads, stream,
                         [&](auto zero) { return choose(zero, depth, side, stride); });
  });
}

}  // namespace rrconv::diagonal
