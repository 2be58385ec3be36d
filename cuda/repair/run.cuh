// What both repairs share: the sums of a run, and where its pixels and taps lie.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/element.cuh"
#include "cuda/repair/ledger.cuh"
#include "cuda/repair/repair.h"

namespace rrconv::repair {

// A bit for each of N values that is NaN.
template <int N, typename Values>
__device__ __forceinline__ uint32_t Nans(const Values& values) {
  uint32_t bits = 0;
#pragma unroll
  for (int c = 0; c < N; ++c) bits |= uint32_t{isnan(values[c])} << c;
  return bits;
}

template <int N>
struct Sums {
  float values[N] = {};

  // By selections, since an index would move them out of registers.
  __device__ __forceinline__ float operator[](int channel) const {
    float value = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) value = c == channel ? values[c] : value;
    return value;
  }

  // Those of `wanted` that are not NaN yet. A sum that is stays so.
  __device__ __forceinline__ uint32_t Open(uint32_t wanted) const {
    return wanted & ~Nans<N>(values);
  }

  __device__ __forceinline__ uint32_t Finite() const {
    uint32_t bits = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) bits |= uint32_t{isfinite(values[c])} << c;
    return bits;
  }

  // A bit for each sum that is infinity or NaN, and then one for each that is minus infinity or
  // NaN.
  __device__ __forceinline__ uint32_t Ends() const {
    uint32_t ends = 0;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      ends |= uint32_t{!(values[c] < INFINITY)} << c;
      ends |= uint32_t{!(values[c] > -INFINITY)} << (N + c);
    }
    return ends;
  }

  // `Open` for sums in several parts, given all their ends. Infinities of both signs make a NaN.
  static __device__ __forceinline__ uint32_t OpenAmong(uint32_t wanted, uint32_t ends) {
    return wanted & ~(ends & ends >> N);
  }

  // The sum over the warp's lanes, for channel `lane % N`.
  __device__ __forceinline__ float OfWarp() const {
    Sums total = *this;
#pragma unroll
    for (int i = 0; i < 5 * N; ++i)
      total.values[i % N] += __shfl_xor_sync(kAllLanes, total.values[i % N], 1 << i / N);
    return total[threadIdx.x % N];
  }
};

// Calls `f(Label{})` if the call has labels.
template <typename F>
__device__ __forceinline__ void WithLabelType(const Problem& p, F f) {
  if (p.labels == LabelType::kInt32) f(int32_t{});
  if (p.labels == LabelType::kInt64) f(int64_t{});
}

template <typename Label>
__device__ __forceinline__ Label LabelIf(bool wanted, const void* labels, int pixel) {
  const Label* address = Advance(static_cast<const Label*>(labels), pixel, sizeof(Label));
  return wanted ? __ldg(address) : 0;
}

struct Pixel {
  int set, image, z, y, x;

  // From its number among those of the sums.
  static __device__ __forceinline__ Pixel Numbered(const Plan& plan, int number) {
    const int x = plan.width.DivMod(number), y = plan.height.DivMod(number);
    const int z = plan.depth.DivMod(number), image = plan.images.DivMod(number);
    return {number, image, z, y, x};
  }

  // Likewise on a grid of any size.
  static __device__ __forceinline__ Pixel Numbered(const Plan& plan, int number, int depth,
                                                   int height, int width) {
    const int line = number / width, plane = line / height, image = plane / depth;
    return {image / plan.images, image % plan.images, plane % depth, line % height, number % width};
  }

  __device__ __forceinline__ int InImage(const Side& side) const {
    return (z * side.height + y) * side.width + x;
  }
  // In an array with these steps.
  __device__ __forceinline__ int Index(const Side& side, BatchSteps steps) const {
    return int(steps(set, image)) * int(side.pixels()) + InImage(side);
  }
  __device__ __forceinline__ int64_t Label(const Problem& p, const Side& side) const {
    if (!p.labelled()) return 0;
    return LoadLabel(p.labels, side.labels, Index(side, side.label_steps));
  }
};

struct Tap {
  int z, y, x;

  static __device__ __forceinline__ Tap Numbered(const Plan& plan, int number) {
    const int x = plan.taps_across.DivMod(number), y = plan.taps_down.DivMod(number);
    return {number, y, x};
  }

  // The pixel that it joins to one on the other side, if there is one.
  template <bool kTransposed>
  __device__ __forceinline__ bool Joins(const Problem& p, const Pixel& to, Pixel& from) const {
    from = {to.set, to.image, SourcePosition<kTransposed>(p.depth, to.z, z),
            SourcePosition<kTransposed>(p.height, to.y, y),
            SourcePosition<kTransposed>(p.width, to.x, x)};
    return (from.z | from.y | from.x) >= 0;
  }
};

// `choose(T{}, run)` gives the kernel.
template <typename Choose>
cudaError_t EnqueueRepair(const Plan& plan, cudaStream_t stream, Choose choose) {
  return WithTunedType(plan.p.type, [&](auto zero) {
    const auto launch = [&](auto run) {
      return Enqueue(choose(zero, run), plan.multiprocessors, kThreads, 0, stream, plan);
    };
    if constexpr (sizeof(zero) == 2) {
      return WithConstant<1, 4, 8>(plan.run, launch);
    } else {
      return WithConstant<1, 4>(plan.run, launch);
    }
  });
}

}  // namespace rrconv::repair
