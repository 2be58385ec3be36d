#include "cuda/common/block_sum.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/divisor_grad.h"
#include "cuda/common/kept_taps.h"
#include "cuda/common/reduce.h"
#include "cuda/common/vector.cuh"

namespace rrconv {
namespace {

constexpr int kThreads = 256, kBlocksPerSm = 4, kGroupTaps = 16, kPixelsAtOnce = 4;

template <typename V>
RR_HOST_DEVICE V* InScratch(const Buffers& b, size_t offset) {
  return reinterpret_cast<V*>(static_cast<char*>(b.scratch) + offset);
}

// A thread has one channel, and the sums of a group of taps. The first group also writes dz.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ScaleKernel(const __grid_constant__ Problem p, const __grid_constant__ Buffers b,
                const __grid_constant__ DivisorGrad plan) {
  const int lanes = plan.channels.lanes, rows = plan.channels.rows, channels = p.out_channels();
  int set = blockIdx.x, row = threadIdx.x;
  const int first_tap = plan.tap_groups.DivMod(set) * kGroupTaps;
  const int slice = plan.channels.slices.DivMod(set), split = plan.splits.DivMod(set);
  const int channel = slice * lanes + plan.channels.lanes.DivMod(row);
  const int set_pixels = p.images * plan.pixels, end = channel < channels ? set_pixels : 0;
  const uint32_t* words = InScratch<uint32_t>(b, plan.bits) +
                          (int64_t{set} * KeptWeights::Words(p) + first_tap / 32) * set_pixels;
  T* dz = static_cast<T*>(b.dz) + int64_t{set} * set_pixels * channels + channel;

  float sums[kGroupTaps][1] = {};
  for (int first = split * kPixelsAtOnce * rows + row; first < end;
       first += plan.splits * kPixelsAtOnce * rows) {
    float factors[kPixelsAtOnce], dy[kPixelsAtOnce], quotients[kPixelsAtOnce];
    uint32_t bits[kPixelsAtOnce];
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      int image = Min(first + i * rows, end - 1);
      bits[i] = __ldg(words + image) >> first_tap % 32;
      const int pixel = plan.pixels.DivMod(image);
      const auto at = [&](BatchSteps steps) {
        return int64_t{(set * steps.per_set + image * steps.per_image) * plan.pixels + pixel} *
                   channels +
               channel;
      };
      factors[i] = __ldg(static_cast<const float*>(b.factors) + at(p.steps.factors));
      dy[i] = __ldg(static_cast<const T*>(b.dy) + at(p.steps.dy));
      quotients[i] = __ldg(static_cast<const T*>(b.quotients) + at(p.steps.quotients));
    }
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      if (first + i * rows >= end) break;
      // What an empty window holds, even NaN, goes nowhere.
      const bool is_empty = factors[i] == 0;
      const T scaled = static_cast<T>(is_empty ? 0.f : dy[i] * factors[i]);
      if (first_tap == 0) dz[int64_t{first + i * rows} * channels] = scaled;
      const float term = is_empty ? 0.f : static_cast<float>(scaled) * quotients[i];
#pragma unroll
      for (int tap = 0; tap < kGroupTaps; ++tap) {
        if (TestBit(bits[i], tap)) sums[tap][0] += term;
      }
    }
  }

  float* partials = InScratch<float>(b, plan.partials) +
                    (int64_t{set} * plan.splits + split) * p.taps() * channels;
  const auto tap_of = [&](int i) { return first_tap + i < p.taps() ? first_tap + i : -1; };
  StoreBlockSums<kThreads>(plan.channels, slice, sums, tap_of, partials);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SubtractKernel(Problem p, const float* products, const float* totals, void* dkernel) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= p.sets * p.kernel_size()) return;
  const int64_t tap = index / p.out_channels() / p.in_per_group;  // counted through all sets
  const float sum = products[index] - totals[tap * p.out_channels() + index % p.out_channels()];
  StoreGradient<T>(dkernel, index, sum, p.wide_gradients);
}

}  // namespace

DivisorGrad::DivisorGrad(const Problem& p, const Gpu& gpu)
    : channels(p.out_channels(), 64, kThreads),
      tap_groups(CeilDiv(p.taps(), kGroupTaps)),
      pixels(p.out_pixels()) {
  const int64_t blocks = int64_t{p.sets} * channels.slices * tap_groups;
  splits = std::clamp<int64_t>(gpu.multiprocessors * kBlocksPerSm / blocks, 1,
                               CeilDiv(p.images * p.out_pixels(), kPixelsAtOnce * channels.rows));
  const size_t total_bytes = p.sets * p.taps() * p.out_channels() * sizeof(float);
  Arena<size_t> arena;
  totals = arena.Take(total_bytes);
  products = arena.Take(p.sets * p.kernel_size() * sizeof(float));
  reusable = bits = arena.Take(KeptWeights::BitBytes(p));
  partials = arena.Take(splits * total_bytes);
  end = arena.size;
}

cudaError_t DivisorGrad::LaunchScaling(const Problem& p, const Buffers& b,
                                       cudaStream_t stream) const {
  RR_RETURN_IF_ERROR(LaunchKeptBits(p, b, InScratch<uint32_t>(b, bits), stream));
  RR_RETURN_IF_ERROR(
      Enqueue(p.type == ValueType::kF32 ? ScaleKernel<float> : ScaleKernel<__nv_bfloat16>,
              int64_t{p.sets} * splits * channels.slices * tap_groups, channels.threads(), 0,
              stream, p, b, *this));
  return ReducePartials(
      {ValueType::kF32, InScratch<float>(b, partials), p.sets, splits, p.taps() * p.out_channels()},
      InScratch<float>(b, totals), nullptr, stream);
}

cudaError_t DivisorGrad::LaunchSubtraction(const Problem& p, const Buffers& b,
                                           cudaStream_t stream) const {
  return Enqueue(p.type == ValueType::kF32 ? SubtractKernel<float> : SubtractKernel<__nv_bfloat16>,
                 CeilDiv(p.sets * p.kernel_size(), kThreads), kThreads, 0, stream, p,
                 InScratch<float>(b, products), InScratch<float>(b, totals), b.dkernel);
}

}  // namespace rrconv
