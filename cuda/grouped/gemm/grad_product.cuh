// A warp's share of a tile of the kernel gradient: 2 * kM tap octets by 8 * kN output channels.
#pragma once

#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/grouped/gemm/grad_plan.h"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

// Where a tile is in shared memory. `dy` is the warp's first channel of row 0.
struct GradStage {
  int box, dy, rows;
  const VectorLayout& dy_layout;
  const int* offsets;
  const uint32_t* bits;  // null without labels
};

// In a warp's 16 x 8 fragment, lane 4 * g + t holds at 2 * h + e output channel 2 * t + e and input
// channel Channel(h) of TapOctet(h).
template <typename T>
struct GradFragment {
  static constexpr bool kHalf = sizeof(T) == 2;

  static __device__ __forceinline__ int Lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int TapOctet(int h) { return kHalf ? h : Lane() / 16; }
  static __device__ __forceinline__ int Channel(int h) {
    return kHalf ? Lane() / 4 : Lane() / 4 % 4 * 2 + h;
  }
  // The tap octet whose address the lane supplies.
  static __device__ __forceinline__ int LoadedTapOctet() {
    return kHalf ? Lane() / 8 % 2 : Lane() / 16;
  }
};

template <typename T, bool kTensorCores, int kM, int kN>
struct GradProduct {
  using Fragment = GradFragment<T>;
  static constexpr bool kSwizzled = Fragment::kHalf && GradShape{kM, kN}.shares_columns();
  static constexpr bool kWarpgroup = kHasWgmma && kSwizzled;

  float sums[kM][kN][4] = {};
  // For the lane's tap octet of each fragment: its offset from a row's first slot, and its tap's
  // bit.
  int tap_octet_offsets[kM];
  uint32_t tap_octet_bits[kM];

  __device__ __forceinline__ void Add(const GradStage& stage) {
    if constexpr (kWarpgroup) {
      AddByWarpgroup(stage);
    } else if constexpr (Fragment::kHalf) {
#pragma unroll(kM* kN > 21 ? 1 : 2)
      for (int first = 0; first < stage.rows; first += 16) AddHalves(stage, first);
    } else if constexpr (kTensorCores) {
#pragma unroll(kM* kN > 10 ? 1 : 2)
      for (int first = 0; first < stage.rows; first += 8) AddTf32(stage, first);
    } else {
#pragma unroll 2
      for (int row = 0; row < stage.rows; ++row) AddFloats(stage, row);
    }
  }

 private:
  struct Source {
    int x, dy;
    uint32_t bits;
  };

  static __device__ __forceinline__ int Lane() { return Fragment::Lane(); }

  static __device__ __forceinline__ Source Find(const GradStage& stage, int row) {
    return {stage.box + stage.offsets[row], stage.dy + row * stage.dy_layout.pitch,
            stage.bits ? stage.bits[row] : ~0u};
  }

  __device__ __forceinline__ int TapOctetOffset(const Source& row, int m) const {
    return OrZeros(row.x + tap_octet_offsets[m], row.bits & tap_octet_bits[m]);
  }

  // Some tap octets are loaded while the others are multiplied.
  __device__ __forceinline__ void AddByWarpgroup(const GradStage& stage) {
    uint64_t dy = NMajorDescriptor(stage.dy);
    uint32_t a[kM][4];
    FenceAccumulators(sums);
#pragma unroll 1
    for (int first = 0; first < stage.rows; first += 16, dy += 16 * 8) {
      const Source row = Find(stage, first + Lane() % 8 + Lane() / 16 * 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int begin = half ? kM / 2 : 0, last = half ? kM - 1 : kM / 2 - 1;
        WgmmaWait<1>();
#pragma unroll
        for (int m = begin; m <= last; ++m) LoadMatrices<4, true>(a[m], TapOctetOffset(row, m));
        WgmmaFence();
#pragma unroll
        for (int m = begin; m <= last; ++m) Wgmma<T, true>(sums[m], a[m], dy);
        WgmmaCommit();
      }
    }
    WgmmaWait<0>();
    FenceAccumulators(sums);
  }

  __device__ __forceinline__ void AddHalves(const GradStage& stage, int first) {
    const Source row = Find(stage, first + Lane() % 8 + Lane() / 16 * 8);
    const auto dy = [&](int n) {
      const int offset = stage.dy + (first + Lane() % 16) * stage.dy_layout.pitch +
                         (n + Lane() / 16) * kVectorBytes;
      return kSwizzled ? stage.dy_layout.Swizzled(offset) : offset;
    };
    uint32_t a[kM][4], b[2 * kN];
#pragma unroll
    for (int n = 0; n + 1 < kN; n += 2) LoadMatrices<4, true>(b + 2 * n, dy(n));
    if (kN % 2) LoadMatrices<2, true>(b + 2 * (kN - 1), dy(kN - 1));
#pragma unroll
    for (int m = 0; m < kM; ++m) LoadMatrices<4, true>(a[m], TapOctetOffset(row, m));
#pragma unroll
    for (int m = 0; m < kM; ++m) {
#pragma unroll
      for (int n = 0; n < kN; ++n) Mma(T(), sums[m][n], a[m], b + 2 * n);
    }
  }

  // A lane takes two neighbouring rows, which keeps the lanes in different banks.
  __device__ __forceinline__ void AddTf32(const GradStage& stage, int first) {
    const Source rows[2] = {Find(stage, first + Lane() % 4 * 2),
                            Find(stage, first + Lane() % 4 * 2 + 1)};
    uint32_t b[kN][2];
#pragma unroll
    for (int i = 0; i < 2 * kN; ++i) {
      b[i / 2][i % 2] = RoundToTf32(Shared<uint32_t>(rows[i % 2].dy)[i / 2 * 8 + Lane() / 4]);
    }
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 pair = *Shared<uint2>(TapOctetOffset(rows[i], m) + 4 * Fragment::Channel(0));
        a[2 * i] = RoundToTf32(pair.x);
        a[2 * i + 1] = RoundToTf32(pair.y);
      }
#pragma unroll
      for (int n = 0; n < kN; ++n) Mma(T(), sums[m][n], a, b[n]);
    }
  }

  __device__ __forceinline__ void AddFloats(const GradStage& stage, int index) {
    const Source row = Find(stage, index);
    float2 b[kN];
#pragma unroll
    for (int n = 0; n < kN; ++n) b[n] = Shared<float2>(row.dy)[4 * n + Lane() % 4];
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      const float2 a = *Shared<float2>(TapOctetOffset(row, m) + 4 * Fragment::Channel(0));
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        float* c = sums[m][n];
        c[0] = fmaf(a.x, b[n].x, c[0]);
        c[1] = fmaf(a.x, b[n].y, c[1]);
        c[2] = fmaf(a.y, b[n].x, c[2]);
        c[3] = fmaf(a.y, b[n].y, c[3]);
      }
    }
  }
};

}  // namespace rrconv::gemm
