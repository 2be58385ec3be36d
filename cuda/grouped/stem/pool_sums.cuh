// The two products of the backward pass through a pool.
#pragma once

#include "cuda/grouped/stem/pooled_row.cuh"

namespace rrconv::stem {

// The kernel gradient: (output channels x quads) times (quads x columns), for each position.
template <typename T, int kSide, int kChannels>
class KernelSums {
 public:
  static constexpr PoolWindow kWindow = {kSide, kChannels};
  static constexpr int kFragments = kWindow.fragments(), kPitch = 40;
  static constexpr int kPlaces = CeilDiv(2 * kQuads + kSide - 3, 32);  // of a row, for each lane

  // The input rows that a step reads. A word has an input and the one two places on, as one tap
  // reads them for neighbouring quads.
  using Inputs = uint32_t[kSide + 1][kChannels][kPitch];
  // A lane's share of the two rows that the step before did not read.
  struct NewInputs {
    uint16_t values[2][kPlaces][kChannels][2];

    __device__ __forceinline__ NewInputs(const PoolBackwardPlan& plan, int set, const Track& track,
                                         int row) {
      const Problem& p = plan.p;
      const uint16_t* image = static_cast<const uint16_t*>(plan.b.x) +
                              plan.g.src.first_value(set, track.image) * p.in_per_group;
#pragma unroll
      for (int i = 0; i < 4 * kPlaces; ++i) {
        const int r = i / 2 / kPlaces, place = i / 2 % kPlaces;
        const int y = 2 * row + kSide - 1 + r - p.height.pad;
        const int x = 2 * track.left + 32 * place + threadIdx.x + i % 2 * 2 - p.width.pad;
        const bool inside = InRange(y, p.height.in) && InRange(x, p.width.in);
        const uint16_t* pixel = Advance(image, y * p.width.in + x, 2 * p.in_per_group);
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          values[r][place][c][i % 2] = inside && c < p.in_per_group ? __ldg(pixel + c) : 0;
        }
      }
    }

    __device__ __forceinline__ void PushInto(Inputs& inputs) const {
#pragma unroll
      for (int i = 0; i < (kSide + 1) * kChannels * kPlaces; ++i) {
        const int r = i / kPlaces / kChannels, c = i / kPlaces % kChannels, place = i % kPlaces;
        const int x = 32 * place + threadIdx.x, fresh = r - (kSide - 1);
        if (place > 0 && x >= kPitch) continue;
        inputs[r][c][x] = fresh < 0 ? inputs[r + 2][c][x]
                                    : values[fresh][place][c][0] | values[fresh][place][c][1] << 16;
      }
    }
  };

  __device__ __forceinline__ void Add(const Cotangents& dz, const Inputs& inputs) {
    const int g = threadIdx.x / 4, t = threadIdx.x % 4;
    const float ones[2] = {1, 1};
#pragma unroll
    for (int position = 0; position < 4; ++position) {
      const int down = position / 2, across = position % 2;
      uint32_t b[kFragments][2];
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        const int column = Min(8 * f + g, kWindow.columns() - 1), tap = column / kChannels;
        const uint32_t* first = &inputs[tap / kSide][column % kChannels][tap % kSide + 4 * t];
        const bool is_bias = f == kFragments - 1 && 8 * f + g == kWindow.columns();
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const uint32_t pair = first[down * kChannels * kPitch + across + 16 * h];
          b[f][h] = is_bias ? Packed<T, 2>::Round(ones).words[0] : pair;
        }
      }
#pragma unroll
      for (int m = 0; m < kWords / 2; ++m) {
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = dz.At(down, across, i / 2, 2 * m + i % 2);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) Mma(T(), sums_[m][f], a, b[f]);
      }
    }
  }

  // The bias gradient follows the kernel's.
  // Returns whether any sum is NaN.
  __device__ __forceinline__ bool Store(const Problem& p, float* partials) const {
    bool has_nan = false;
    const int g = threadIdx.x / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kFragments * 2; ++i) {
      const int column = i / 2 * 8 + 2 * t + i % 2;
      if (column > kWindow.columns() || column % kChannels >= p.in_per_group) continue;
      float* line =
          partials + (column / kChannels * p.in_per_group + column % kChannels) * p.out_per_group;
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        const int channel = Channel(j, g / 2, g % 2);
        if (channel >= p.out_per_group) continue;
        has_nan |= isnan(line[channel] = sums_[j / 2][i / 2][j % 2 * 2 + i % 2]);
      }
    }
    return has_nan;
  }

 private:
  float sums_[kWords / 2][kFragments][4] = {};
};

// The input gradient. (Quads x output channels) times (output channels x columns) gives each
// output's shares of its inputs, and each lane collects those of one place in the rows.
template <typename T, int kSide, int kChannels>
class InputSums {
 public:
  static constexpr PoolWindow kWindow = {kSide, kChannels};
  static constexpr int kFragments = CeilDiv(kWindow.columns(), 8);

  using Shares = float[8 * kFragments][2 * kQuads + 4];  // padded against bank conflicts

  __device__ __forceinline__ InputSums(const PoolBackwardPlan& plan, int set) {
    const Problem& p = plan.p;
    const T* kernel =
        static_cast<const T*>(plan.b.kernel) + p.steps.kernel(set, 0) * p.kernel_size();
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int column = i / 2 * 8 + threadIdx.x / 4, c = column % kChannels;
      const int channel = Channel(i % 2 * 4, threadIdx.x % 4, 0);
      weights_[i / 2][i % 2] = Packed<T, 8>::LoadIf(
          column < kWindow.columns() && c < p.in_per_group && channel < p.out_per_group,
          kernel + (column / kChannels * p.in_per_group + c) * p.out_per_group + channel);
    }
  }

  // Adds one of a step's two output rows, and stores the input row that this finishes. What the
  // track before left in the sums goes to rows of the halo, which are not stored.
  __device__ __forceinline__ void Add(const PoolBackwardPlan& plan, int set, const Track& track,
                                      int row, int down, const Cotangents& dz, Shares& shares) {
    const Problem& p = plan.p;
    const int lane = threadIdx.x, y = 2 * row + down, x = 2 * track.left + lane;
    WriteShares(dz, down, shares);
    __syncwarp();
    float rows[kSide][kChannels] = {};
    memcpy(rows, sums_, sizeof(sums_));
#pragma unroll
    for (int kx = 0; kx < kSide; ++kx) {
      if (lane < kx || !InRange(y, p.height.out) || !InRange(x - kx, p.width.out)) continue;
#pragma unroll
      for (int i = 0; i < kSide * kChannels; ++i) {
        const int ky = i / kChannels, c = i % kChannels;
        rows[ky][c] += shares[(ky * kSide + kx) * kChannels + c][lane - kx];
      }
    }
    __syncwarp();
    memcpy(sums_, rows[1], sizeof(sums_));

    const int in_y = y - p.height.pad, in_x = x - p.width.pad;
    const bool is_mine = row >= track.top + kWindow.halo() && lane >= 2 * kWindow.halo() &&
                         InRange(in_y, p.height.in) && InRange(in_x, p.width.in);
    const int pixel = ((set * p.images + track.image) * p.height.in + in_y) * p.width.in + in_x;
    T* dx = Advance(static_cast<T*>(plan.b.dx), pixel, 2 * p.in_per_group);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (is_mine && c < p.in_per_group) dx[c] = T(rows[0][c]);
    }
  }

 private:
  __device__ __forceinline__ void WriteShares(const Cotangents& dz, int down,
                                              Shares& shares) const {
    float products[2][kFragments][4] = {};
#pragma unroll
    for (int j = 0; j < kWords; j += 2) {
#pragma unroll
      for (int across = 0; across < 2; ++across) {
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = dz.At(down, across, i % 2, j + i / 2);
#pragma unroll
        for (int f = 0; f < kFragments; ++f) {
          Mma(T(), products[across][f], a, weights_[f][j / 4].words + j % 4);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int quad = i / 2 % 2 * 8 + threadIdx.x / 4;
      reinterpret_cast<float2*>(shares[column])[quad] = {products[0][i / 4][i % 4],
                                                         products[1][i / 4][i % 4]};
    }
  }

  Packed<T, 8> weights_[kFragments][2];
  float sums_[kSide - 1][kChannels] = {};  // of the input rows that later outputs reach too
};

}  // namespace rrconv::stem
