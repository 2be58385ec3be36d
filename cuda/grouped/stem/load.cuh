// Fills a block's shared memory.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/stem/stem.h"

namespace rrconv::stem {

template <typename T>
using Channels = Packed<T, kThreadChannels>;  // of a pixel's or a tap's output channels

struct QuadTile {
  int set, image, top, left;  // the corner is in quads

  __device__ __forceinline__ explicit QuadTile(const ForwardPlan& plan) : set(blockIdx.x) {
    left = plan.tiles_across.DivMod(set) * plan.tile_width;
    top = plan.tiles_down.DivMod(set) * 2 * plan.half_height;
    image = plan.images.DivMod(set);
  }
};

// A step's weights are the right operands of four `mma`, as twice 16 bytes a lane. Lane
// 4 * n + t holds tap t of column n. Column n of operand f is channel n / 2 * 8 + 2 * f + n % 2 of
// the slice, so that the sums of one thread are neighbouring channels.
template <typename T>
__device__ __forceinline__ void LoadWeights(const ForwardPlan& plan, int set) {
  const Problem& p = plan.p;
  const T* kernel = static_cast<const T*>(plan.b.kernel) + p.steps.kernel(set, 0) * p.kernel_size();
  const int t = threadIdx.x % 4, run = threadIdx.x / 4 % 4;
  for (int i = threadIdx.x / 16; i < plan.slices * plan.steps; i += kThreads / 16) {
    int slice = i;
    const int tap = plan.steps.DivMod(slice) * kStepTaps + t;
    const int channel = slice * kSliceChannels + run * kThreadChannels;
    Channels<T> in[kPixelChannels];
#pragma unroll
    for (int c = 0; c < kPixelChannels; ++c) {
      in[c] = Channels<T>::LoadIf(tap < p.taps() && channel < p.out_per_group && c < p.in_per_group,
                                  kernel + (tap * p.in_per_group + c) * p.out_per_group + channel);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const auto pair = [&](int c, int f) {
          return __byte_perm(in[c].words[f], in[c + 1].words[f], odd ? 0x7632 : 0x5410);
        };
        const int f = 2 * half, lane = 4 * (2 * run + odd) + t;
        Shared<uint4>(i * kStepBytes)[32 * half + lane] = {pair(0, f), pair(2, f), pair(0, f + 1),
                                                           pair(2, f + 1)};
      }
    }
  }
}

// Taps past the last have zero weights, and read the first tap's pixel.
__device__ __forceinline__ void ListTaps(const ForwardPlan& plan) {
  const Problem& p = plan.p;
  for (int tap = threadIdx.x; tap < plan.steps * kStepTaps; tap += kThreads) {
    int y = tap < p.taps() ? tap : 0;
    const int x = plan.window_width.DivMod(y);
    Shared<int>(plan.taps_offset())[tap] =
        (y * p.height.dilation * plan.box_width + x * p.width.dilation) * kSlotBytes;
  }
}

// What lies outside the image becomes zeros, and gets any label.
template <bool kLabelled>
__device__ __forceinline__ void LoadBox(const ForwardPlan& plan, const QuadTile& tile) {
  constexpr int kBatch = 5;  // slots that a thread has in flight
  const Problem& p = plan.p;
  const uint16_t* image = static_cast<const uint16_t*>(plan.b.x) +
                          plan.g.src.first_value(tile.set, tile.image) * p.in_per_group;
  const int* labels =
      static_cast<const int*>(plan.b.regions) + plan.g.src.first_label(tile.set, tile.image);
  const int top = 2 * tile.top * p.height.stride - p.height.pad;
  const int left = 2 * tile.left * p.width.stride - p.width.pad;
  const int lower = 2 * plan.half_height * p.height.stride;
#pragma unroll 1
  for (int first = threadIdx.x; first < plan.slots; first += kBatch * kThreads) {
    uint32_t values[kBatch][2][kPixelChannels];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int row = Min(first + i * kThreads, plan.slots - 1);
      const int x = left + plan.box_width.DivMod(row);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int y = top + row + h * lower;
        const bool inside = InRange(y, p.height.in) && InRange(x, p.width.in);
        const int index = inside ? y * p.width.in + x : 0, slot = first + i * kThreads;
        const uint16_t* pixel = Advance(image, index, 2 * p.in_per_group);
        if constexpr (kLabelled) {
          CopyAsync<4>(plan.labels_offset() + slot * kSlotLabelBytes + 4 * h, labels + index, true,
                       slot < plan.slots);
        }
#pragma unroll
        for (int c = 0; c < kPixelChannels; ++c) {
          values[i][h][c] = inside && c < p.in_per_group ? __ldg(pixel + c) : 0;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto pair = [&](int h, int c) { return values[i][h][c] | values[i][h][c + 1] << 16; };
      if (const int slot = first + i * kThreads; slot < plan.slots) {
        Shared<uint4>(plan.box_offset())[slot] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
      }
    }
  }
  if constexpr (kLabelled) AwaitCopies();
}

}  // namespace rrconv::stem
