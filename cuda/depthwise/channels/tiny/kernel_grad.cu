// The tiny family's kernel gradient. A block sums one tap of kLanes vectors over a whole set.
#include "cuda/common/dispatch.cuh"
#include "cuda/depthwise/channels/tiny/pixel.cuh"

namespace rrconv::tiny {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32, kLanes = 4, kRows = kThreads / kLanes;
constexpr int kAtOnce = 4;

template <typename T, bool kLabelled>
__global__ void __launch_bounds__(kThreads, 1)
    SumKernel(const __grid_constant__ Args args, FastDivisor slices, FastDivisor across,
              FastDivisor down) {
  int set = blockIdx.x;
  const int first_vector = slices.DivMod(set) * kLanes, weight_row = set;
  const int j = across.DivMod(set), i = down.DivMod(set);
  const int vector = min(first_vector + static_cast<int>(threadIdx.x % kLanes), args.vectors - 1);
  const int pixels = args.images * args.height.dst_size * args.width.dst_size;

  float sums[kVector] = {};
#pragma unroll 1
  for (int first = threadIdx.x / kLanes; first < pixels; first += kAtOnce * kRows) {
#pragma unroll
    for (int index = 0; index < kAtOnce * kRows; index += kRows) {
      const Pixel pixel(args, set * pixels + min(first + index, pixels - 1));
      const Source row = FindSource<false>(args.height, pixel.y, i);
      const Source column = FindSource<false>(args.width, pixel.x, j);
      const auto x =
          LoadVector<T>(args, args.src, pixel.Other(args, args.src, row, column), vector);
      const auto dy = LoadVector<T>(args, args.dy, pixel.Own(args, args.dy), vector);
      bool counts = (first + index < pixels) & row.exists & column.exists;
      if (kLabelled) {
        const int label = LoadLabel(args.dst_labels, pixel.Own(args, args.dst_labels));
        const int other =
            LoadLabel(args.src_labels, pixel.Other(args, args.src_labels, row, column));
        counts &= (label == other) & (label != args.pad_label);
      }
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
        const float sum = fmaf(x[c], dy[c], sums[c]);
        sums[c] = counts ? sum : sums[c];
      }
    }
  }

  __shared__ float warp_sums[kWarps][kLanes * kVector];
#pragma unroll
  for (int c = 0; c < kVector; ++c) {
#pragma unroll
    for (int step = kLanes; step < 32; step *= 2)
      sums[c] += __shfl_xor_sync(kAllLanes, sums[c], step);
    if (threadIdx.x % 32 < kLanes)
      warp_sums[threadIdx.x / 32][threadIdx.x % 32 * kVector + c] = sums[c];
  }
  __syncthreads();
  const int channel = first_vector * kVector + threadIdx.x, channels = args.vectors * kVector;
  if (threadIdx.x >= kLanes * kVector || channel >= channels) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += warp_sums[warp][threadIdx.x];
  StoreGradient<T>(args.result, weight_row * channels + channel, sum, args.wide_gradients);
}

}  // namespace

cudaError_t LaunchKernelGrad(const Problem& p, const Args& args, cudaStream_t stream) {
  const FastDivisor slices = CeilDiv(args.vectors, kLanes);
  return WithTunedType(p.type, [&](auto zero) {
    return WithConstant<0, 1>(p.labelled(), [&](auto labelled) {
      return Enqueue(SumKernel<decltype(zero), labelled.value>, p.sets * p.taps() * slices,
                     kThreads, 0, stream, args, slices, FastDivisor(p.width.taps),
                     FastDivisor(p.height.taps));
    });
  });
}

}  // namespace rrconv::tiny
