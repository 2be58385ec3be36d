// A thread's channels of one row, in any layout.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/regions/regions.h"

#define RR_UNROLL _Pragma("unroll")

namespace rrconv::regions {

// A thread loads a batch of positions at a time, into about this many registers.
constexpr int kLoadRegisters = 16;

// With kVectors they are neighbours in memory. Otherwise each is a load of its own, which serves
// any number of channels and channels-first arrays: neighbouring threads then read neighbouring
// values.
template <typename T, int N, bool kVectors>
class Channels {
 public:
  using A = Accumulator<T>;
  static constexpr int kCount = N;
  static constexpr bool kIsVector = kVectors;
  // As they were loaded. Widening them would wait for the load.
  using Loaded = std::conditional_t<kVectors, Packed<T, kVectors ? N : 1>, T[N]>;
  static constexpr int kRegisters = kVectors || sizeof(T) > 2 ? N * sizeof(T) / 4 : N;

  // A thread beyond the last channel reads the first, and has none.
  __device__ Channels(const Plan& p, int row, int slice, int lane) : p_(p), row_(row) {
    first_ = slice * p.lanes * N + lane * (kVectors ? N : 1);
    origin_ = (row * p.row_pitch() + (Has(0) ? first_ : 0) * p.channel_pitch()) * sizeof(T);
    asm volatile("" : "+l"(origin_));  // or it is computed again for every load
  }

  __device__ int operator[](int i) const { return first_ + i * spacing(); }
  __device__ bool Has(int i) const { return (*this)[kVectors ? 0 : i] < p_.channels; }

  // Calls `f(i, place)` for each channel, and for any that the array lacks with the first one's.
  template <typename F>
  __device__ void ForEachPlace(int region, F f) const {
    // Or the compiler finds all their addresses ahead, in registers that the main loop needs.
    int row = row_, first = first_;
    asm volatile("" : "+r"(row), "+r"(first));
    RR_UNROLL
    for (int i = 0; i < N; ++i) {
      Place at = {row, region};
      at.group = at.channel = first + (kVectors || Has(i) ? i * spacing() : 0);
      p_.group_channels.DivMod(at.group);
      f(i, at);
    }
  }

  // What `streams` is the first to leave the cache.
  __device__ void Load(const void* array, int position, bool streams, Loaded& loaded) const {
    const T* first = First(array, position);
    if constexpr (kVectors) {
      const auto* address = reinterpret_cast<const typename Loaded::Bits*>(first);
      const auto bits = streams ? __ldcs(address) : __ldg(address);
      memcpy(&loaded, &bits, sizeof bits);
    } else {
      RR_UNROLL
      for (int i = 0; i < N; ++i) loaded[i] = __ldg(Later(first, Has(i) ? i : 0));
    }
  }

  __device__ void Expect(const void* array, int position) const {
    Prefetch(First(array, position));
  }

  __device__ void Store(const A (&values)[N], void* array, int position) const {
    T* first = First(array, position);
    if constexpr (kVectors) {
      const Loaded rounded = Loaded::Round(values);
      typename Loaded::Bits bits, *address = reinterpret_cast<decltype(bits)*>(first);
      memcpy(&bits, &rounded, sizeof bits);
      p_.streams ? __stcs(address, bits) : void(*address = bits);
    } else {
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        if (T* address = Later(first, i); Has(i)) *address = T(values[i]);
      }
    }
  }

 private:
  __device__ int spacing() const { return kVectors ? 1 : int{p_.lanes}; }
  __device__ T* First(const void* array, int position) const {
    T* start = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(array) + origin_);
    return Advance(start, position, p_.position_bytes);
  }
  template <typename Pointer>
  __device__ Pointer Later(Pointer first, int i) const {
    return Advance(first, i * sizeof(T), p_.scalar_pitch);
  }

  const Plan& p_;
  int row_, first_;
  int64_t origin_;  // in bytes
};

// What a norm's steps share: their inputs, and the coefficients of the region at hand.
template <typename Channels, bool kResidual, Step kStep>
struct Norm {
  static constexpr bool kBackward = kStep != Step::kNormalize;
  static constexpr int N = Channels::kCount;
  static constexpr int kBatch =
      Min(Max(kLoadRegisters / Channels::kRegisters / (1 + kResidual + kBackward), 2), 4);
  struct Inputs {
    typename Channels::Loaded x, residual, dy;
  };

  Coefficients<float> of[N];

  __device__ void Enter(const Plan& p, const Channels& channels, int region) {
    Coefficients<float> group;
    channels.ForEachPlace(region, [&](int i, const Place& at) {
      if (i == 0 || !p.shares_groups) group = group.ForGroup<kStep == Step::kInputGrad>(p, at);
      of[i] = group.Scaled(p.scale.At(at.row, at.channel, 1.f), p.bias.At(at.row, at.channel, 0.f));
    });
  }

  static __device__ void Load(const Plan& p, const Channels& channels, int position, Inputs& in) {
    // A map is faster without the hint.
    const bool streams = kStep == Step::kGradientMeans && p.streams;
    channels.Load(p.x, position, streams, in.x);
    if (kBackward) channels.Load(p.dy, position, streams, in.dy);
    if (kResidual) channels.Load(p.residual, position, streams, in.residual);
  }

  // Announces a position of the next batch. One batch of vectors in a half type is too few bytes
  // to keep the memory busy, unless it has a residual.
  static __device__ void Expect(const Plan& p, const Channels& channels, int position) {
    if constexpr (Channels::kRegisters < N && !kResidual) {
      channels.Expect(p.x, position);
      if (kBackward) channels.Expect(p.dy, position);
    }
  }

  // For each of kCount positions, gives x - pivot, and y or in a backward pass dz.
  template <int kCount>
  __device__ void Evaluate(const Plan& p, const Inputs* in, float* d, float* z) const {
    RR_UNROLL
    for (int k = 0; k < kCount * N; ++k) {
      const int i = k % N;
      d[k] = float(in[k / N].x[i]) - of[i].pivot;
      z[k] = fmaf(d[k], of[i].gain, of[i].shift);
      if (kResidual) z[k] += float(in[k / N].residual[i]);
    }
    if constexpr (kBackward) {
      PullBack<kCount * N>(p.activation, z, [&](int k) { return float(in[k / N].dy[k % N]); });
    } else {
      Activate<kCount * N>(p.activation, z);
    }
  }
};

// Calls `launch` with a constant that says whether to read the residual. A slope of 1 needs none.
template <typename Launch>
cudaError_t WithResidual(const Plan& p, Launch launch) {
  const bool matters = p.step == Step::kNormalize || p.activation != Activation::kNone;
  return WithConstant<0, 1>(p.residual && matters, launch);
}

// Calls `launch(channels)` with a null pointer to the plan's kind of `Channels`.
template <Step kStep, typename Launch>
cudaError_t WithChannels(const Plan& p, Launch launch) {
  const auto with_type = [&](auto value) {
    using T = decltype(value);
    if constexpr (sizeof(T) < 8) {
      if (p.access == Access::kVector)
        return launch(static_cast<Channels<T, kWidth, true>*>(nullptr));
    }
    if constexpr (!IsOfNorm(kStep)) {
      if (p.access == Access::kSingle) return launch(static_cast<Channels<T, 1, false>*>(nullptr));
    }
    return launch(static_cast<Channels<T, kWidth, false>*>(nullptr));
  };
  if constexpr (IsOfNorm(kStep)) {
    return WithTunedType(p.type, with_type);
  } else {
    return WithAnyType(p.type, with_type);
  }
}

}  // namespace rrconv::regions
