// Repairs y or dx. Each thread looks at a run and screens it. The block then deals out the runs
// that are left to its warps, whose lanes share the products of one at a time.
#include "cuda/common/normalize.cuh"
#include "cuda/repair/run.cuh"

namespace rrconv::repair {
namespace {

// A thread takes a sum of up to this many terms to its end. Of a longer one it screens half as
// many.
constexpr int kShortSum = 64;

// A run of the sums at one pixel. A term has M members, which one instruction loads.
template <typename T, int N, int M>
class Run {
 public:
  __device__ __forceinline__ Run(const Plan& plan, const Pixel& at, int channel)
      : plan_(plan), at_(at), channel_(channel), label_(at.Label(plan.p, plan.g.dst)) {
    const Problem& p = plan.p;
    const Side& src = plan.g.src;
    int group = channel;
    const int own_member = plan.dst_per_group.DivMod(group), first = group * plan.src_per_group;
    sources_ = static_cast<const T*>(src.values) + first +
               src.first_value(at.set, at.image) * p.groups * plan.src_per_group;
    first_label_ = src.first_label(at.set, at.image);
    weights_ = static_cast<const T*>(plan.b.kernel) + p.steps.kernel(at.set, 0) * p.kernel_size() +
               (plan.g.transposed ? own_member * p.out_channels() + first : channel);
  }

  // Those of `wanted` that are neither found to be true NaNs nor written to `results`.
  __device__ __forceinline__ uint32_t Screen(uint32_t wanted, T* results) const {
    const Problem& p = plan_.p;
    const auto nans_of = [&](const void* operand, int64_t row) {
      const T* address = static_cast<const T*>(operand) + row * p.result_channels() + channel_;
      return operand ? Nans<N>(Packed<T, N>::Load(address)) : 0;
    };
    Sums<N> sums;
    Add<1>(sums, [](int, int& tap, int& member) { tap = member = 0; });
    if (!sums.Open(wanted)) return 0;
    wanted &= ~nans_of(plan_.b.bias, p.steps.bias(at_.set, at_.image));
    wanted &= ~nans_of(plan_.b.residual, at_.Index(plan_.g.dst, p.steps.residual));
    const bool is_short = plan_.terms <= kShortSum;
#pragma unroll 1
    for (int first = 1; first < (is_short ? plan_.terms : kShortSum / 2) && sums.Open(wanted);
         first += kAtOnce) {
      Add<kAtOnce>(sums, [&](int i, int& tap, int& member) {
        member = first + i;
        tap = plan_.taps.DivMod(member);
      });
    }
    wanted = sums.Open(wanted);
    if (!is_short || p.pooled() || p.normalize == Normalize::kWeight) return wanted;
#pragma unroll 1
    for (; wanted != 0; wanted &= wanted - 1) {
      const int c = __ffs(wanted) - 1;
      results[c] = Finished(c, sums[c], true);
    }
    return 0;
  }

  // The result for channel `lane % N`, if that is wanted. It also writes the sum where the call
  // keeps those. The whole warp must call this.
  __device__ __forceinline__ T Value(uint32_t wanted) const {
    const Problem& p = plan_.p;
    const int own = channel_ + threadIdx.x % N;
    float sum = Sum(wanted, false);
    if (p.normalize == Normalize::kWeight) {
      const float* empty_values = static_cast<const float*>(plan_.b.empty_value) +
                                  p.steps.empty_value(at_.set, at_.image) * p.out_channels();
      NormalizeSum(1.f, sum, Sum(wanted, true), p.has_empty_value ? empty_values[own] : 0);
    }
    const int c = threadIdx.x % N;
    return Finished(c, sum, threadIdx.x % 32 < N && TestBit(wanted, c));
  }

 private:
  __device__ __forceinline__ T Finished(int c, float sum, bool keeps) const {
    const int pixel = at_.InImage(plan_.g.dst);
    return FinishElement<T>(plan_.p, plan_.b, at_.set, at_.image, pixel, channel_ + c, sum, keeps);
  }

  // Adds terms, for which `term(i, tap, member)` gives the numbers. There is none past the last of
  // either. With `of_ones` the source is taken for ones, so that they add up to the kept weights.
  template <int kCount, typename Numbers>
  __device__ __forceinline__ void Add(Sums<N>& sums, Numbers term, bool of_ones = false) const {
    const Problem& p = plan_.p;
    const Side& src = plan_.g.src;
    int taps[kCount], members[kCount], pixels[kCount];
    bool counts[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      term(i, taps[i], members[i]);
      counts[i] = (taps[i] < plan_.taps) & (members[i] < plan_.terms_per_tap);
      members[i] *= M;
      Tap tap = Tap::Numbered(plan_, taps[i]);
      const Pixel from = {0, 0, plan_.reach[0].Source(at_.z, tap.z, counts[i]),
                          plan_.reach[1].Source(at_.y, tap.y, counts[i]),
                          plan_.reach[2].Source(at_.x, tap.x, counts[i])};
      pixels[i] = from.InImage(src);
      taps[i] = (tap.z * p.height.taps + tap.y) * p.width.taps + tap.x;
    }
    WithLabelType(p, [&](auto zero) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        using Label = decltype(zero);
        counts[i] &=
            LabelIf<Label>(counts[i], src.labels, first_label_ + pixels[i]) == Label(label_);
      }
    });
    // A term's weights are M x N. In memory a row runs along the channels, or if transposed along
    // the members. Depthwise, each channel has a source of its own.
    const auto add = [&](auto depthwise, auto transposed) {
      constexpr bool kDepthwise = depthwise.value, kTransposed = transposed.value;
      constexpr int kSources = kDepthwise ? N : M, kRows = kTransposed ? N : M;
      Packed<T, kSources> sources[kCount];
      Packed<T, M * N / kRows> weights[kCount][kRows];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int pixel_bytes = p.groups * plan_.src_per_group * sizeof(T);
        sources[i] =
            sources[i].LoadIf(counts[i], Advance(sources_ + members[i], pixels[i], pixel_bytes));
        const int line = taps[i] * p.in_per_group + (kTransposed ? 0 : members[i]);
        const T* first = weights_ + (kTransposed ? members[i] : 0);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          weights[i][row] = weights[i][row].LoadIf(
              counts[i], Advance(first, line + row, p.out_channels() * sizeof(T)));
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int s = 0; s < kSources; ++s) {
          const float source = of_ones ? 1 : sources[i][s];
#pragma unroll
          for (int c = kDepthwise ? s : 0; c < (kDepthwise ? s + 1 : N); ++c) {
            const float weight = kTransposed ? weights[i][c][s] : weights[i][s % M][c];
            sums.values[c] = fmaf(source, weight, sums.values[c]);
          }
        }
      }
    };
    if (M == 1 && p.depthwise()) return add(std::bool_constant<M == 1>(), std::false_type());
    plan_.g.transposed ? add(std::false_type(), std::true_type())
                       : add(std::false_type(), std::false_type());
  }

  // For channel `lane % N`, if that is wanted.
  __device__ __forceinline__ float Sum(uint32_t wanted, bool of_ones) const {
    Sums<N> sums;
#pragma unroll 1
    for (int first = 0;
         first < plan_.terms && sums.OpenAmong(wanted, __reduce_or_sync(kAllLanes, sums.Ends()));
         first += 32 * kAtOnce / 2) {
      const auto term = [&](int i, int& tap, int& member) {
        tap = first + 32 * i + threadIdx.x % 32;
        member = plan_.terms_per_tap.DivMod(tap);
      };
      Add<kAtOnce / 2>(sums, term, of_ones);
    }
    return sums.OfWarp();
  }

  const Plan& plan_;
  const Pixel at_;
  const int channel_;
  const int64_t label_;
  const T *sources_,
      *weights_;  // of the first member, in the image's first pixel and the first tap
  int first_label_;
};

template <typename T, int N, int M>
struct Results {
  const Plan& plan;
  T* values = static_cast<T*>(plan.g.result);
  int pixel_runs = plan.p.result_channels() / N;

  __device__ __forceinline__ int64_t runs() const {
    const Problem& p = plan.p;
    return p.batch() * (p.pooled() ? p.pooling.pixels() : plan.g.dst.pixels()) * pixel_runs;
  }

  __device__ __forceinline__ Packed<T, N> Load(int64_t run) const {
    return run < runs() ? Packed<T, N>::template Load<true>(values + run * N) : Packed<T, N>{};
  }

  // With a pool, it lies on the pooled grid.
  __device__ __forceinline__ Pixel Locate(int64_t run, int& channel) const {
    const Pooling& pool = plan.p.pooling;
    channel = DivMod(run, pixel_runs) * N;
    return plan.p.pooled()
               ? Pixel::Numbered(plan, run, pool.depth.out, pool.height.out, pool.width.out)
               : Pixel::Numbered(plan, run);
  }

  // One true NaN makes that of a pooling window, so the screen looks at its first sum.
  __device__ __forceinline__ uint32_t Screen(int64_t run, uint32_t wanted) const {
    const Pooling& pool = plan.p.pooling;
    int channel;
    Pixel at = Locate(run, channel);
    at.z = PoolSpan(pool.depth, at.z).begin, at.y = PoolSpan(pool.height, at.y).begin;
    at.x = PoolSpan(pool.width, at.x).begin;
    return Run<T, N, M>{plan, at, channel}.Screen(wanted, values + run * N);
  }

  // The whole warp must call this.
  __device__ __forceinline__ void Repair(int64_t run, uint32_t wanted) const {
    const Problem& p = plan.p;
    int channel, winner;
    const Pixel at = Locate(run, channel);
    const T value = Pooled<T>(p.pooling, at.z, at.y, at.x, winner, [&](int z, int y, int x) {
      return Run<T, N, M>{plan, {at.set, at.image, z, y, x}, channel}.Value(wanted);
    });
    const int lane = threadIdx.x % 32;
    if (!TestBit(wanted, lane)) return;
    values[run * N + lane] = value;
    if (p.pooling.has_winners) plan.b.winners[run * N + lane] = winner;
  }
};

template <typename T, int N, int M>
__global__ void __launch_bounds__(kThreads, 1) ResultsKernel(const __grid_constant__ Plan plan) {
  const Report report(plan.b);
  if (!report.exists()) return;
  // A thread looks at kAtOnce runs, and has a byte for each, with a bit for each open channel.
  __shared__ uint32_t open[kThreads];
  const Results<T, N, M> results = {plan};
  // Neighbouring warps' runs go to different blocks, so that NaNs in one place keep many busy.
  const auto offset = [](int thread, int i) {
    return ((i * kWarps + thread / 32) * gridDim.x + blockIdx.x) * 32 + thread % 32;
  };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll 1
  for (int64_t first = 0; first < results.runs(); first += kAtOnce * gridDim.x * kThreads) {
    Packed<T, N> values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = results.Load(first + offset(threadIdx.x, i));
    uint32_t nans = 0, left = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) nans |= Nans<N>(values[i]) << 8 * i;
#pragma unroll 1
    for (int i = 0; nans != 0; ++i, nans >>= 8) {
      if (nans & 0xff) left |= results.Screen(first + offset(threadIdx.x, i), nans & 0xff) << 8 * i;
    }
    if (!__syncthreads_or(left)) continue;
    open[threadIdx.x] = left;
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < kAtOnce; ++i) {
      const auto wanted = [&](int thread) { return open[thread] >> 8 * i & 0xff; };
#pragma unroll 1
      for (uint32_t rest = __ballot_sync(kAllLanes, wanted(lane * kWarps + warp)); rest != 0;
           rest &= rest - 1) {
        const int thread = (__ffs(rest) - 1) * kWarps + warp;
        results.Repair(first + offset(thread, i), wanted(thread));
        __syncwarp();
      }
    }
  }
  report.Close();
}

}  // namespace

cudaError_t LaunchResults(const Plan& plan, cudaStream_t stream) {
  return EnqueueRepair(plan, stream, [&](auto zero, auto run) {
    using T = decltype(zero);
    return plan.members == 4 ? ResultsKernel<T, run.value, 4> : ResultsKernel<T, run.value, 1>;
  });
}

}  // namespace rrconv::repair
