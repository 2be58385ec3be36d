// The sums of a warp's work item in the forward pass.
#pragma once

#include "cuda/common/ptx/mma.cuh"
#include "cuda/grouped/stem/load.cuh"

namespace rrconv::stem {

// Element [position][f][2 * h + e] belongs to the thread's quad in half h and its channel 2 * f +
// e.
using Sums = float[4][4][4];

// The calling thread's quads: one in each half of the tile.
struct Quads {
  int y[2], x;
  int offset;  // of the slot that their first tap reads
  bool exist[2];

  // An index past the end of a half reads what its last quad reads.
  __device__ __forceinline__ Quads(const ForwardPlan& plan, const QuadTile& tile, int index) {
    int row = Min(index, plan.half_quads() - 1);
    const int column = plan.tile_width.DivMod(row);
    const int slot = row * plan.p.height.stride * plan.box_width + column * plan.p.width.stride;
    offset = plan.box_offset() + 2 * slot * kSlotBytes;
    x = tile.left + column;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      y[h] = tile.top + h * plan.half_height + row;
      exist[h] = index < plan.half_quads() && y[h] < plan.quads_down && x < plan.quads_across;
    }
  }
};

// Calls f(i, c, bias) for each pair i of the sums, or with zeros unless `wanted`.
template <typename T, typename F>
__device__ __forceinline__ void ForEachBias(const ForwardPlan& plan, const QuadTile& tile,
                                            int channel, bool wanted, F f) {
  const Problem& p = plan.p;
  const T* all = static_cast<const T*>(plan.b.bias);
  const auto bias =
      Channels<T>::LoadIf(wanted && channel < p.out_per_group,
                          all + p.steps.bias(tile.set, tile.image) * p.out_per_group + channel);
#pragma unroll
  for (int c = 0; c < kThreadChannels; ++c) {
    const float value = bias[c];
#pragma unroll
    for (int i = 0; i < 8; ++i) f(i / 2 * 8 + c / 2 * 2 + i % 2, c % 2, value);
  }
}

// Adds at least one step. Of the 16 terms of an `mma`, a lane supplies the four channels of one
// tap.
template <typename T, bool kLabelled>
__device__ __forceinline__ void AddSteps(const ForwardPlan& plan, const Quads& quads, int slice,
                                         Range steps, const int (&labels)[4][2], Sums& sums) {
  const int across = plan.p.width.stride * kSlotBytes;
  const int down = plan.p.height.stride * plan.box_width * kSlotBytes;
  const int* taps = Shared<int>(plan.taps_offset()) + threadIdx.x % 4;
  const uint4* weights = Shared<uint4>(slice * plan.steps * kStepBytes) + threadIdx.x % 32;
  int step = steps.begin;
#pragma unroll 1
  do {  // A loop that may not run would have the bias copied into the sums twice.
    const uint4 low = weights[64 * step], high = weights[64 * step + 32];
    const uint32_t b[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const int corner = quads.offset + taps[kStepTaps * step];
#pragma unroll
    for (int position = 0; position < 4; ++position) {
      const int apart = position / 2 * down + position % 2 * across;
      const uint4 slot = *Shared<uint4>(corner + apart);
      uint32_t a[4] = {slot.x, slot.y, slot.z, slot.w};
      if constexpr (kLabelled) {
        static_assert(kSlotBytes == 2 * kSlotLabelBytes);
        const int2 seen = *Shared<int2>(plan.labels_offset() - plan.box_offset() / 2 +
                                        (corner >> 1) + (apart >> 1));
        if (seen.x != labels[position][0]) a[0] = a[2] = 0;
        if (seen.y != labels[position][1]) a[1] = a[3] = 0;
      }
#pragma unroll
      for (int f = 0; f < 4; ++f) Mma(T(), sums[position][f], a, b + 2 * f);
    }
  } while (++step < steps.end);
}

}  // namespace rrconv::stem
