// Feeds the float32 kernels. Each warp has its own ring of steps, and so waits for no other.
#pragma once

#include "cuda/depthwise/mma/diagonal/track.cuh"

namespace rrconv::diagonal {

// A warp's walk down its run, from step `first` to `end`. The whole warp must call its functions.
template <int kDepth, int kSide, bool kLabelled, int kOwnArrays>
class Walk {
 public:
  static constexpr Window kWindow = {kDepth, kSide};
  static constexpr int kColumns = kWindow.columns(), kSources = kWindow.run_sources();

  __device__ __forceinline__ Walk(const Plan& plan, const Block& block, const Track& track,
                                  const Run& run, int first, int end)
      : plan_(plan),
        step_(first),
        end_(end),
        rows_(track.rows),
        top_(track.SourceRow(plan, 0)),
        ring_(threadIdx.x / 32 * kFloatRingSteps * kStepBytes) {
    const Side &src = plan.g.src, &dst = plan.g.dst;
    // A lane copies one vector of every fourth pixel.
    const int lane = threadIdx.x % 32, channel = block.channel + lane % 8 * 4;
    const int z = run.z - plan.before_depth, x = run.x - plan.before_width;
    const int64_t pixel = src.first_value(block.set, run.image) +
                          (int64_t{z} * src.height + top_ + first) * src.width + x + lane / 8;
    source_ = static_cast<const float*>(src.values) + pixel * plan.p.groups + channel;
    const uint32_t across = Range{0, kSources}.Inside(x, 1, src.width).Bits() >> lane / 8;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (InRange(z + d, src.depth) && channel < plan.p.groups) existing_ |= across << d * kSources;
    }
    const int64_t number =
        int64_t{block.set} * plan.runs_per_set + track.first_run + threadIdx.x / 32;
    masks_ = plan.masks() + (number * plan.steps + track.y + first) * kRun + lane * 2;
    const int own_pixel = (run.z * dst.height + track.y) * dst.width + run.x + lane / 8;
    own_ = (dst.first_value(block.set, run.image) + own_pixel) * plan.p.groups + channel;
    own_columns_ = channel < plan.p.groups ? dst.width - run.x - lane / 8 : 0;
    __syncwarp();  // the last walk is over
#pragma unroll 1
    for (int i = 0; i < kFloatRingSteps - 1; ++i) Start();
  }

  // Goes on to the next step, and returns whether its source row exists.
  __device__ __forceinline__ bool Next() {
    AwaitCommitted<kFloatRingSteps - 2>();
    __syncwarp();
    Start();
#pragma unroll
    for (int i = 0; kLabelled && i < kRun / 2; ++i) {
      const uint4 pair = Shared<uint4>(ring_ + place_ + kMasks)[i];
      memcpy(words_[2 * i], &pair, sizeof(pair));
    }
#pragma unroll
    for (int i = 0; i < kDepth * kSources; ++i) sources_[i / kSources][i % kSources] = Read(i);
    return InRange(top_ + step_ - kFloatRingSteps, plan_.g.src.height);
  }

  // The step's row of dy, or for array 1 of what the forward pass kept. It has zeros outside the
  // track.
  __device__ __forceinline__ void ReadOwn(int array, float (&values)[kRun]) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = Read(kDepth * kSources + array * kRun + i);
  }

  // Calls `f(pixel, age, column, source)` for each pair of the step that counts. Without labels the
  // padding counts, as zeros.
  template <typename F>
  __device__ __forceinline__ void ForEachPair(F f) const {
    if constexpr (kLabelled) {
      constexpr uint64_t kPairs = kWindow.FloatPairs();
      uint32_t in_any[2] = {}, in_all[2] = {~0u, ~0u};
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i)
        in_any[i % 2] |= words_[i / 2][i % 2], in_all[i % 2] &= words_[i / 2][i % 2];
      if (((uint64_t{in_any[1]} << 32 | in_any[0]) & kPairs) == 0) return;
      if (~(uint64_t{in_all[1]} << 32 | in_all[0]) & kPairs) return Visit<true>(f);
    }
    Visit<false>(f);
  }

  // A bit for each pixel whose mask has this one.
  __device__ __forceinline__ uint32_t PixelsWith(int bit) const {
    uint32_t pixels = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) pixels |= (words_[i][bit / 32] >> bit % 32 & 1) << i;
    return pixels;
  }

 private:
  template <bool kTests, typename F>
  __device__ __forceinline__ void Visit(F f) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // The `and` changes no pair's bit, but ptxas merges no tests of a word that comes from a
      // load.
      const uint32_t words[2] = {kTests ? words_[i][0] & INT32_MAX : 0,
                                 kTests ? words_[i][1] & INT32_MAX : 0};
#pragma unroll
      for (int pair = 0; pair < kColumns * kSide; ++pair) {
        const int column = pair / kSide, age = pair % kSide,
                  bit = Window{kDepth, kSide}.FloatBit(age, column);
        if (!kTests || TestBit(words[bit / 32], bit % 32)) {
          f(i, age, column, sources_[column / kSide][i + column % kSide]);
        }
      }
    }
  }

  __device__ __forceinline__ float Read(int pixel) const {
    return Shared<float>(ring_ + place_ + pixel * kFloatPixelBytes)[threadIdx.x % 32];
  }

  __device__ __forceinline__ void Start() {
    const Side &src = plan_.g.src, &dst = plan_.g.dst;
    const int lane = threadIdx.x % 32, pixel_bytes = plan_.p.groups * sizeof(float);
    const int to = ring_ + place_ + lane * kVectorBytes;
    const uint32_t wanted = step_ < end_ && InRange(top_ + step_, src.height) ? existing_ : 0;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const float* line = Advance(source_, d * src.height * src.width, pixel_bytes);
#pragma unroll
      for (int i = 0; i < kSources; i += 4) {
        CopyAsync<kVectorBytes>(to + (d * kSources + i) * kFloatPixelBytes,
                                Advance(line, i, pixel_bytes), TestBit(wanted, d * kSources + i),
                                i + 4 <= kSources || i + lane / 8 < kSources);
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnArrays * kRun; i += 4) {
      const float* array = static_cast<const float*>(i < kRun ? dst.values : plan_.b.output);
      CopyAsync<kVectorBytes>(to + (kDepth * kSources + i) * kFloatPixelBytes,
                              Advance(array + own_, i % kRun, pixel_bytes),
                              step_ < rows_ && i % kRun < own_columns_);
    }
    if (kLabelled) CopyAsync<kVectorBytes>(to + kMasks, masks_, step_ < end_, lane < kRun / 2);
    CommitCopies();
    source_ = Advance(source_, src.width, pixel_bytes);
    own_ += dst.width * plan_.p.groups, masks_ += kRun, ++step_;
    place_ = place_ == (kFloatRingSteps - 1) * kStepBytes ? 0 : place_ + kStepBytes;
  }

  static constexpr int kStepBytes = kWindow.FloatStepBytes(kOwnArrays);
  static constexpr int kMasks = kStepBytes - kRun * sizeof(uint64_t);

  const Plan& plan_;
  int step_;  // the next one to start
  const int end_, rows_, top_, ring_;
  int place_ = 0;  // of that step, which follows the oldest one's
  const float* source_;
  const uint64_t* masks_;
  int64_t own_;
  int own_columns_;
  uint32_t existing_ = 0, words_[kRun][2];
  float sources_[kDepth][kSources];
};

}  // namespace rrconv::diagonal
