// A thread's place among the channels, and what the lanes of a head do together.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/mixer/mixer.h"

namespace rrconv::mixer {

template <typename T>
constexpr int kChannels = kVectorBytes / sizeof(T);  // of a thread

template <typename T>
using Vector = Packed<T, kChannels<T>>;

template <typename T>
using Floats = float[kChannels<T>];

template <typename T, typename F>
__device__ __forceinline__ void ForEachChannel(F f) {
#pragma unroll
  for (int c = 0; c < kChannels<T>; ++c) f(c);
}

// Neighbouring lanes of a warp, of which this thread is number `place`.
struct Team {
  int place, size;

  // Only the first lane gets the sum. The whole warp must call this.
  __device__ __forceinline__ float SumInFirst(float value) const {
    const int last = Min(threadIdx.x - place + size - 1, 31);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      // The shuffle itself says whether its source lies past the team's last lane.
      asm volatile(
          "{ .reg .pred inside; .reg .f32 other;"
          "  shfl.sync.down.b32 other|inside, %0, %1, %2, -1; @inside add.f32 %0, %0, other; }"
          : "+f"(value)
          : "r"(distance), "r"(last));
    }
    return value;
  }

  // Lane i gets the sum of values[i], in a team of 4, 8, 16 or 32. At first a lane keeps half of
  // its values and hands its partner the others, so the four sums take six shuffles.
  __device__ __forceinline__ float SumEach(const float (&values)[4]) const {
    const auto trade = [&](float low, float high, int distance) {
      const bool is_high = threadIdx.x & distance;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
    };
    float sum = trade(trade(values[0], values[1], 1), trade(values[2], values[3], 1), 2);
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, sum, distance);
      if (distance < size) sum += other;
    }
    return sum;
  }

  __device__ __forceinline__ float Sum(float value) const {
    return __shfl_sync(kAllLanes, SumInFirst(value), threadIdx.x - place);
  }
};

template <typename T>
struct Lane {
  int channel;     // its first
  bool active;     // if not, it repeats another's channels and stores nothing
  Columns output;  // in a backward pass, the cotangent
  bool has_head;
  Team head;
  int token_head;

  template <bool kHasOptions>
  static __device__ __forceinline__ Lane Of(const Mixer& m, const Slices& slices, int slice) {
    int index = 0;
#pragma unroll
    for (int i = 1; kHasOptions && i < Mixer::kMostParts; ++i)
      index += slice >= slices.parts[i].first_slice;
    const Part& part = m.parts[index];
    const auto& cut = slices.parts[index];
    const int lanes = kHasOptions ? cut.lanes : kThreads;
    const int own =
        ((slice - (kHasOptions ? cut.first_slice : 0)) * lanes + threadIdx.x) * kChannels<T>;
    Lane lane = {
        Min(own, part.channels - kChannels<T>), own < part.channels, {part.data, part.channels}};
    if constexpr (kHasOptions) {
      lane.token_head = lane.channel += part.first;
      slices.token_head.DivMod(lane.token_head);
      lane.active &= threadIdx.x < lanes;
      lane.output = part.columns(sizeof(T));
      lane.has_head = part.head != 0;
      int number = threadIdx.x;
      lane.head = {cut.head_lanes.DivMod(number), cut.head_lanes};
    }
    return lane;
  }

  __device__ __forceinline__ float DotOfHead(const Floats<T>& a, const Floats<T>& b) const {
    float sum = 0;
    ForEachChannel<T>([&](int c) { sum = fmaf(a[c], b[c], sum); });
    return head.Sum(sum);
  }

  __device__ __forceinline__ void ScaleToUnitLength(float epsilon, Floats<T>& y) const {
    const float factor = rsqrtf(DotOfHead(y, y) + epsilon);
    ForEachChannel<T>([&](int c) { y[c] *= factor; });
  }

  // From the cotangent of the scaled values to that of `y`.
  __device__ __forceinline__ void PullBackScaling(float epsilon, const Floats<T>& y,
                                                  Floats<T>& dy) const {
    const float factor = rsqrtf(DotOfHead(y, y) + epsilon);
    const float along = DotOfHead(y, dy) * factor * factor;
    ForEachChannel<T>([&](int c) { dy[c] = fmaf(-along, y[c], dy[c]) * factor; });
  }
};

// What a token adds to the weights of a thread's channels, by how far back they reach.
template <typename T, bool kExist>
struct TokenTaps {
  T values[kTaps];

  // Zeros unless `wanted`. Nothing waits for the loads until the values are used.
  __device__ __forceinline__ void Load(const Mixer& m, const Lane<T>& lane, int token,
                                       bool wanted) {
    if constexpr (kExist) {
      const T* first =
          static_cast<const T*>(m.token_kernel) + (m.window - 1) * m.token_heads + lane.token_head;
      const T* latest = Advance(first, token, m.window * m.token_heads * sizeof(T));
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        const T* address = Advance(latest, -back, m.token_heads * sizeof(T));
        values[back] = wanted && back < m.window ? __ldg(address) : T{};
      }
    }
  }

  __device__ __forceinline__ float AddedTo(float weight, int back) const {
    return kExist ? weight + float(values[back]) : weight;
  }
};

}  // namespace rrconv::mixer
