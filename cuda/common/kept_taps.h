// What normalisation needs to know of the labels, for kernels whose threads spread across channels.
// It is the same for all channels, so a first kernel finds it once for each output pixel.
#pragma once

#include "cuda/common/index.h"

namespace rrconv {

// Writes the factors of Normalize::kCount: the window's taps over those that count, or 0 for none.
cudaError_t LaunchCountFactors(const Problem& p, const Buffers& b, cudaStream_t stream);

// Finishes the outputs whose factor is 0 again, from the empty value.
cudaError_t LaunchFillEmpty(const Problem& p, const Buffers& b, cudaStream_t stream);

// A divisor of Normalize::kWeight is the sum of `weights` over the taps that `bits` has.
struct KeptWeights {
  // (sets, words, output pixels of a set). Bit t of word w says that tap 32 * w + t counts.
  uint32_t* bits = nullptr;
  float* weights = nullptr;  // (kernels, taps, output channels), summed over the input channels

  static RR_HOST_DEVICE int Words(const Problem& p) { return CeilDiv(p.taps(), 32); }
  static size_t BitBytes(const Problem& p) {
    return RoundUp(p.batch() * p.out_pixels() * Words(p) * sizeof(uint32_t), 128);
  }
  static int64_t WeightCount(const Problem& p) {
    return (p.steps.kernel.per_set ? p.sets : 1) * p.taps() * p.out_channels();
  }
  static size_t Bytes(const Problem& p) {
    return BitBytes(p) + RoundUp(WeightCount(p) * sizeof(float), 128);
  }
};

cudaError_t LaunchKeptBits(const Problem& p, const Buffers& b, uint32_t* bits, cudaStream_t stream);

// Lays `kept` out at `scratch`, and enqueues the kernels that write it.
cudaError_t LaunchKeptWeights(const Problem& p, const Buffers& b, void* scratch,
                              cudaStream_t stream, KeptWeights& kept);

}  // namespace rrconv
