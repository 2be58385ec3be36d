// The diagonal family in float32, where tensor cores would round. A warp takes one run of the track,
// and a lane one channel, with all its weights and its sums in registers. Masks predicate the
// multiply-adds.
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/depthwise/diagonal/mend.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::diagonal {
namespace {

// A lane's walk down its run, from step `first` on.
template <int kDepth, int kSide, bool kLabelled>
class Walk {
 public:
  static constexpr Window kWindow = {kDepth, kSide};
  static constexpr int kColumns = kWindow.columns(), kSources = kWindow.run_sources();

  __device__ __forceinline__ Walk(const Plan& plan, int set, const Track& track, const Run& run,
                                  int channel, int first)
      : plan_(plan), row_(track.SourceRow(plan, first)) {
    const Side& src = plan.g.src;
    const int z = run.z - plan.before_depth, x = run.x - plan.before_width;
    const int64_t pixel =
        src.first_value(set, run.image) + (int64_t{z} * src.height + row_) * src.width + x;
    source_ = static_cast<const float*>(src.values) + pixel * plan.p.groups + channel;
    const uint32_t across = Range{0, kSources}.Inside(x, 1, src.width).Bits();
#pragma unroll
    for (int d = 0; d < kDepth; ++d) existing_ |= InRange(z + d, src.depth) ? across << d * kSources : 0;
    const int64_t number = int64_t{set} * plan.runs_per_set + track.first_run + threadIdx.x / 32;
    masks_ = reinterpret_cast<const uint4*>(plan.masks() + (number * plan.steps + track.y + first) * kRun);
  }

  // Loads the next step's masks and sources. Returns whether its source row exists.
  __device__ __forceinline__ bool Load() {
    const Side& src = plan_.g.src;
    const int pixel_bytes = plan_.p.groups * sizeof(float);
#pragma unroll
    for (int i = 0; kLabelled && i < kRun / 2; ++i) {
      const uint4 pair = __ldg(masks_ + i);
      memcpy(words_[2 * i], &pair, sizeof(pair));
    }
    const uint32_t wanted = InRange(row_, src.height) ? existing_ : 0;
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const float* line = Advance(source_, d * src.height * src.width, pixel_bytes);
#pragma unroll
      for (int i = 0; i < kSources; ++i) {
        const float* address = Advance(line, i, pixel_bytes);
        sources_[d][i] = TestBit(wanted, d * kSources + i) ? __ldg(address) : 0;
      }
    }
    // Two steps ahead, a lane for each pixel.
    const int lane = FreshThreadIndex() % 32, d = lane / kSources;
    if (TestBit(existing_, lane) && InRange(row_ + 2, src.height)) {
      Prefetch(Advance(source_, (d * src.height + 2) * src.width + lane % kSources, pixel_bytes));
    }
    source_ = Advance(source_, src.width, pixel_bytes);
    masks_ += kRun / 2;
    return InRange(row_++, src.height);
  }

  // Calls `f(pixel, age, column, source)` for each pair of the step that counts. Without labels the
  // padding counts, as zeros.
  template <typename F>
  __device__ __forceinline__ void ForEachPair(F f) const {
    if constexpr (kLabelled) {
      constexpr uint64_t kPairs = kWindow.FloatPairs();
      uint32_t in_any[2] = {}, in_all[2] = {~0u, ~0u};
#pragma unroll
      for (int i = 0; i < 2 * kRun; ++i) in_any[i % 2] |= words_[i / 2][i % 2], in_all[i % 2] &= words_[i / 2][i % 2];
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

  static __device__ __forceinline__ int Tap(int age, int column) {
    return (column / kSide * kSide + age) * kSide + column % kSide;
  }

 private:
  template <bool kTests, typename F>
  __device__ __forceinline__ void Visit(F f) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // The `and` changes no pair's bit, but ptxas merges no tests of a word that comes from a load.
      const uint32_t words[2] = {kTests ? words_[i][0] & INT32_MAX : 0, kTests ? words_[i][1] & INT32_MAX : 0};
#pragma unroll
      for (int pair = 0; pair < kColumns * kSide; ++pair) {
        const int column = pair / kSide, age = pair % kSide, bit = Window{kDepth, kSide}.FloatBit(age, column);
        if (!kTests || TestBit(words[bit / 32], bit % 32)) {
          f(i, age, column, sources_[column / kSide][i + column % kSide]);
        }
      }
    }
  }

  const Plan& plan_;
  const float* source_;
  const uint4* masks_;
  int row_;
  uint32_t existing_ = 0, words_[kRun][2];
  float sources_[kDepth][kSources];
};

template <int kDepth, int kSide, bool kLabelled>
__global__ void __launch_bounds__(kFloatThreads, Window{kDepth, kSide}.FloatBlocksPerSm())
    GatherKernel(const __grid_constant__ Plan plan) {
  using Steps = Walk<kDepth, kSide, kLabelled>;
  constexpr int kTaps = kSide * Steps::kColumns;
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const Track track(plan, block.split);
  const Run run(plan, track.first_run + threadIdx.x / 32);
  const int channel = block.channel + threadIdx.x % 32;
  if (!run.exists || channel >= p.groups) return;

  float weights[kTaps];
  const float* kernel = static_cast<const float*>(plan.b.kernel) + channel +
                        p.steps.kernel(block.set, 0) * p.kernel_size() +
                        (plan.g.transposed ? (kTaps - 1) * p.groups : 0);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    weights[tap] = __ldg(Advance(kernel, tap, (plan.g.transposed ? -4 : 4) * p.groups));
  }
  // Steps above the image would add nothing.
  const int first = Max(Min(-track.SourceRow(plan, 0), kSide - 1), 0);
  const int width = Min(dst.width - run.x, kRun), corner = (run.z * dst.height + track.y) * dst.width + run.x;
  Steps walk(plan, block.set, track, run, channel, first);
  float older[kSide - 1][kRun][1] = {};
  bool has_nan = false;
#pragma unroll 1
  for (int row = first - (kSide - 1); row < track.rows; ++row) {
    float sums[kSide][kRun][1] = {};
    memcpy(sums[1], older, sizeof(older));
    if (walk.Load()) {
      walk.ForEachPair([&](int i, int age, int column, float source) {
        sums[age][i][0] = fmaf(source, weights[Steps::Tap(age, column)], sums[age][i][0]);
      });
    }
    memcpy(older, sums, sizeof(older));
    if (row < 0) continue;
    const uint32_t stored = (1u << width) - 1;
    const uint32_t live = kLabelled && p.has_pad_label ? walk.PixelsWith(kOldestLiveBit) : stored;
    const int pixel = corner + row * dst.width;
    has_nan |= FinishPixels<float, /*kStartedFromBias=*/false>(
        plan, {block.set, run.image, channel, int64_t{pixel} * p.groups + channel, stored, live, pixel, 1},
        [&](auto* base, int i) { return Advance(base, i, p.groups * sizeof(float)); }, sums[kSide - 1]);
  }
  if (!kLabelled && has_nan) {
    MendResults<float>(plan, block.set, run.image * dst.pixels() + corner, channel, track.rows, width, 1);
  }
}

// The cotangents of the sums in one row of a run, or zeros where `live` has no bit.
template <bool kFromOutput>
__device__ __forceinline__ void LoadCotangents(const Plan& plan, int64_t first, uint32_t live,
                                               float (&dz)[kRun]) {
  const int pixel_bytes = plan.p.groups * sizeof(float);
  const auto load = [&](const void* array, float (&values)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float* address = Advance(static_cast<const float*>(array) + first, i, pixel_bytes);
      values[i] = TestBit(live, i) ? __ldg(address) : 0;
    }
    const int lane = FreshThreadIndex() % 32;
    if (TestBit(live, lane)) {
      Prefetch(Advance(static_cast<const float*>(array) + first, 2 * plan.g.dst.width + lane, pixel_bytes));
    }
  };
  if constexpr (!kFromOutput) return load(plan.g.dst.values, dz);
  float dy[kRun];
  load(plan.g.dst.values, dy);
  load(plan.b.output, dz);
  PullBack<kRun>(plan.p.activation, dz, [&](int i) { return dy[i]; });
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    float* address = Advance(static_cast<float*>(plan.b.dz) + first, i, pixel_bytes);
    if (TestBit(live, i)) *address = dz[i];
  }
}

template <int kDepth, int kSide, bool kLabelled, bool kFromOutput>
__global__ void __launch_bounds__(kFloatThreads, Window{kDepth, kSide}.FloatBlocksPerSm())
    KernelGradKernel(const __grid_constant__ Plan plan) {
  using Steps = Walk<kDepth, kSide, kLabelled>;
  constexpr int kTaps = kSide * Steps::kColumns;
  __shared__ float of_second_run[kTaps + 1][32];
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const int lane = threadIdx.x % 32, channel = block.channel + lane;
  float sums[kTaps + kFromOutput] = {};  // the last is the bias gradient
#pragma unroll 1
  for (int index = block.split; index < plan.tracks_per_set; index += plan.splits) {
    const Track track(plan, index);
    const Run run(plan, track.first_run + threadIdx.x / 32);
    if (!run.exists || channel >= p.groups) continue;
    const int end = Max(Min(track.rows + kSide - 1, plan.g.src.height - track.SourceRow(plan, 0)), kFromOutput * track.rows);
    const int pixel = (run.z * dst.height + track.y) * dst.width + run.x;
    int64_t first = (dst.first_value(block.set, run.image) + pixel) * p.groups + channel;
    const uint32_t existing = (1u << Min(dst.width - run.x, kRun)) - 1;
    Steps walk(plan, block.set, track, run, channel, 0);
    float dz[kSide][kRun] = {};  // the newest row first
#pragma unroll 1
    for (int step = 0; step < end; ++step, first += dst.width * p.groups) {
#pragma unroll
      for (int age = kSide - 1; age > 0; --age) memcpy(dz[age], dz[age - 1], sizeof(dz[0]));
      const bool has_source = walk.Load();
      LoadCotangents<kFromOutput>(plan, first, step < track.rows ? existing : 0, dz[0]);
#pragma unroll
      for (int i = 0; kFromOutput && i < kRun; ++i) sums[kTaps + kFromOutput - 1] += dz[0][i];
      if (!has_source) continue;
      walk.ForEachPair([&](int i, int age, int column, float source) {
        float& sum = sums[Steps::Tap(age, column)];
        sum = fmaf(source, dz[age][i], sum);
      });
    }
  }

  float* partials = plan.partials() + (int64_t{block.set} * plan.splits + block.split) * plan.partial_size();
#pragma unroll
  for (int tap = 0; threadIdx.x >= 32 && tap < kTaps + kFromOutput; ++tap) of_second_run[tap][lane] = sums[tap];
  __syncthreads();
  bool has_nan = false;
#pragma unroll
  for (int tap = 0; threadIdx.x < 32 && channel < p.groups && tap < kTaps + kFromOutput; ++tap) {
    const float sum = *Advance(partials + channel, tap, p.groups * sizeof(float)) = sums[tap] + of_second_run[tap][lane];
    has_nan |= isnan(sum);
  }
  if (__syncthreads_or(has_nan)) MendPartials<float>(plan, partials);
}

}  // namespace

cudaError_t LaunchFloats(const Plan& plan, cudaStream_t stream) {
  return WithWindow(plan, [&](auto depth, auto side) {
    return WithConstant<0, 1>(plan.p.labelled(), [&](auto labelled) {
      constexpr int kDepth = decltype(depth)::value, kSide = decltype(side)::value;
      const auto kernel = !plan.kernel_grad() ? GatherKernel<kDepth, kSide, labelled.value>
                          : plan.p.has_output ? KernelGradKernel<kDepth, kSide, labelled.value, true>
                                              : KernelGradKernel<kDepth, kSide, labelled.value, false>;
      return Enqueue(kernel, plan.blocks(), kFloatThreads, 0, stream, plan);
    });
  });
}

}  // namespace rrconv::diagonal
