// The part of a backward pass through Normalize::kWeight that comes before and after its products,
// in float32 or bfloat16.
//
// One pass scales the cotangents, dz = dy * factor. It also sums dz * quotient for each tap and
// output channel, over the pixels where the tap counts. That is the gradient through the divisor,
// which is the same for all input channels and is subtracted from the kernel gradient of dz.
#pragma once

#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv {

struct DivisorGrad {
  // Blocks are numbered (set, split of the pixels, slice of the channels, group of taps).
  ChannelSplit channels;
  FastDivisor tap_groups, splits, pixels;  // the last of an image
  // Offsets in the scratch memory. What lies from `reusable` on is free again after the scaling.
  size_t totals, products, reusable, bits, partials, end;

  DivisorGrad(const Problem& p, const Gpu& gpu);

  cudaError_t LaunchScaling(const Problem& p, const Buffers& b, cudaStream_t stream) const;
  // Writes dkernel, given the float32 kernel gradient of dz at `products`.
  cudaError_t LaunchSubtraction(const Problem& p, const Buffers& b, cudaStream_t stream) const;
};

}  // namespace rrconv
