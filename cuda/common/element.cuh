// What kernels share that compute one element of a result at a time, straight from the definition.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/vector.cuh"

namespace rrconv {

// Returns index % size and leaves index / size in index.
__device__ __forceinline__ int DivMod(int64_t& index, int size) {
  const int64_t quotient = index / size;
  const int remainder = static_cast<int>(index - quotient * size);
  index = quotient;
  return remainder;
}

// The source position that `tap` connects to position `dst`, or -1 if there is none.
template <bool kTransposed>
__device__ __forceinline__ int SourcePosition(const Axis& axis, int dst, int tap) {
  if constexpr (kTransposed) {
    const int scaled = dst + axis.pad - tap * axis.dilation;
    const int out = axis.stride == 1 ? scaled : scaled / axis.stride;
    return InRange(out, axis.out) && out * axis.stride == scaled ? out : -1;
  } else {
    const int in = dst * axis.stride + tap * axis.dilation - axis.pad;
    return InRange(in, axis.in) ? in : -1;
  }
}

// The epilogue's view of one element of y.
template <typename T>
struct ElementOutput : BasicOutputs {
  struct Vector {
    T value;

    static __device__ __forceinline__ Vector Round(const Accumulator<T>* sum) { return {T(*sum)}; }
  };

  static constexpr bool kScales = true, kKeepsSums = true;

  const Problem& p;
  int set, image, channel;
  int64_t pixel;
  bool keeps;
  T& result;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
    f(0, 0, Read(bias, bias.steps(set, image)));
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
    f(0, 0, Read(residual, residual.steps(set, image) * p.out_pixels() + pixel));
  }
  template <typename F>
  __device__ __forceinline__ void ReadFactors(const Operand& factors, F f) const {
    const int64_t row = factors.steps(set, image) * p.out_pixels() + pixel;
    const int64_t index = p.factors == Factors::kByPixel ? row : row * p.out_channels() + channel;
    f(0, 0, static_cast<const Accumulator<T>*>(factors.data)[index]);
  }
  __device__ __forceinline__ void Keep(void* kept, const Accumulator<T> (&sums)[1][1]) const {
    const int64_t row = p.dense_steps()(set, image) * p.out_pixels() + pixel;
    if (keeps) static_cast<T*>(kept)[row * p.out_channels() + channel] = T(sums[0][0]);
  }
  __device__ __forceinline__ void Store(int, const Vector& vector) const { result = vector.value; }

  __device__ __forceinline__ Accumulator<T> Read(const Operand& operand, int64_t row) const {
    return static_cast<const T*>(operand.data)[row * p.result_channels() + channel];
  }
};

// The result of an element's sum, given that its label is not the pad label. `keeps` lets it write
// the sum where the call keeps those.
template <typename T>
__device__ __forceinline__ T FinishElement(const Problem& p, const Buffers& b, int set, int image,
                                           int64_t pixel, int channel, Accumulator<T> sum,
                                           bool keeps = false) {
  Accumulator<T> sums[1][1] = {{sum}};
  T result;
  Finish(Epilogue::Of(p, b), ElementOutput<T>{{}, p, set, image, channel, pixel, keeps, result},
         sums);
  return result;
}

// A pool window on one axis. It starts at `start`, and [begin, end) is its part that is not
// padding.
struct PoolSpan {
  int start, begin, end;

  __device__ __forceinline__ PoolSpan(const Axis& axis, int out)
      : start(out * axis.stride - axis.pad),
        begin(Max(start, 0)),
        end(Min(start + axis.taps, axis.in)) {}
};

// A pooled element and its winner, from `value(z, y, x)` of each position in its window.
template <typename T, typename Value>
__device__ __forceinline__ T Pooled(const Pooling& pool, int out_z, int out_y, int out_x,
                                    int& winner, Value value) {
  using A = Accumulator<T>;
  const PoolSpan depth(pool.depth, out_z), height(pool.height, out_y), width(pool.width, out_x);
  A sum = 0, best = -INFINITY;
  winner = -1;
  for (int z = depth.begin; z < depth.end; ++z) {
    for (int y = height.begin; y < height.end; ++y) {
#pragma unroll 1
      for (int x = width.begin; x < width.end; ++x) {
        const A found = A(value(z, y, x));
        sum += found;
        // The first NaN wins, and nothing replaces it.
        if (winner < 0 || (best == best && !(found <= best))) {
          best = found;
          winner = ((z - depth.start) * pool.height.taps + (y - height.start)) * pool.width.taps +
                   (x - width.start);
        }
      }
    }
  }
  winner = Max(winner, 0);
  return static_cast<T>(pool.kind == Pool::kAvg ? sum / static_cast<A>(pool.taps()) : best);
}

}  // namespace rrconv
