// A consumer warpgroup's sums in the forward pass or the input gradient, and their way to memory.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// A thread holds four rows, and in each the vectors number lane % 4 + 4 * j of the slice.
template <typename T, int kColumns>
struct GatherSums {
  static constexpr int kM = kGatherRows / kConsumers / 64, kRows = 2 * kM;
  static constexpr int kValues = kColumns / 4, kWidth = kVectorBytes / sizeof(T),
                       kVectors = kValues / kWidth;

  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int, float>;

  Sum values[kM][kColumns / 8][4];

  // The first of the calling warp's 16 rows in product m.
  static __device__ __forceinline__ int WarpRow(int m) {
    return threadIdx.x / 32 % (kConsumers * kWarps) * 16 * kM + 16 * m;
  }
  static __device__ __forceinline__ int Row(int r) {
    return WarpRow(r / 2) + r % 2 * 8 + threadIdx.x % 32 / 4;
  }
  // Of value i in a row, within the slice.
  static __device__ __forceinline__ int Channel(int i) {
    return i / kWidth * 4 * kWidth + threadIdx.x % 4 * kWidth + i % kWidth;
  }
  __device__ __forceinline__ Sum& At(int r, int i) {
    return values[r / 2][i / 2][r % 2 * 2 + i % 2];
  }

  // Row r goes to `pixels[r]` unless that is negative, as zeros unless bit r of `live` is set.
  // Returns whether any result may be NaN.
  __device__ __forceinline__ bool Store(const GatherArgs& args, const Slice& slice,
                                        const int (&pixels)[kRows], uint32_t live) {
    float vectors[kRows * kVectors][kWidth];
#pragma unroll
    for (int i = 0; i < kRows * kValues; ++i)
      vectors[i / kWidth][i % kWidth] = At(i / kValues, i % kValues);
    Outputs outputs = {{}, args, slice};
    // Zeros take a pass of their own, which few warps need, so that the others select nothing.
    uint32_t padded = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) padded |= pixels[r] >= 0 && !TestBit(live, r);
    if (padded) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) outputs.pixels[r] = TestBit(live, r) ? -1 : pixels[r];
      outputs.Clear(args.g.result);
      if (args.p.keeps_sums) outputs.Clear(args.b.sums);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) outputs.pixels[r] = TestBit(live, r) ? pixels[r] : -1;
    outputs.FindRows(args.g.result);
    return Finish(Epilogue::Of(args.p, args.b), outputs, vectors);
  }

  __device__ __forceinline__ void StoreQuantized(const GatherArgs& args, const Slice& slice,
                                                 const int (&pixels)[kRows], bool is_ordinary) {
    T* result = slice.Result<T>(args) + Channel(0);
    WithRequantizer(args.p.activation, is_ordinary, slice.OutScale(args), [&](auto requantize) {
#pragma unroll
      for (int first = 0; first < kValues; first += kWidth) {
        // The branch also keeps the vectors' loads apart, which together would spill sums.
        if (Channel(first) >= slice.channels) break;
        Packed<T, kWidth> vectors[kRows];
#pragma unroll
        for (int i = 0; i < kWidth; i += 4) {
          ChannelScales channels[4];
          slice.ReadScales(args, Channel(first) + i, channels);
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            const auto value = [&](int c) { return requantize(channels[c], At(r, first + i + c)); };
            vectors[r].words[i / 4] = PackInt8(value(0), value(1), PackInt8(value(2), value(3)));
          }
        }
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          vectors[r].StoreIf(pixels[r] >= 0,
                             Advance(result + 4 * first, pixels[r], args.plan.dst.pixel_bytes));
        }
      }
    });
  }

 private:
  // The epilogue's view of the sums: its vectors are numbered (row, vector).
  struct Outputs : BasicOutputs {
    using Vector = Packed<T, kWidth>;
    static constexpr bool kScales = true, kKeepsSums = true, kOneAtATime = true, kReluLast = true;

    const GatherArgs& args;
    const Slice& slice;
    int pixels[kRows];  // negative for a row that is left out
    T* rows[kRows];     // where the thread's first results in each go

    __device__ __forceinline__ void FindRows(void* array) {
      T* first = slice.In<T>(args, array) + Channel(0);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        rows[r] = Advance(first, pixels[r], args.plan.dst.pixel_bytes);
    }

    __device__ __forceinline__ bool IsAbsent(int i) const {
      return 4 * kWidth * (i % kVectors) >= slice.channels;
    }
    __device__ __forceinline__ bool Exists(int i) const {
      return pixels[i / kVectors] >= 0 && Channel(0) < slice.channels - 4 * kWidth * (i % kVectors);
    }

    template <typename F>
    __device__ __forceinline__ void ReadFactors(const Operand& operand, F f) const {
      const float* first = static_cast<const float*>(operand.data) +
                           operand.steps(slice.set, 0) * args.p.out_pixels();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float factor = __ldg(first + Max(pixels[r], 0));
#pragma unroll
        for (int i = 0; i < kValues; ++i) f(r * kVectors + i / kWidth, i % kWidth, factor);
      }
    }

    template <typename F>
    __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
      const int64_t number = args.p.steps.bias(slice.set, 0) * args.plan.slices + slice.number;
      const float* biases = args.biases + number * kColumns + Channel(0);
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const auto bias = Packed<float, 4>::Load(biases + i / kWidth * 4 * kWidth + i % kWidth);
#pragma unroll
        for (int j = 0; j < 4 * kRows; ++j)
          f(j / 4 * kVectors + i / kWidth, i % kWidth + j % 4, bias[j % 4]);
      }
    }

    template <typename F>
    __device__ __forceinline__ void ReadResidual(const Operand& operand, F f) const {
      const int image_pixels = args.p.out_pixels();
      const T* first = static_cast<const T*>(operand.data) + slice.first_channel + Channel(0) +
                       operand.steps(slice.set, 0) * image_pixels * args.p.out_channels();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        // The branch also keeps the rows' loads apart, which together would spill sums.
        if (pixels[r] < 0) continue;
        const int pixel = operand.steps.per_image ? pixels[r] : pixels[r] % image_pixels;
        const T* row = Advance(first, pixel, args.plan.dst.pixel_bytes);
#pragma unroll
        for (int i = r * kVectors; i < (r + 1) * kVectors; ++i) {
          const Vector values = Vector::LoadIf(Exists(i), row + 4 * kWidth * (i % kVectors));
#pragma unroll
          for (int c = 0; c < kWidth; ++c) f(i, c, values[c]);
        }
      }
    }

    __device__ __forceinline__ void Keep(void* kept,
                                         const float (&sums)[kRows * kVectors][kWidth]) const {
      Outputs other = *this;
      other.FindRows(kept);
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) other.Store(i, Vector::Round(sums[i]));
    }

    __device__ __forceinline__ void Clear(void* array) {
      FindRows(array);
#pragma unroll
      for (int i = 0; i < kRows * kVectors; ++i) Store(i, {});
    }

    __device__ __forceinline__ void Store(int i, Vector values) const {
      // A float32 vector's sums lie in registers that are not neighbours. This copies them, where
      // the compiler would rather move all sums at once and spill.
      for (uint32_t& word : values.words) word ^= sizeof(T) == 4 ? pixels[i / kVectors] >> 31 : 0;
      values.StoreIf(Exists(i), rows[i / kVectors] + 4 * kWidth * (i % kVectors));
    }
  };
};

}  // namespace rrconv::wide
