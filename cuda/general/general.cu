// The general family: every problem, straight from the definition, with 64-bit indices throughout.
//
//   one thread  -->  one element of the result  -->  a loop over its taps and channels
//
// It can do without scratch memory, so it can stand in for any other family.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/quantize.cuh"
#include "cuda/family.h"
#include "cuda/general/slope.h"
#include "cuda/general/sums.cuh"

namespace rrconv {
namespace {

constexpr int kThreads = 128;

// The element of y or dx that a thread computes.
struct Element {
  int64_t index;
  int set, image, z, y, x, channel;
  bool exists;

  __device__ __forceinline__ Element(const Problem& p, int depth, int height, int width,
                                     int channels)
      : index(int64_t{blockIdx.x} * kThreads + threadIdx.x) {
    int64_t rest = index;
    channel = DivMod(rest, channels);
    x = DivMod(rest, width);
    y = DivMod(rest, height);
    z = DivMod(rest, depth);
    image = DivMod(rest, p.images);
    set = static_cast<int>(rest);
    exists = rest < p.sets;
  }
};

template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kThreads) GatherKernel(Problem p, Buffers b, Gather g) {
  const Element e(p, g.dst.depth, g.dst.height, g.dst.width,
                  kTransposed ? p.in_channels() : p.out_channels());
  if (!e.exists) return;
  static_cast<T*>(g.result)[e.index] =
      ElementValue<T, kTransposed>(p, b, g, e.set, e.image, e.z, e.y, e.x, e.channel);
}

__global__ void __launch_bounds__(kThreads) QuantizedKernel(Problem p, Buffers b, Gather g) {
  const Element e(p, g.dst.depth, g.dst.height, g.dst.width, p.out_channels());
  if (!e.exists) return;
  const auto at = [&](BatchSteps steps) {
    return steps(e.set, e.image) * p.out_channels() + e.channel;
  };
  const int64_t sum =
      ElementSum<int8_t, int64_t, false>(p, b, g, e.set, e.image, e.z, e.y, e.x, e.channel, 0);
  const ChannelScales scales = {p.has_bias ? static_cast<const int*>(b.bias)[at(p.steps.bias)] : 0,
                                b.scale[at(p.steps.scale)], b.out_scale[at(p.steps.out_scale)]};
  static_cast<int8_t*>(b.y)[e.index] = Requantize(p.activation, scales, sum);
}

// A thread computes every convolution output in its window, so overlapping windows repeat work.
template <typename T>
__global__ void __launch_bounds__(kThreads) PoolKernel(Problem p, Buffers b, Gather g) {
  const Pooling& pool = p.pooling;
  const Element e(p, pool.depth.out, pool.height.out, pool.width.out, p.out_channels());
  if (!e.exists) return;
  int winner;
  static_cast<T*>(b.y)[e.index] = Pooled<T>(pool, e.z, e.y, e.x, winner, [&](int z, int y, int x) {
    return ElementValue<T, false>(p, b, g, e.set, e.image, z, y, x, e.channel);
  });
  if (pool.has_winners) b.winners[e.index] = winner;
}

// A thread sums one weight's gradient over one of `splits` runs of its set's output pixels.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    KernelGradKernel(Problem p, Buffers b, Gather g, int splits) {
  using A = Accumulator<T>;
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t set = element / p.kernel_size();
  const int64_t weight = element - set * p.kernel_size();
  const int split = DivMod(set, splits);
  if (set >= p.sets) return;
  const int64_t pixels = p.images * g.dst.pixels(), run = CeilDiv(pixels, splits);
  const A sum = WeightGradient<T>(p, b, g, static_cast<int>(set), weight, split * run,
                                  min(pixels, (split + 1) * run));
  if (splits == 1) {
    StoreGradient<T>(b.dkernel, element, sum, p.wide_gradients);
  } else {
    static_cast<A*>(b.scratch)[element] = sum;
  }
}

int Splits(const Problem& p, const Gpu& gpu) {
  constexpr int kShortestRun = 16;
  const int64_t splits = std::min({CeilDiv(4 * gpu.threads(), p.sets * p.kernel_size()),
                                   p.images * p.out_pixels() / kShortestRun, MostSplits(p)});
  return static_cast<int>(std::max<int64_t>(splits, 1));
}

cudaError_t Launch(const Problem& p, int splits, const Buffers& b, cudaStream_t stream) {
  const Gather g(p, b, p.direction == Direction::kInputGrad);
  const auto for_each_element = [&](auto kernel) {
    const int64_t pixels = p.pooled() ? p.pooling.pixels() : g.dst.pixels();
    const int channels = g.transposed ? p.in_channels() : p.out_channels();
    return Enqueue(kernel, CeilDiv(p.batch() * pixels * channels, kThreads), kThreads, 0, stream, p,
                   b, g);
  };
  if (p.type == ValueType::kI8) return for_each_element(QuantizedKernel);
  return WithAnyType(p.type, [&](auto zero) {
    using T = decltype(zero);
    if (p.pooled()) return for_each_element(PoolKernel<T>);
    if (p.direction != Direction::kKernelGrad) {
      return for_each_element(g.transposed ? GatherKernel<T, true> : GatherKernel<T, false>);
    }
    const int64_t blocks = CeilDiv(p.sets * p.kernel_size() * splits, kThreads);
    return Enqueue(KernelGradKernel<T>, blocks, kThreads, 0, stream, p, b, g, splits);
  });
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (p.stops_at_dz) return OfferSlope(p, gpu);
  if (p.direction == Direction::kBackward) return Offer::Cannot("has no fused backward pass");
  const int splits = p.direction == Direction::kKernelGrad ? Splits(p, gpu) : 1;
  const auto launch = [p, splits](const Buffers& b, cudaStream_t stream) {
    return Launch(p, splits, b, stream);
  };
  const bool transposed = p.direction == Direction::kInputGrad;
  const double pixels = p.batch() * (transposed ? p.in_pixels() : p.out_pixels());
  const double results =
      p.sums_over_batch() ? 1. * p.sets * p.kernel_size() * splits : pixels * p.result_channels();
  const double products = pixels * p.kernel_size();
  const int terms = transposed ? p.out_per_group : p.in_per_group;
  const Work work = {{{"values", results},
                      {"taps", products / terms},
                      {"products", products},
                      {"steps", products / results}}};
  return splits > 1 ? WithPartialSums(p, splits, {0, launch, work}) : Offer{0, launch, work};
}

}  // namespace

extern const Family kGeneralFamily = {
    "general", MakeOffer, kPixelFactors | kChannelFactors | kInputGradEpilogue | kSlope};

}  // namespace rrconv
