// The epilogue's view of a thread that holds a few channels of several pixels.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/gather.h"

namespace rrconv {

// Zeros if the problem has no bias.
template <typename T, int kVector>
__device__ __forceinline__ Packed<T, kVector> LoadBias(const Problem& p, const Buffers& b, int set,
                                                       int image, int channel) {
  const T* bias = static_cast<const T*>(b.bias) + p.steps.bias(set, image) * p.groups + channel;
  return Packed<T, kVector>::LoadIf(p.has_bias, bias);
}

template <typename T, int kPixels, int kVector>
__device__ __forceinline__ void Fill(const Packed<T, kVector>& value,
                                     float (&sums)[kPixels][kVector]) {
#pragma unroll
  for (int c = 0; c < kVector; ++c) {
    const float widened = value[c];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) sums[i][c] = widened;
  }
}

// Where a thread's pixels lie. Bit i of `stored` says that pixel i exists, and bit i of `live` that
// it does and its label is not the pad label.
struct ThreadPixels {
  int set, image, channel;
  int64_t first;  // the index of pixel 0's element within its image
  uint32_t stored, live;
  int first_pixel = 0, pixel_step = 0;  // only for factors
};

// `pixel(address of pixel 0, i)` is the address of pixel i.
template <typename T, int kPixels, int kVector, bool kStartedFromBias, typename Pixel>
struct PixelOutputs : BasicOutputs {
  using Vector = Packed<T, kVector>;
  static constexpr bool kAddsBias = !kStartedFromBias, kScales = !kStartedFromBias,
                        kKeepsSums = true;

  const Problem& p;
  const Buffers& b;
  const Gather& g;
  ThreadPixels at;
  Pixel pixel;
  int64_t image_size;
  T* result = nullptr;  // of pixel 0

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
    const Vector bias = LoadBias<T, kVector>(p, b, at.set, at.image, at.channel);
#pragma unroll
    for (int c = 0; c < kVector; ++c) {
      const float widened = bias[c];
#pragma unroll
      for (int i = 0; i < kPixels; ++i) f(i, c, widened);
    }
  }

  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& operand, F f) const {
    const T* first = static_cast<const T*>(operand.data) +
                     operand.steps(at.set, at.image) * image_size + at.first;
    Vector values[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      values[i] = Vector::LoadIf(TestBit(at.stored, i), pixel(first, i));
    }
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) f(i, c, values[i][c]);
    }
  }

  template <typename F>
  __device__ __forceinline__ void ReadFactors(const Operand& operand, F f) const {
    const float* first = static_cast<const float*>(operand.data) +
                         operand.steps(at.set, at.image) * g.dst.pixels() + at.first_pixel;
    float factors[kPixels];
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const float* address = Advance(first, i, at.pixel_step * sizeof(float));
      factors[i] = TestBit(at.stored, i) ? __ldg(address) : 0;
    }
#pragma unroll
    for (int i = 0; i < kPixels * kVector; ++i) f(i / kVector, i % kVector, factors[i / kVector]);
  }

  __device__ __forceinline__ bool AllLive() const { return at.live == at.stored; }
  __device__ __forceinline__ bool Live(int i) const { return TestBit(at.live, i); }

  __device__ __forceinline__ T* First(void* results) const {
    return static_cast<T*>(results) + (int64_t{at.set} * p.images + at.image) * image_size +
           at.first;
  }

  __device__ __forceinline__ void Keep(void* kept, const float (&sums)[kPixels][kVector]) const {
    T* first = First(kept);
#pragma unroll
    for (int i = 0; i < kPixels; ++i)
      Vector::Round(sums[i]).StoreIf(TestBit(at.stored, i), pixel(first, i));
  }

  __device__ __forceinline__ void Store(int i, const Vector& vector) {
    // Found once, and late: the residual needs all the registers that there are.
    if (i == 0) result = First(g.result);
    vector.StoreIf(TestBit(at.stored, i), pixel(result, i));
  }
};

// Returns what `Finish` does.
template <typename T, bool kStartedFromBias, typename Plan, typename Pixel, int kPixels,
          int kVector>
__device__ __forceinline__ bool FinishPixels(const Plan& plan, const ThreadPixels& at, Pixel pixel,
                                             float (&sums)[kPixels][kVector]) {
  using Outputs = PixelOutputs<T, kPixels, kVector, kStartedFromBias, Pixel>;
  const Problem& p = plan.p;
  const int64_t image_size = plan.g.dst.pixels() * p.groups;
  return Finish(Epilogue::Of(p, plan.b), Outputs{{}, p, plan.b, plan.g, at, pixel, image_size},
                sums);
}

}  // namespace rrconv
