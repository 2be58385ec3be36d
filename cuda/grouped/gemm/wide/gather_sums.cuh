// A multiplying warpgroup's sums in the forward pass or the input gradient, from the bias to
// memory.
#pragma once

#include "cuda/common/element.cuh"
#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// A thread holds four rows, and in each the units number lane % 4 + 4 * j of the slice.
template <typename T>
struct GatherSums {
  static constexpr int kM = kGatherRows / kMultipliers / 64, kRows = 2 * kM, kUnits = 4;
  using Unit = Packed<T, 8>;

  float values[kM][kColumns / 8][4];

  // The first of the calling warp's 16 rows in product m.
  static __device__ __forceinline__ int WarpRow(int m) {
    return threadIdx.x / 32 % (kMultipliers * kWarps) * 16 * kM + 16 * m;
  }
  static __device__ __forceinline__ int Row(int r) {
    return WarpRow(r / 2) + r % 2 * 8 + threadIdx.x % 32 / 4;
  }
  // Of value i in a row, within the slice.
  static __device__ __forceinline__ int Channel(int i) {
    return i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8;
  }
  __device__ __forceinline__ float& At(int r, int i) {
    return values[r / 2][i / 2][r % 2 * 2 + i % 2];
  }

  __device__ __forceinline__ GatherSums(const GatherArgs& args, const Slice& slice) {
    const int64_t number = args.p.steps.bias(slice.set, 0) * args.plan.slices + slice.number;
    const float* biases = reinterpret_cast<const float*>(args.biases) + number * kColumns;
#pragma unroll
    for (int i = 0; i < 8 * kUnits; i += 4) {
      const auto bias = Packed<float, 4>::LoadIf(args.p.has_bias, biases + Channel(i));
#pragma unroll
      for (int j = 0; j < 4 * kRows; ++j) At(j / 4, i + j % 4) = bias[j % 4];
    }
  }

  // Row r goes to `pixels[r]` unless that is negative, as zeros unless bit r of `live` is set.
  __device__ __forceinline__ void Store(const GatherArgs& args, const Slice& slice,
                                        const int (&pixels)[kRows], uint32_t live) {
    if (args.p.has_residual) AddResidual(args, slice, pixels);
    T* result =
        reinterpret_cast<T*>(static_cast<char*>(args.g.result) + slice.set * args.dst_set_bytes) +
        slice.first_channel;
    uint32_t spoiled = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float row[8 * kUnits], totals[2] = {};  // NaN if any sum is
#pragma unroll
      for (int i = 0; i < 8 * kUnits; ++i) row[i] = At(r, i);
#pragma unroll
      for (int i = 0; i < 8 * kUnits; i += 2)
        totals[i / 2 % 2] = fmaf(row[i], row[i + 1], totals[i / 2 % 2]);
      spoiled |= uint32_t{pixels[r] >= 0 && isnan(totals[0] + totals[1])} << r;
      Activate<8 * kUnits>(args.p.activation, row);
      T* address = Advance(result + Channel(0), pixels[r], args.plan.dst.pixel_bytes);
#pragma unroll
      for (int j = 0; j < kUnits; ++j) {
        const Unit unit = live >> r & 1 ? Unit::Round(row + 8 * j) : Unit{};
        unit.StoreIf(pixels[r] >= 0 && Channel(8 * j) < slice.channels, address + 32 * j);
      }
    }
#pragma unroll 1
    for (spoiled &= live; spoiled != 0; spoiled &= spoiled - 1) {
      int pixel = 0;
#pragma unroll
      for (int r = 0; r < kRows; ++r) pixel = r == __ffs(spoiled) - 1 ? pixels[r] : pixel;
      Repair(args, slice, pixel, result + int64_t{pixel} * args.plan.channels);
    }
  }

 private:
  __device__ __forceinline__ void AddResidual(const GatherArgs& args, const Slice& slice,
                                              const int (&pixels)[kRows]) {
    const Problem& p = args.p;
    const int image_pixels = p.out_pixels();
    const T* residual = static_cast<const T*>(args.b.residual) + slice.first_channel +
                        p.steps.residual(slice.set, 0) * image_pixels * p.out_channels();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int pixel = p.steps.residual.per_image ? pixels[r] : pixels[r] % image_pixels;
      const T* address = Advance(residual + Channel(0), pixel, args.plan.dst.pixel_bytes);
#pragma unroll
      for (int j = 0; j < kUnits; ++j) {
        const Unit unit =
            Unit::LoadIf(pixels[r] >= 0 && Channel(8 * j) < slice.channels, address + 32 * j);
#pragma unroll
        for (int i = 0; i < 8; ++i) At(r, 8 * j + i) += unit[i];
      }
    }
  }

  // Computes the calling thread's NaN results in a stored row again, without the products that do
  // not count.
  static __device__ __forceinline__ void Repair(const GatherArgs& args, const Slice& slice,
                                                int pixel, T* row) {
#pragma unroll 1
    for (int i = 0; Channel(i) < slice.channels; ++i) {
      T& result = row[Channel(i)];
      asm volatile("" ::: "memory");  // it was stored as another type
      if (!isnan(static_cast<float>(result))) continue;
      result = static_cast<T>(ElementValue<T>(args.p, args.b, args.g, slice.set, pixel,
                                              slice.first_channel + Channel(i)));
    }
  }
};

}  // namespace rrconv::wide
