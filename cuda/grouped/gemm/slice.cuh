// The columns of a block of the forward pass or the input gradient.
#pragma once

#include "cuda/common/quantize.cuh"
#include "cuda/grouped/gemm/gather_plan.h"
#include "cuda/grouped/gemm/transfer.cuh"

namespace rrconv::gemm {

struct Slice {
  int set, number;
  int run, within;             // the run of supergroups, and the slice within a supergroup
  int stride_phase, mask_set;  // the second indexes `LabelMasks`
  int first_channel, channels;

  __device__ __forceinline__ Slice(const GatherPlan& plan, GatherShape shape, int set, int number)
      : set(set), number(number), run(number) {
    within = plan.supergroup_slices.DivMod(run);
    stride_phase = plan.tiling.stride_phases.DivMod(run);
    mask_set = set * plan.tiling.stride_phases + stride_phase;
    const int run_channels = shape.supergroups * plan.merge.dst, skipped = within * shape.columns();
    first_channel = run * run_channels + skipped;
    channels = min(min(shape.columns(), run_channels - skipped), plan.channels - first_channel);
  }

  __device__ __forceinline__ ThreadVector ThreadsVector(const GatherPlan& plan) const {
    return ThreadVector(plan.dst, run, within * plan.dst.per_slot * kVectorBytes);
  }

  // The first channel, in the set's first pixel of the result or of an array like it.
  template <typename T>
  __device__ __forceinline__ T* In(const GatherArgs& args, void* array) const {
    return reinterpret_cast<T*>(static_cast<char*>(array) + set * args.dst_set_bytes) +
           first_channel;
  }
  template <typename T>
  __device__ __forceinline__ T* Result(const GatherArgs& args) const {
    return In<T>(args, args.g.result);
  }

  // The entry of a bias or a scale for a column; `otherwise` if the column does not exist.
  template <typename V>
  __device__ __forceinline__ V Read(const Problem& p, const void* values, BatchSteps steps,
                                    int column, V otherwise) const {
    const V* mine = static_cast<const V*>(values) + steps(set, 0) * p.result_channels();
    return column < channels ? mine[first_channel + column] : otherwise;
  }

  // For int8. Four columns must exist and start at a multiple of 4, and load as vectors. Of fewer,
  // one that does not exist gets the last channel's.
  template <int kCount>
  __device__ __forceinline__ void ReadScales(const GatherArgs& args, int first_column,
                                             ChannelScales (&scales)[kCount]) const {
    constexpr int kAtOnce = kCount == 4 ? 4 : 1;
    const Problem& p = args.p;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      const int channel = first_channel + min(first_column + first, channels - 1);
      const auto load = [&](const void* values, BatchSteps steps) {
        const float* mine = static_cast<const float*>(values) + channel;
        return Packed<float, kAtOnce>::LoadIf(
            values != nullptr,
            Advance(mine, set * steps.per_set, p.out_channels() * sizeof(float)));
      };
      const auto bias = load(args.b.bias, p.steps.bias), scale = load(args.b.scale, p.steps.scale),
                 out_scale = load(args.b.out_scale, p.steps.out_scale);
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c) {
        scales[first + c] = {static_cast<int>(bias.words[c]), scale[c], out_scale[c]};
      }
    }
  }

  __device__ __forceinline__ float OutScale(const GatherArgs& args) const {
    ChannelScales first[1];
    ReadScales(args, 0, first);
    return first[0].out_scale;
  }

  // Whether all channels are ordinary, and have that out_scale. The whole warp must call this.
  __device__ __forceinline__ bool HasOrdinaryScales(const GatherArgs& args) const {
    const float out_scale = OutScale(args);
    bool all = true;
#pragma unroll 2
    for (int column = threadIdx.x % 32; column < channels; column += 32) {
      ChannelScales own[1];
      ReadScales(args, column, own);
      all &= IsOrdinary(own[0], LargestInt8Sum(args.p)) & (own[0].out_scale == out_scale);
    }
    return __all_sync(kAllLanes, all);
  }
};

}  // namespace rrconv::gemm
