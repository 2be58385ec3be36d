// The first phase of a kernel gradient's repair, which reads x and dy. It keeps the extremes of
// each, and a sample of the pixels that are not finite: the *witnesses*.
#pragma once

#include "cuda/repair/run.cuh"

namespace rrconv::repair {

// A share of one phase, as large as a block. Any block may take it.
struct Task {
  int number;

  // Neighbouring warps are in different tasks, so that little work is still spread out.
  __device__ __forceinline__ int thread() const {
    return (threadIdx.x / 32 * gridDim.x + number) * 32 + threadIdx.x % 32;
  }
  __device__ __forceinline__ int threads() const { return gridDim.x * kThreads; }
};

// The type and the run of a kernel gradient. With kThroughPool, dy is the cotangent of a 2x2
// maximum in a half type, and that of the sums was never written.
template <typename Value, int kRun, bool kThroughPool>
struct Operands {
  using T = Value;
  static constexpr int N = kRun;

  // The cotangents of the sums, at a pixel that is counted with `dst.value_steps`.
  static __device__ __forceinline__ Packed<T, N> Cotangents(const Plan& plan, int pixel,
                                                            int channel, bool wanted) {
    const Problem& p = plan.p;
    if constexpr (!kThroughPool) {
      const T* first = static_cast<const T*>(plan.g.dst.values) + channel;
      return Packed<T, N>::LoadIf(wanted, Advance(first, pixel, p.out_channels() * sizeof(T)));
    } else {
      const Pixel at = Pixel::Numbered(plan, pixel);
      const int height = p.pooling.height.out, width = p.pooling.width.out;
      wanted &= (at.y >> 1 < height) & (at.x >> 1 < width);
      const auto load = [&](const auto* values, BatchSteps steps, bool is_read) {
        const int quad =
            (int(steps(at.set, at.image)) * height + (at.y >> 1)) * width + (at.x >> 1);
        constexpr int kBytes = sizeof(*values);
        return Packed<T, N * kBytes / 2>::LoadIf(
            wanted & is_read,
            Advance(reinterpret_cast<const T*>(values + channel), quad, p.out_channels() * kBytes));
      };
      const bool is_relu = p.activation == Activation::kRelu;
      auto dy = load(static_cast<const T*>(plan.b.dy), p.steps.dy, true);
      const auto output = load(static_cast<const T*>(plan.b.output), p.steps.output, is_relu);
      const auto winners = load(plan.b.winners, p.steps.winners, true);
      const uint32_t position = (at.y % 2 * 2 + at.x % 2) * 0x01010101u;
#pragma unroll
      for (int w = 0; w < N / 2; ++w) {
        const uint32_t wins = __vcmpeq4(winners.words[w / 2], position);
        dy.words[w] &= __byte_perm(wins, 0, w % 2 ? 0x3322 : 0x1100);
        if (is_relu) dy.words[w] &= GreaterMask(T(), output.words[w], 0);
      }
      return dy;
    }
  }
};

// Findings are joined by `atomicMax`, so they are the same whatever the order. Of the pixels whose
// hashes begin alike, the witness is that with the greatest. The hash is one to one, and never 0.
constexpr uint32_t kHash = 0x9e3779b1, kUnhash = 0x0e8b2f51;
static_assert(kHash * kUnhash == 1);

__device__ __forceinline__ uint32_t Hashed(int pixel) { return (pixel + 1) * kHash; }
__device__ __forceinline__ int Unhashed(uint32_t hash) { return hash * kUnhash - 1; }

// A float as an integer of the same order, and back. The NaN of `MaxOrNan` is the greatest.
__device__ __forceinline__ uint32_t Ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
__device__ __forceinline__ float Unordered(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
}

// Reads one side. `load(pixel, channel)` gives N values of a pixel that is counted with its steps.
template <int N, typename Load>
__device__ __forceinline__ void Survey(const Plan& plan, Task task, const Side& side, int channels,
                                       Findings& findings, Load load) {
  const Problem& p = plan.p;
  __shared__ unsigned witnesses[kWitnesses];
  __syncthreads();
  if (threadIdx.x < kWitnesses) witnesses[threadIdx.x] = 0;
  __syncthreads();
  const int pixel_runs = channels / N, pixels = p.batch() * side.pixels();
  const int pixel_step = task.threads() / pixel_runs, run_step = task.threads() % pixel_runs;
  const auto place = [&](int pixel) {
    return Pixel::Numbered(plan, pixel, side.depth, side.height, side.width);
  };
  const bool is_dense = side.value_steps(p.sets - 1, p.images - 1) == p.batch() - 1;
  int pixel = task.thread() / pixel_runs, run = task.thread() % pixel_runs;
  float extremes[2] = {-INFINITY, -INFINITY};
#pragma unroll 1
  while (pixel < pixels) {
    decltype(load(0, 0)) values[kAtOnce];
    int numbers[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      numbers[i] = Min(pixel, pixels - 1);
      values[i] =
          load(is_dense ? numbers[i] : place(numbers[i]).Index(side, side.value_steps), run * N);
      pixel += pixel_step, run += run_step;
      if (run >= pixel_runs) run -= pixel_runs, ++pixel;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float high = -INFINITY, negated_low = -INFINITY;
#pragma unroll
      for (int c = 0; c < N; ++c) {
        const float value = values[i][c];
        high = MaxOrNan(high, value), negated_low = MaxOrNan(negated_low, -value);
      }
      if (!(high < INFINITY && negated_low < INFINITY)) {
        if (p.has_pad_label && IsPad(p, place(numbers[i]).Label(p, side))) continue;
        atomicMax(witnesses + (Hashed(numbers[i]) >> (32 - kWitnessBits)), Hashed(numbers[i]));
      }
      extremes[0] = MaxOrNan(extremes[0], high), extremes[1] = MaxOrNan(extremes[1], negated_low);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t key = __reduce_max_sync(kAllLanes, Ordered(extremes[i]));
    if (threadIdx.x % 32 == 0) atomicMax(findings.extremes + i, key);
  }
  __syncthreads();
  if (threadIdx.x < kWitnesses && witnesses[threadIdx.x] != 0)
    atomicMax(findings.witnesses + threadIdx.x, witnesses[threadIdx.x]);
}

template <typename Call>
__device__ __forceinline__ void FindWitnesses(const Plan& plan, Task task, Progress& progress) {
  using T = typename Call::T;
  const Problem& p = plan.p;
  const auto survey_x = [&](auto run) {
    Survey<run.value>(
        plan, task, plan.g.src, p.in_channels(), progress.findings[0], [&](int pixel, int channel) {
          const T* first = static_cast<const T*>(plan.g.src.values) + channel;
          return Packed<T, run.value>::Load(Advance(first, pixel, p.in_channels() * sizeof(T)));
        });
  };
  p.in_channels() % Call::N == 0 ? survey_x(std::integral_constant<int, Call::N>())
                                 : survey_x(std::integral_constant<int, 1>());
  Survey<Call::N>(
      plan, task, plan.g.dst, p.out_channels(), progress.findings[1],
      [&](int pixel, int channel) { return Call::Cotangents(plan, pixel, channel, true); });
}

// Whether all products that are not finite are infinities of one sign. Any sum that meets one is
// then that infinity.
__device__ __forceinline__ bool InfinitiesAgree(const Progress& progress) {
  const auto extreme = [&](int side, int i) {
    return (i ? -1 : 1) * Unordered(__ldcg(progress.findings[side].extremes + i));
  };
  float corners = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) corners += __fmul_rn(extreme(0, i / 2), extreme(1, i % 2));
  return isinf(corners);
}

}  // namespace rrconv::repair
