// The first stage of a sum over pixels, for kernels whose threads spread across channels.
#pragma once

#include "cuda/common/index.h"

namespace rrconv {

// Adds the sums of the block's rows of threads in order, and writes them to
// `partials[tap * channels + channel]`. `tap_of(i)` gives the tap of sums[i], or -1 to drop it.
// Every thread of the block must call this.
template <int kThreads, int N, int kVector, typename TapOf>
__device__ __forceinline__ void StoreBlockSums(const ChannelSplit& split, int slice,
                                               const float (&sums)[N][kVector], TapOf tap_of,
                                               float* partials) {
  __shared__ float shared[N][kThreads * kVector];
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int c = 0; c < kVector; ++c) shared[i][threadIdx.x * kVector + c] = sums[i][c];
  }
  __syncthreads();
  const int width = split.lanes * kVector, channels = split.vectors * kVector;
  for (int item = threadIdx.x; item < N * width; item += blockDim.x) {
    const int i = item / width, column = item % width, channel = slice * width + column;
    if (channel >= channels || tap_of(i) < 0) continue;
    float sum = 0;
    for (int row = 0; row < split.rows; ++row) sum += shared[i][row * width + column];
    partials[int64_t{tap_of(i)} * channels + channel] = sum;
  }
}

}  // namespace rrconv
