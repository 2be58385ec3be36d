// The cotangents of one step of the backward pass through a pool.
#pragma once

#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/stem/gradients.h"

namespace rrconv::stem {

constexpr int kQuads = PoolBackwardPlan::kQuads, kWords = kGradChannels / 8;

// Of half `e` of word j, in the lanes whose number modulo 4 is t.
__device__ __forceinline__ int Channel(int j, int t, int e) {
  return j / 4 * 32 + t * 8 + j % 4 * 2 + e;
}

// The quads of a step as `mma` takes a left operand: lane 4 * g + t has the quads g and g + 8.
struct Cotangents {
  uint32_t words[2][kWords];
  // Two bits for each value, in the same half of the word. Word j has its own at bit j / 2 * 2 of
  // byte j % 2.
  uint32_t winners[2];

  // The cotangents of one position of the quads: zeros where it has not won.
  __device__ __forceinline__ uint32_t At(int down, int across, int h, int j) const {
    const auto has = [&](int bit) {
      return SpreadSigns(winners[h] << (7 - j / 2 * 2 - bit), 0xaa88 + 0x1111 * (j % 2));
    };
    return words[h][j] & (down ? has(1) : ~has(1)) & (across ? has(0) : ~has(0));
  }

  // Lane 4 * g + t gets half g % 2 of lane g / 2's channels, for the quads 2 * t and 2 * t + 1.
  // Those before `first` become zeros.
  __device__ __forceinline__ Cotangents Transposed(int first) const {
    Cotangents result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool is_kept = h > 0 || threadIdx.x / 4 >= first;
#pragma unroll
      for (int j = 0; j < kWords; ++j) result.words[h][j] = Transpose(is_kept ? words[h][j] : 0);
      result.winners[h] = Transpose(winners[h]);
    }
    return result;
  }
};

// A band of rows of a strip. Positions count quads, and include the halo.
struct Track {
  int image, left, top, end;

  __device__ __forceinline__ Track(const PoolBackwardPlan& plan, int index) {
    left = plan.strips.DivMod(index) * (kQuads - plan.window.halo()) - plan.window.halo();
    top = plan.bands.DivMod(index) * plan.band_rows;
    end = Min(top + plan.band_rows, plan.quads_down);
    top -= plan.window.halo();
    image = index;
  }
};

// What a step reads of the pooled arrays, which is loaded while the step before it is multiplied.
template <typename T>
class PooledRow {
 public:
  __device__ __forceinline__ PooledRow(const PoolBackwardPlan& plan, int set, const Track& track,
                                       int row) {
    const Problem& p = plan.p;
    const int width = p.pooling.width.out, channels = p.out_per_group, lane = threadIdx.x;
    const auto in_row = [&](const auto* values, BatchSteps steps) {
      const int line = int(steps(set, track.image)) * p.pooling.height.out + row;
      return Advance(values, line * width + track.left, channels * sizeof(*values));
    };
    const T *dy = in_row(static_cast<const T*>(plan.b.dy), p.steps.dy),
            *output = in_row(static_cast<const T*>(plan.b.output), p.steps.output);
    const uint8_t* winners = in_row(plan.b.winners, p.steps.winners);
    const bool has_relu = p.activation == Activation::kRelu;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = i / 2 * 8 + lane / 4, channel = Channel(i % 2 * 4, lane % 4, 0);
      const bool exists = InRange(row, p.pooling.height.out) && InRange(track.left + quad, width) &&
                          channel < channels;
      const int index = quad * channels + channel;
      dy_[i] = Packed<T, 8>::LoadIf(exists, dy + index);
      outputs_[i] = Packed<T, 8>::LoadIf(exists && has_relu, output + index);
      winners_[i] = Packed<uint8_t, 8>::LoadIf(exists, winners + index);
    }
    if (row + 1 >= track.end) return;
    const int below = (width + lane % kQuads) * channels;
    Prefetch((has_relu && lane >= kQuads ? output : dy) + below);
    Prefetch(winners + below);
  }

  // Takes them back through any ReLU.
  __device__ __forceinline__ Cotangents Gated(const Problem& p) const {
    // Without one the outputs are zeros, which are greater than this pair of negative numbers.
    const uint32_t floor = p.activation == Activation::kRelu ? 0 : 0xbc00bc00;
    Cotangents result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        const int i = 2 * h + j / 4;
        result.words[h][j] =
            dy_[i].words[j % 4] & GreaterMask(T(), outputs_[i].words[j % 4], floor);
      }
      uint32_t packed = 0;
#pragma unroll
      for (int k = 0; k < 4; ++k) packed += winners_[2 * h + k / 2].words[k % 2] << 2 * k;
      result.winners[h] = __byte_perm(packed, 0, 0x3120);
    }
    return result;
  }

 private:
  Packed<T, 8> dy_[4], outputs_[4];
  Packed<uint8_t, 8> winners_[4];
};

}  // namespace rrconv::stem
