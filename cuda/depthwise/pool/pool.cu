// The pool family: the maximum of the taps that count, and its gradient.
//
// A thread holds two vectors of one pixel's channels, which share the work on indices and labels. A
// vector is 16 bytes, or one channel if they do not divide so. The forward pass records each
// maximum's tap, its *winner*, in a byte. The backward pass needs no labels and no atomics: an
// input adds up the cotangents of those windows over it that it has won.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/limits.h"
#include "cuda/family.h"

namespace rrconv {
namespace pool {
namespace {

constexpr int kThreads = 128, kVectorBytes = 16, kVectors = 2;
constexpr int kNoWinner = 255;
constexpr int kTapsAtOnce = 3;  // whose loads are in flight together

struct Plan : BasicPlan {
  int vector;  // its channels
  ChannelSplit split;
  FastDivisor width, height, depth, images;  // of the destination
  FastDivisor strides[3];
};

template <typename T, int N>
struct alignas(sizeof(T) * N) Values {
  T at[N];
};

// With an odd number of vectors, one thread's second is also another's.
struct Pixel {
  int number, channels[kVectors], x, y, z, image, set;
  bool exists;

  __device__ __forceinline__ explicit Pixel(const Plan& plan) {
    int block = blockIdx.x, thread = threadIdx.x;
    const int vector =
        plan.split.slices.DivMod(block) * plan.split.lanes + plan.split.lanes.DivMod(thread);
    channels[0] = vector * plan.vector;
    channels[1] = Min((vector + plan.split.vectors) * plan.vector, plan.p.groups - plan.vector);
    set = number = block * plan.split.rows + thread;
    x = plan.width.DivMod(set), y = plan.height.DivMod(set), z = plan.depth.DivMod(set);
    image = plan.images.DivMod(set);
    exists = vector < plan.split.vectors && set < plan.p.sets;
  }
};

// The N channels from `channel` on of a pixel of an array.
template <typename T, int N>
__device__ __forceinline__ Values<T, N>& At(const Problem& p, const void* array, int pixel,
                                            int channel) {
  T* first = static_cast<T*>(const_cast<void*>(array)) + channel;
  return *reinterpret_cast<Values<T, N>*>(Advance(first, pixel, p.groups * sizeof(T)));
}

// A vector's maxima so far. The first of equal values wins, and NaN beats everything.
template <typename T, int N, bool kPairs = sizeof(T) == 2 && N == 8>
struct Maxima {
  Values<T, N> values = {};
  int taps[N];

  __device__ __forceinline__ Maxima() {
#pragma unroll
    for (int& tap : taps) tap = kNoWinner;
  }
  __device__ __forceinline__ void Offer(const Values<T, N>& offered, int tap, bool counts,
                                        bool is_first) {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const Accumulator<T> value = offered.at[c], maximum = values.at[c];
      const bool wins = counts & (is_first | (value > maximum) | (value != value));
      values.at[c] = wins ? offered.at[c] : values.at[c];
      taps[c] = wins ? tap : taps[c];
    }
  }
  __device__ __forceinline__ Values<T, N> maxima() const { return values; }
  __device__ __forceinline__ Values<uint8_t, N> winners() const {
    Values<uint8_t, N> bytes;
#pragma unroll
    for (int c = 0; c < N; ++c) bytes.at[c] = taps[c];
    return bytes;
  }
};

// The same on two half values, and two taps, at a time.
template <typename T>
struct Maxima<T, 8, true> {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr uint32_t kBoth = 0x10001, kNone = kNoWinner * kBoth;

  Values<uint32_t, 4> values = {};
  uint32_t taps[4] = {kNone, kNone, kNone, kNone};

  __device__ __forceinline__ void Offer(const Values<T, 8>& offered, int tap, bool counts,
                                        bool is_first) {
    const uint32_t if_counts = counts ? ~0u : 0, if_first = counts & is_first ? ~0u : 0;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(offered.at)[w];
      const Pair& pair = reinterpret_cast<const Pair&>(word);
      const uint32_t wins =
          ((GreaterMask(T(), word, values.at[w]) | __hneu2_mask(pair, pair)) & if_counts) |
          if_first;
      values.at[w] = (word & wins) | (values.at[w] & ~wins);
      taps[w] = (tap * kBoth & wins) | (taps[w] & ~wins);
    }
  }
  __device__ __forceinline__ Values<T, 8> maxima() const {
    return reinterpret_cast<const Values<T, 8>&>(values);
  }
  __device__ __forceinline__ Values<uint8_t, 8> winners() const {
    const Values<uint32_t, 2> bytes = {
        {__byte_perm(taps[0], taps[1], 0x6420), __byte_perm(taps[2], taps[3], 0x6420)}};
    return reinterpret_cast<const Values<uint8_t, 8>&>(bytes);
  }
};

template <typename T, int N, bool kHasWinners>
__global__ void __launch_bounds__(kThreads) MaximumKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const Pixel at(plan);
  if (!at.exists) return;
  const auto label_at = [&](const Side& side, int pixel) {
    return Packed<int, 1>::LoadIf(p.labelled(),
                                  Advance(static_cast<const int*>(side.labels), pixel, sizeof(int)))
        .words[0];
  };
  const int label = label_at(
      dst, dst.first_label(at.set, at.image) + (at.z * dst.height + at.y) * dst.width + at.x);
  const int first_value = src.first_value(at.set, at.image),
            first_label = src.first_label(at.set, at.image);
  const int front = at.z * p.depth.stride - p.depth.pad,
            top = at.y * p.height.stride - p.height.pad, left = at.x * p.width.stride - p.width.pad;
  const int end = Min(left + p.width.taps, src.width);

  Maxima<T, N> maxima[kVectors];
  bool is_first = true;
#pragma unroll 1
  for (int z = Max(front, 0); z < Min(front + p.depth.taps, src.depth); ++z) {
#pragma unroll 1
    for (int y = Max(top, 0); y < Min(top + p.height.taps, src.height); ++y) {
      const int row = (z * src.height + y) * src.width;
      const int first_tap = ((z - front) * p.height.taps + y - top) * p.width.taps - left;
#pragma unroll 1
      for (int x = Max(left, 0); x < end; x += kTapsAtOnce) {
        Values<T, N> values[kTapsAtOnce][kVectors];
        int labels[kTapsAtOnce];
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          const int pixel = row + Min(x + i, end - 1);
          labels[i] = label_at(src, first_label + pixel);
#pragma unroll
          for (int v = 0; v < kVectors; ++v)
            values[i][v] = At<T, N>(p, src.values, first_value + pixel, at.channels[v]);
        }
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          const bool counts = (x + i < end) & (labels[i] == label) & !IsPad(p, label);
#pragma unroll
          for (int v = 0; v < kVectors; ++v)
            maxima[v].Offer(values[i][v], first_tap + x + i, counts, is_first);
          is_first &= !counts;
        }
      }
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    At<T, N>(p, plan.b.y, at.number, at.channels[v]) = maxima[v].maxima();
    if (kHasWinners)
      At<uint8_t, N>(p, plan.b.winners, at.number, at.channels[v]) = maxima[v].winners();
  }
}

// Calls `f(output, tap)` for each window along an axis that lies over the input.
template <typename F>
__device__ __forceinline__ void ForEachWindow(const Axis& axis, const FastDivisor& stride,
                                              int input, F f) {
  int output = input + axis.pad;
  if (output < 0) return;
#pragma unroll 1
  for (int tap = stride.DivMod(output); tap < axis.taps && output >= 0;
       tap += axis.stride, --output) {
    if (output < axis.out) f(output, tap);
  }
}

template <typename T, int N>
__device__ __forceinline__ void AddWon(Values<T, N> dy, Values<uint8_t, N> winners, int tap,
                                       Accumulator<T> (&sums)[N]) {
  if constexpr (N >= 4) {
    const auto& values = reinterpret_cast<const Packed<T, N>&>(dy);
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const uint32_t differences =
          reinterpret_cast<const uint32_t*>(winners.at)[c / 4] ^ tap * 0x01010101u;
      const float value = values[c];
      if ((differences & 0xffu << c % 4 * 8) == 0) sums[c] += value;
    }
  } else {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (winners.at[c] == tap) sums[c] += Accumulator<T>(dy.at[c]);
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) GradientKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Side& src = plan.g.src;
  const Pixel at(plan);
  if (!at.exists) return;
  const int first_value = src.first_value(at.set, at.image),
            first_winner = p.steps.winners(at.set, at.image) * src.pixels();
  Accumulator<T> sums[kVectors][N] = {};
  ForEachWindow(p.depth, plan.strides[0], at.z, [&](int z, int kz) {
    ForEachWindow(p.height, plan.strides[1], at.y, [&](int y, int ky) {
      ForEachWindow(p.width, plan.strides[2], at.x, [&](int x, int kx) {
        const int pixel = (z * src.height + y) * src.width + x,
                  tap = (kz * p.height.taps + ky) * p.width.taps + kx;
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          const auto dy = At<T, N>(p, src.values, first_value + pixel, at.channels[v]);
          AddWon(dy, At<uint8_t, N>(p, plan.b.winners, first_winner + pixel, at.channels[v]), tap,
                 sums[v]);
        }
      });
    });
  });
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    Values<T, N> dx;
#pragma unroll
    for (int c = 0; c < N; ++c) dx.at[c] = T(sums[v][c]);
    At<T, N>(p, plan.b.dx, at.number, at.channels[v]) = dx;
  }
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks =
      CeilDiv(plan.p.batch() * plan.g.dst.pixels(), plan.split.rows) * plan.split.slices;
  return WithAnyType(plan.p.type, [&](auto zero) {
    using T = decltype(zero);
    return WithConstant<1, int{kVectorBytes / sizeof(T)}>(plan.vector, [&](auto n) {
      const auto kernel = plan.g.transposed ? GradientKernel<T, n.value>
                          : plan.b.winners  ? MaximumKernel<T, n.value, true>
                                            : MaximumKernel<T, n.value, false>;
      return Enqueue(kernel, blocks, plan.split.threads(), 0, stream, plan);
    });
  });
}

Offer MakeOffer(const Problem& p, const Gpu&) {
  if (!p.maximum) return Offer::Cannot("takes only maxima");
  if (const char* limit = DepthwiseLimits(p, /*has_float64=*/true)) return Offer::Cannot(limit);
  if (p.labels == LabelType::kInt64) return Offer::Cannot("has no 64-bit labels");
  if (p.groups > 1 << 24) return Offer::Cannot("takes at most 2^24 channels");
  Plan plan = {p};
  const int wide = kVectorBytes / SizeOf(p.type);
  plan.vector = p.groups % wide ? 1 : wide;
  plan.split = ChannelSplit(CeilDiv(p.groups / plan.vector, kVectors), 32, kThreads);
  plan.width = plan.g.dst.width, plan.height = plan.g.dst.height, plan.depth = plan.g.dst.depth;
  plan.images = p.images;
  plan.strides[0] = p.depth.stride, plan.strides[1] = p.height.stride,
  plan.strides[2] = p.width.stride;
  const double values = 1. * p.batch() * plan.g.dst.pixels() * p.groups / plan.vector;
  const double taps = 1. * p.batch() * p.out_pixels() * p.taps() * p.groups / plan.vector;
  return OfferToLaunch(plan, Launch,
                       {{{"values", values}, {"taps", taps}}, {{"scalar", plan.vector == 1}}});
}

}  // namespace
}  // namespace pool

extern const Family kPoolFamily = {"pool", pool::MakeOffer, kMaximum};

}  // namespace rrconv
