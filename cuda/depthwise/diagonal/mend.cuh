// Computes sums that came out NaN again, from the pairs of pixels that belong in them.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/depthwise/diagonal/track.cuh"

namespace rrconv::diagonal {

// For `rows` rows from `pixel` down, which is counted from the first of its set, and in each for
// `width` pixels of `channels` channels.
template <typename T>
__device__ __noinline__ void MendResults(const Plan& plan, int set, int pixel, int channel,
                                         int rows, int width, int channels) {
  const Problem& p = plan.p;
  Problem linear = p;
  linear.activation = Activation::kNone;
#pragma unroll 1
  for (int i = 0; i < rows * width * channels; ++i) {
    const int at = pixel + i / channels / width * plan.g.dst.width + i / channels % width;
    const int c = channel + i % channels;
    const int64_t index = (int64_t{set} * p.images * plan.g.dst.pixels() + at) * p.groups + c;
    if (!isnan(float(static_cast<T*>(plan.g.result)[index]))) continue;
#pragma unroll 1
    for (int kept = 0; kept <= p.keeps_sums; ++kept) {
      static_cast<T*>(kept ? plan.b.sums : plan.g.result)[index] =
          ElementValue<T>(kept ? linear : p, plan.b, plan.g, set, at, c);
    }
  }
}

// For a block's share of a kernel gradient.
template <typename T>
__device__ __noinline__ void MendPartials(const Plan& plan, float* partials) {
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const Block block(plan);
  const int channel = block.channel + threadIdx.x % kSliceChannels;
  for (int tap = threadIdx.x / kSliceChannels; tap < p.taps() && channel < p.groups;
       tap += blockDim.x / kSliceChannels) {
    const int weight = tap * p.groups + channel;
    if (!isnan(partials[weight])) continue;
    float sum = 0;
    for (int index = block.split; index < plan.tracks_per_set && !isnan(sum);
         index += plan.splits) {
      const Track track(plan, index);
      for (int i = 0; i < 2 * track.rows && !isnan(sum); ++i) {
        const Run run(plan, track.first_run + i % 2);
        if (!run.exists) continue;
        const int row =
            ((run.image * dst.depth + run.z) * dst.height + track.y + i / 2) * dst.width;
        sum += WeightGradient<T>(p, plan.b, plan.g, block.set, weight, row + run.x,
                                 row + Min(run.x + kRun, dst.width));
      }
    }
    partials[weight] = sum;
  }
}

}  // namespace rrconv::diagonal
