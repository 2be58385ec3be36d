// The divisors of Normalize::kWeight, which a thread adds up from `KeptWeights` beside its sums.
#pragma once

#include "cuda/common/normalize.cuh"
#include "cuda/grouped/gemm/gather_product.cuh"
#include "cuda/grouped/gemm/slice.cuh"

namespace rrconv::gemm {

// Adds the weights of the taps that count, for some pixels of the slice's set and for some of its
// columns. A pixel of -1 has no taps, and a column that does not exist has no weights.
template <int kRows, int kColumns>
__device__ __forceinline__ void AddKeptWeights(const GatherArgs& args, const Slice& slice,
                                               const int (&pixels)[kRows], int first_column,
                                               float (&divisors)[kRows][kColumns]) {
  const Problem& p = args.p;
  const int taps = p.taps(), set_pixels = p.images * p.out_pixels();
  const uint32_t* words = args.kept.bits + int64_t{slice.set} * KeptWeights::Words(p) * set_pixels;
  const float* weights = args.kept.weights +
                         p.steps.kernel(slice.set, 0) * taps * p.out_channels() +
                         slice.first_channel + first_column;
#pragma unroll 1
  for (int first = 0; first < taps; first += 32, words += set_pixels) {
    uint32_t bits[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) bits[r] = pixels[r] >= 0 ? __ldg(words + pixels[r]) : 0;
#pragma unroll 3
    for (int tap = 0; tap < Min(taps - first, 32); ++tap, weights += p.out_channels()) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const float weight = first_column + c < slice.channels ? __ldg(weights + c) : 0;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if (bits[r] & 1u << tap) divisors[r][c] += weight;
        }
      }
    }
  }
}

__device__ __forceinline__ float EmptyValue(const GatherArgs& args, const Slice& slice,
                                            int column) {
  const Problem& p = args.p;
  return p.has_empty_value ? slice.Read(p, args.b.empty_value, p.steps.empty_value, column, 0.f)
                           : 0;
}

// Divides the sums, laid out as for `RowOutputs`, and writes their factors if the call has that
// result. A fragment at a time: there are no registers for more.
template <int kAll>
__device__ __forceinline__ void DivideSums(const GatherArgs& args, const Slice& slice,
                                           float (&sums)[8 * kAll][2]) {
  const Problem& p = args.p;
#pragma unroll
  for (int f = 0; f < kAll; ++f) {
    const int column = SumColumn(f, 0);
    if (8 * f >= slice.channels) break;
    int pixels[8];
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      pixels[r] = Shared<PixelRef>(args.plan.shared.rows)[SumRow(r / 2, r % 2)].pixel;
    }
    float divisors[8][2] = {};
    AddKeptWeights(args, slice, pixels, column, divisors);
    float* factors = static_cast<float*>(args.b.factors) + slice.first_channel + column +
                     int64_t{slice.set} * p.images * p.out_pixels() * p.out_channels();
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float empty_value = EmptyValue(args, slice, column + e);
      const bool is_written = p.factors != Factors::kNone && column + e < slice.channels;
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const float factor =
            NormalizeSum(1.f, sums[(r / 2 * kAll + f) * 2 + r % 2][e], divisors[r][e], empty_value);
        if (is_written && pixels[r] >= 0) {
          Advance(factors, pixels[r], p.out_channels() * sizeof(float))[e] = factor;
        }
      }
    }
  }
}

}  // namespace rrconv::gemm
