// The diagonal family in float32, where tensor cores would round. A warp takes one run of the
// track, and a lane one channel, with all its weights and its sums in registers. Masks predicate
// the multiply-adds.
#include "cuda/depthwise/mma/diagonal/float_walk.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::diagonal {
namespace {

template <int kDepth, int kSide, bool kLabelled>
__global__ void __launch_bounds__(kFloatThreads, Window{kDepth, kSide}.FloatBlocksPerSm())
    GatherKernel(const __grid_constant__ Plan plan) {
  using Steps = Walk<kDepth, kSide, kLabelled, 0>;
  constexpr int kTaps = kSide * Steps::kColumns;
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const Track track(plan, block.split);
  const Run run(plan, track.first_run + threadIdx.x / 32);
  if (!run.exists) return;
  // Lanes past the last channel help with the copies, and store nothing.
  const bool has_channel = block.channel + threadIdx.x % 32 < p.groups;
  const int channel = has_channel ? block.channel + threadIdx.x % 32 : 0;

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
  const int width = has_channel ? Min(dst.width - run.x, kRun) : 0,
            corner = (run.z * dst.height + track.y) * dst.width + run.x;
  Steps walk(plan, block, track, run, first, track.rows + kSide - 1);
  float older[kSide - 1][kRun][1] = {};
  bool has_nan = false;
#pragma unroll 1
  for (int row = first - (kSide - 1); row < track.rows; ++row) {
    float sums[kSide][kRun][1] = {};
    memcpy(sums[1], older, sizeof(older));
    if (walk.Next()) {
      walk.ForEachPair([&](int i, int age, int column, float source) {
        sums[age][i][0] =
            fmaf(source, weights[Window{kDepth, kSide}.Tap(age, column)], sums[age][i][0]);
      });
    }
    memcpy(older, sums, sizeof(older));
    if (row < 0) continue;
    const uint32_t stored = (1u << width) - 1;
    const uint32_t live = kLabelled && p.has_pad_label ? walk.PixelsWith(kOldestLiveBit) : stored;
    const int pixel = corner + row * dst.width;
    has_nan |= FinishPixels<float, /*kStartedFromBias=*/false>(
        plan,
        {block.set, run.image, channel, int64_t{pixel} * p.groups + channel, stored, live, pixel,
         1},
        [&](auto* base, int i) { return Advance(base, i, p.groups * sizeof(float)); },
        sums[kSide - 1]);
  }
  AwaitCopies();
  if (!kLabelled && has_nan) ReportNan(plan.b);
}

template <int kDepth, int kSide, bool kLabelled, bool kFromOutput>
__global__ void __launch_bounds__(kFloatThreads, Window{kDepth, kSide}.FloatBlocksPerSm())
    KernelGradKernel(const __grid_constant__ Plan plan) {
  using Steps = Walk<kDepth, kSide, kLabelled, 1 + kFromOutput>;
  constexpr int kTaps = kSide * Steps::kColumns;
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const int lane = threadIdx.x % 32, channel = block.channel + lane;
  float sums[kTaps + kFromOutput] = {};  // the last is the bias gradient
#pragma unroll 1
  for (int index = block.split; index < plan.tracks_per_set; index += plan.splits) {
    const Track track(plan, index);
    const Run run(plan, track.first_run + threadIdx.x / 32);
    if (!run.exists) continue;
    const int end = Max(Min(track.rows + kSide - 1, plan.g.src.height - track.SourceRow(plan, 0)),
                        kFromOutput * track.rows);
    const int pixel = (run.z * dst.height + track.y) * dst.width + run.x;
    const int width = channel < p.groups ? dst.width - run.x : 0;
    float* dz_row = static_cast<float*>(plan.b.dz) + channel +
                    (dst.first_value(block.set, run.image) + pixel) * p.groups;
    Steps walk(plan, block, track, run, 0, end);
    float dz[kSide][kRun] = {};  // the newest row first
#pragma unroll 1
    for (int step = 0; step < end; ++step, dz_row += dst.width * p.groups) {
#pragma unroll
      for (int age = kSide - 1; age > 0; --age) memcpy(dz[age], dz[age - 1], sizeof(dz[0]));
      const bool has_source = walk.Next();
      walk.ReadOwn(kFromOutput, dz[0]);
      if constexpr (kFromOutput) {
        float dy[kRun];
        walk.ReadOwn(0, dy);
        PullBack<kRun>(p.activation, dz[0], [&](int i) { return dy[i]; });
        const uint32_t live = kLabelled && p.has_pad_label ? walk.PixelsWith(kLiveBit) : ~0u;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (!TestBit(live, i)) dz[0][i] = 0;
          float* address = Advance(dz_row, i, p.groups * sizeof(float));
          if (step < track.rows && i < width) *address = dz[0][i];
          sums[kTaps] += dz[0][i];
        }
      }
      if (!has_source) continue;
      walk.ForEachPair([&](int i, int age, int column, float source) {
        float& sum = sums[Window{kDepth, kSide}.Tap(age, column)];
        sum = fmaf(source, dz[age][i], sum);
      });
    }
    AwaitCopies();
  }

  __syncthreads();  // the rings are free
  auto* of_second_run = Shared<float[32]>(0);
  float* partials =
      plan.partials() + (int64_t{block.set} * plan.splits + block.split) * plan.partial_size();
#pragma unroll
  for (int tap = 0; threadIdx.x >= 32 && tap < kTaps + kFromOutput; ++tap)
    of_second_run[tap][lane] = sums[tap];
  __syncthreads();
  bool has_nan = false;
#pragma unroll
  for (int tap = 0; threadIdx.x < 32 && channel < p.groups && tap < kTaps + kFromOutput; ++tap) {
    const float sum = *Advance(partials + channel, tap, p.groups * sizeof(float)) =
        sums[tap] + of_second_run[tap][lane];
    has_nan |= isnan(sum);
  }
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchFloats(const Plan& plan, cudaStream_t stream) {
  return WithWindow(plan, [&](auto depth, auto side, auto /*stride*/) {
    return WithConstant<0, 1>(plan.p.labelled(), [&](auto labelled) {
      constexpr int kDepth = decltype(depth)::value, kSide = decltype(side)::value;
      const auto kernel = !plan.kernel_grad() ? GatherKernel<kDepth, kSide, labelled.value>
                          : plan.p.has_output
                              ? KernelGradKernel<kDepth, kSide, labelled.value, true>
                              : KernelGradKernel<kDepth, kSide, labelled.value, false>;
      return Enqueue(kernel, plan.blocks(), kFloatThreads, plan.shared_bytes(), stream, plan);
    });
  });
}

}  // namespace rrconv::diagonal
