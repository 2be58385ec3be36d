#include "cuda/common/activation.cuh"
#include "cuda/common/block_sum.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/index.h"
#include "cuda/common/reduce.h"
#include "cuda/common/vector.cuh"
#include "cuda/general/slope.h"

namespace rrconv {
namespace {

constexpr int kThreads = 256, kBlocksPerSm = 4, kPixelsAtOnce = 4, kVectorBytes = 16;

// Blocks are numbered (set, split of the pixels, slice of the channels).
struct Grid {
  ChannelSplit channels;
  FastDivisor splits, pixels;  // the last of an image
};

// A thread has one vector of channels. Each block writes its partial sums of dbias.
template <typename T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    SlopeKernel(const __grid_constant__ Problem p, const __grid_constant__ Buffers b,
                const __grid_constant__ Grid grid) {
  constexpr int kVector = kVectorBytes / sizeof(T);
  using Vector = Packed<T, kVector>;
  const int lanes = grid.channels.lanes, rows = grid.channels.rows, channels = p.out_channels();
  int set = blockIdx.x, row = threadIdx.x;
  const int slice = grid.channels.slices.DivMod(set), split = grid.splits.DivMod(set);
  const int lane = grid.channels.lanes.DivMod(row), channel = (slice * lanes + lane) * kVector;
  const int set_pixels = p.images * grid.pixels, end = channel < channels ? set_pixels : 0;

  float sums[1][kVector] = {};
  for (int first = split * kPixelsAtOnce * rows + row; first < end;
       first += grid.splits * kPixelsAtOnce * rows) {
    Vector dy[kPixelsAtOnce], kept[kPixelsAtOnce];
    bool live[kPixelsAtOnce];
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      int image = Min(first + i * rows, end - 1);
      const int pixel = grid.pixels.DivMod(image);
      const auto at = [&](BatchSteps steps) { return steps(set, image) * grid.pixels + pixel; };
      dy[i] = Vector::Load(static_cast<const T*>(b.dy) + at(p.steps.dy) * channels + channel);
      kept[i] =
          Vector::Load(static_cast<const T*>(b.output) + at(p.steps.output) * channels + channel);
      live[i] = !p.has_pad_label ||
                LoadLabel(p.labels, b.out_regions, at(p.steps.out_regions)) != p.pad_label;
    }
#pragma unroll
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      if (first + i * rows >= end) break;
      float values[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) values[c] = kept[i][c];
      PullBack<kVector>(p.activation, values, [&](int c) { return dy[i][c]; });
      const Vector dz = live[i] ? Vector::Round(values) : Vector{};
      const int64_t pixel = int64_t{set} * set_pixels + first + i * rows;
      dz.Store(static_cast<T*>(b.dz) + pixel * channels + channel);
#pragma unroll
      for (int c = 0; c < kVector; ++c) sums[0][c] += dz[c];
    }
  }

  float* partials =
      static_cast<float*>(b.scratch) + (int64_t{set} * grid.splits + split) * channels;
  StoreBlockSums<kThreads>(grid.channels, slice, sums, [](int) { return 0; }, partials);
}

}  // namespace

Offer OfferSlope(const Problem& p, const Gpu& gpu) {
  const int64_t pixel_bytes = p.out_channels() * SizeOf(p.type), pixels = p.images * p.out_pixels();
  if (p.type == ValueType::kF64 || pixel_bytes % kVectorBytes != 0 || pixels > INT32_MAX / 2) {
    return Offer::Cannot("takes slopes only for whole vectors of channels, and not in float64");
  }
  Grid grid = {ChannelSplit(pixel_bytes / kVectorBytes, 32, kThreads), 1, int(p.out_pixels())};
  const int64_t blocks = int64_t{p.sets} * grid.channels.slices;
  grid.splits = std::clamp<int64_t>(gpu.multiprocessors * kBlocksPerSm / blocks, 1,
                                    CeilDiv(pixels, kPixelsAtOnce * grid.channels.rows));
  const auto launch = [=](const Buffers& b, cudaStream_t stream) {
    RR_RETURN_IF_ERROR(WithTunedType(p.type, [&](auto zero) {
      return Enqueue(SlopeKernel<decltype(zero)>, blocks * grid.splits, grid.channels.threads(), 0,
                     stream, p, b, grid);
    }));
    return ReducePartials({p.gradient_type(), b.scratch, p.sets, grid.splits, p.out_channels()},
                          b.dbias, nullptr, stream);
  };
  // Its bytes have a rate of their own, since the family's other kernels are far slower.
  const Work work = {{{"start", 2}, {"bytes", 0}, {"slopes", 3. * p.sets * pixels * pixel_bytes}}};
  return {p.sets * sizeof(float) * grid.splits * p.out_channels(), launch, work};
}

}  // namespace rrconv
