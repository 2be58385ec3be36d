// The pool family: the maximum of the taps that count, and its gradient.
//
// A thread holds 16 bytes of one pixel's channels, or one channel if they do not divide so. The
// forward pass records each maximum's tap, its *winner*, in a byte. The backward pass needs no labels
// and no atomics: an input adds up the cotangents of those windows over it that it has won.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/limits.h"
#include "cuda/family.h"

namespace rrconv {
namespace pool {
namespace {

constexpr int kThreads = 256, kVectorBytes = 16;
constexpr int kNoWinner = 255;
constexpr int kTapsAtOnce = 3;  // whose loads are in flight together

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  ChannelSplit split;
  FastDivisor width, height, depth, images;  // of the destination
  FastDivisor strides[3];
};

template <typename T, int N>
struct alignas(sizeof(T) * N) Values {
  T at[N];
};

struct Pixel {
  int number, channel, x, y, z, image, set;
  bool exists;

  __device__ __forceinline__ Pixel(const Plan& plan, int channels) {
    int block = blockIdx.x, thread = threadIdx.x;
    const int vector = plan.split.slices.DivMod(block) * plan.split.lanes + plan.split.lanes.DivMod(thread);
    channel = vector * channels;
    set = number = block * plan.split.rows + thread;
    x = plan.width.DivMod(set), y = plan.height.DivMod(set), z = plan.depth.DivMod(set);
    image = plan.images.DivMod(set);
    exists = vector < plan.split.vectors && set < plan.p.sets;
  }
};

// The N channels from `channel` on of a pixel of an array.
template <typename T, int N>
__device__ __forceinline__ Values<T, N>& At(const Problem& p, const void* array, int pixel, int channel) {
  return *reinterpret_cast<Values<T, N>*>(static_cast<T*>(const_cast<void*>(array)) + channel + int64_t{pixel} * p.groups);
}

// The first of equal maxima wins, and NaN beats everything.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) MaximumKernel(const __grid_constant__ Plan plan) {
  using A = Accumulator<T>;
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const Pixel at(plan, N);
  if (!at.exists) return;
  const auto label_at = [&](const Side& side, int pixel) { return p.labelled() ? static_cast<const int*>(side.labels)[pixel] : 0; };
  const int label = label_at(dst, dst.first_label(at.set, at.image) + (at.z * dst.height + at.y) * dst.width + at.x);
  const int first_value = src.first_value(at.set, at.image), first_label = src.first_label(at.set, at.image);
  const int front = at.z * p.depth.stride - p.depth.pad, top = at.y * p.height.stride - p.height.pad,
            left = at.x * p.width.stride - p.width.pad;
  const int end = Min(left + p.width.taps, src.width);

  A maxima[N] = {};
  int winners[N];
#pragma unroll
  for (int& winner : winners) winner = kNoWinner;
  bool is_first = true;
#pragma unroll 1
  for (int z = Max(front, 0); z < Min(front + p.depth.taps, src.depth); ++z) {
#pragma unroll 1
    for (int y = Max(top, 0); y < Min(top + p.height.taps, src.height); ++y) {
      const int row = (z * src.height + y) * src.width;
      const int first_tap = ((z - front) * p.height.taps + y - top) * p.width.taps - left;
#pragma unroll 1
      for (int x = Max(left, 0); x < end; x += kTapsAtOnce) {
        Values<T, N> values[kTapsAtOnce];
        int labels[kTapsAtOnce];
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          values[i] = At<T, N>(p, src.values, first_value + row + Min(x + i, end - 1), at.channel);
          labels[i] = label_at(src, first_label + row + Min(x + i, end - 1));
        }
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          const bool counts = (x + i < end) & (labels[i] == label);
#pragma unroll
          for (int c = 0; c < N; ++c) {
            const A value = values[i].at[c];
            if (counts & (is_first | (value > maxima[c]) | (value != value))) maxima[c] = value, winners[c] = first_tap + x + i;
          }
          is_first &= !counts;
        }
      }
    }
  }

  Values<T, N> y;
  Values<uint8_t, N> bytes;
  const bool is_live = !IsPad(p, label);
#pragma unroll
  for (int c = 0; c < N; ++c) y.at[c] = T(is_live ? maxima[c] : 0), bytes.at[c] = is_live ? winners[c] : kNoWinner;
  At<T, N>(p, plan.b.y, at.number, at.channel) = y;
  if (plan.b.winners) At<uint8_t, N>(p, plan.b.winners, at.number, at.channel) = bytes;
}

// Calls `f(output, tap)` for each window along an axis that lies over the input.
template <typename F>
__device__ __forceinline__ void ForEachWindow(const Axis& axis, const FastDivisor& stride, int input, F f) {
  int output = input + axis.pad;
  if (output < 0) return;
#pragma unroll 1
  for (int tap = stride.DivMod(output); tap < axis.taps && output >= 0; tap += axis.stride, --output) {
    if (output < axis.out) f(output, tap);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) GradientKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Side& src = plan.g.src;
  const Pixel at(plan, N);
  if (!at.exists) return;
  const int first_value = src.first_value(at.set, at.image), first_winner = p.steps.winners(at.set, at.image) * src.pixels();
  Accumulator<T> sums[N] = {};
  ForEachWindow(p.depth, plan.strides[0], at.z, [&](int z, int kz) {
    ForEachWindow(p.height, plan.strides[1], at.y, [&](int y, int ky) {
      ForEachWindow(p.width, plan.strides[2], at.x, [&](int x, int kx) {
        const int pixel = (z * src.height + y) * src.width + x, tap = (kz * p.height.taps + ky) * p.width.taps + kx;
        const auto dy = At<T, N>(p, src.values, first_value + pixel, at.channel);
        const auto winners = At<uint8_t, N>(p, plan.b.winners, first_winner + pixel, at.channel);
#pragma unroll
        for (int c = 0; c < N; ++c) {
          if (winners.at[c] == tap) sums[c] += Accumulator<T>(dy.at[c]);
        }
      });
    });
  });
  Values<T, N> dx;
#pragma unroll
  for (int c = 0; c < N; ++c) dx.at[c] = T(sums[c]);
  At<T, N>(p, plan.b.dx, at.number, at.channel) = dx;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(plan.p.batch() * plan.g.dst.pixels(), plan.split.rows) * plan.split.slices;
  return WithAnyType(plan.p.type, [&](auto zero) {
    using T = decltype(zero);
    return WithConstant<1, int{kVectorBytes / sizeof(T)}>(plan.p.groups / plan.split.vectors, [&](auto n) {
      const auto kernel = plan.g.transposed ? GradientKernel<T, n.value> : MaximumKernel<T, n.value>;
      return Enqueue(kernel, blocks, plan.split.threads(), 0, stream, plan);
    });
  });
}

Offer MakeOffer(const Problem& p, const Gpu&) {
  if (!p.maximum) return Offer::Cannot("takes only maxima");
  if (const char* limit = DepthwiseLimits(p, /*has_float64=*/true)) return Offer::Cannot(limit);
  if (p.labels == LabelType::kInt64) return Offer::Cannot("has no 64-bit labels");
  Plan plan = {p, {}, Gather(p, {}, p.direction == Direction::kInputGrad)};
  const int wide = kVectorBytes / SizeOf(p.type);
  plan.split = ChannelSplit(p.groups % wide ? p.groups : p.groups / wide, 32, kThreads);
  plan.width = plan.g.dst.width, plan.height = plan.g.dst.height, plan.depth = plan.g.dst.depth;
  plan.images = p.images;
  plan.strides[0] = p.depth.stride, plan.strides[1] = p.height.stride, plan.strides[2] = p.width.stride;
  return {0, [plan](const Buffers& b, cudaStream_t stream) { return Launch(WithBuffers(plan, b), stream); }};
}

}  // namespace
}  // namespace pool

extern const Family kPoolFamily = {"pool", pool::MakeOffer, kMaximum};

}  // namespace rrconv
