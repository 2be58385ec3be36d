// The stem family's backward pass through a 2x2 maximum.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/grouped/stem/repair.cuh"

namespace rrconv::stem {
namespace {

using Plan = PoolBackwardPlan;
constexpr int kQuads = Plan::kQuads, kWords = kGradChannels / 8;

// Of half `e` of word j, in the lanes whose number modulo 4 is t.
__device__ __forceinline__ int Channel(int j, int t, int e) {
  return j / 4 * 32 + t * 8 + j % 4 * 2 + e;
}

// The quads of a step as `mma` takes a left operand: lane 4 * g + t has the quads g and g + 8.
struct Cotangents {
  uint32_t words[2][kWords];
  // Two bits for each value, in the same half of the word. Word j has its own at bit j / 2 * 2 of
  // byte j % 2.
  uint32_t winners[2];

  // The cotangents of one position of the quads: zeros where it has not won.
  __device__ __forceinline__ uint32_t At(int down, int across, int h, int j) const {
    const auto has = [&](int bit) {
      return SpreadSigns(winners[h] << (7 - j / 2 * 2 - bit), 0xaa88 + 0x1111 * (j % 2));
    };
    return words[h][j] & (down ? has(1) : ~has(1)) & (across ? has(0) : ~has(0));
  }

  // Lane 4 * g + t gets half g % 2 of lane g / 2's channels, for the quads 2 * t and 2 * t + 1.
  // Those before `first` become zeros.
  __device__ __forceinline__ Cotangents Transposed(int first) const {
    Cotangents result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool is_kept = h > 0 || threadIdx.x / 4 >= first;
#pragma unroll
      for (int j = 0; j < kWords; ++j) result.words[h][j] = Transpose(is_kept ? words[h][j] : 0);
      result.winners[h] = Transpose(winners[h]);
    }
    return result;
  }
};

// A band of rows of a strip. Positions count quads, and include the halo.
struct Track {
  int image, left, top, end;

  __device__ __forceinline__ Track(const Plan& plan, int index) {
    left = plan.strips.DivMod(index) * (kQuads - plan.window.halo()) - plan.window.halo();
    top = plan.bands.DivMod(index) * plan.band_rows;
    end = Min(top + plan.band_rows, plan.quads_down);
    top -= plan.window.halo();
    image = index;
  }
};

// What a step reads of the pooled arrays, which is loaded while the step before it is multiplied.
template <typename T>
class PooledRow {
 public:
  __device__ __forceinline__ PooledRow(const Plan& plan, int set, const Track& track, int row) {
    const Problem& p = plan.p;
    const int width = p.pooling.width.out, channels = p.out_per_group, lane = threadIdx.x;
    const auto in_row = [&](const auto* values, BatchSteps steps) {
      const int line = int(steps(set, track.image)) * p.pooling.height.out + row;
      return Advance(values, line * width + track.left, channels * sizeof(*values));
    };
    const T *dy = in_row(static_cast<const T*>(plan.b.dy), p.steps.dy),
            *output = in_row(static_cast<const T*>(plan.b.output), p.steps.output);
    const uint8_t* winners = in_row(plan.b.winners, p.steps.winners);
    const bool has_relu = p.activation == Activation::kRelu;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = i / 2 * 8 + lane / 4, channel = Channel(i % 2 * 4, lane % 4, 0);
      const bool exists = InRange(row, p.pooling.height.out) && InRange(track.left + quad, width) &&
                          channel < channels;
      const int index = quad * channels + channel;
      dy_[i] = Packed<T, 8>::LoadIf(exists, dy + index);
      outputs_[i] = Packed<T, 8>::LoadIf(exists && has_relu, output + index);
      winners_[i] = Packed<uint8_t, 8>::LoadIf(exists, winners + index);
    }
    if (row + 1 >= track.end) return;
    const int below = (width + lane % kQuads) * channels;
    Prefetch((has_relu && lane >= kQuads ? output : dy) + below);
    Prefetch(winners + below);
  }

  // Takes them back through any ReLU.
  __device__ __forceinline__ Cotangents Gated(const Problem& p) const {
    // Without one the outputs are zeros, which are greater than this pair of negative numbers.
    const uint32_t floor = p.activation == Activation::kRelu ? 0 : 0xbc00bc00;
    Cotangents result;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        const int i = 2 * h + j / 4;
        result.words[h][j] =
            dy_[i].words[j % 4] & GreaterMask(T(), outputs_[i].words[j % 4], floor);
      }
      uint32_t packed = 0;
#pragma unroll
      for (int k = 0; k < 4; ++k) packed += winners_[2 * h + k / 2].words[k % 2] << 2 * k;
      result.winners[h] = __byte_perm(packed, 0, 0x3120);
    }
    return result;
  }

 private:
  Packed<T, 8> dy_[4], outputs_[4];
  Packed<uint8_t, 8> winners_[4];
};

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

    __device__ __forceinline__ NewInputs(const Plan& plan, int set, const Track& track, int row) {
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
  __device__ __forceinline__ void Store(const Problem& p, float* partials) const {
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
        if (channel < p.out_per_group) line[channel] = sums_[j / 2][i / 2][j % 2 * 2 + i % 2];
      }
    }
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

  __device__ __forceinline__ InputSums(const Plan& plan, int set) {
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
  __device__ __forceinline__ void Add(const Plan& plan, int set, const Track& track, int row,
                                      int down, const Cotangents& dz, Shares& shares) {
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

template <typename T, int kSide, int kChannels>
__global__ void __launch_bounds__(32, Plan::kBlocksPerSm)
    PoolBackwardKernel(const __grid_constant__ Plan plan) {
  using OfKernel = KernelSums<T, kSide, kChannels>;
  using OfInputs = InputSums<T, kSide, kChannels>;
  __shared__ typename OfKernel::Inputs inputs;
  __shared__ __align__(8) typename OfInputs::Shares shares;
  constexpr int kHalo = OfKernel::kWindow.halo();
  const Problem& p = plan.p;
  int set = blockIdx.x;
  const int split = plan.splits.DivMod(set);
  OfKernel of_kernel;
  OfInputs of_inputs(plan, set);
#pragma unroll 1
  for (int index = split; index < plan.tracks_per_set; index += plan.splits) {
    const Track track(plan, index);
    PooledRow<T> pooled(plan, set, track, track.top);
    typename OfKernel::NewInputs fresh(plan, set, track, track.top);
#pragma unroll 1
    for (int row = track.top; row < track.end; ++row) {
      const Cotangents dz = pooled.Gated(p);
      __syncwarp();
      fresh.PushInto(inputs);
      __syncwarp();
      if (row + 1 < track.end) {
        pooled = {plan, set, track, row + 1};
        fresh = {plan, set, track, row + 1};
      }
      if (plan.b.dx != nullptr) {
        of_inputs.Add(plan, set, track, row, 0, dz, shares);
        of_inputs.Add(plan, set, track, row, 1, dz, shares);
      }
      if (row >= track.top + kHalo) of_kernel.Add(dz.Transposed(kHalo), inputs);
    }
  }
  of_kernel.Store(p, static_cast<float*>(plan.b.scratch) + blockIdx.x * plan.partial_size());
}

// The cotangent of one sum, for `RepairKernel`.
template <typename T>
struct PooledCotangent {
  __device__ __forceinline__ float operator()(const Problem& p, const Buffers& b, const Gather&,
                                              int set, int image, int64_t pixel,
                                              int channel) const {
    const int y = pixel / p.width.out, x = pixel % p.width.out;
    if (y / 2 >= p.pooling.height.out || x / 2 >= p.pooling.width.out) return 0;
    const auto read = [&](const auto* values, BatchSteps steps) {
      const int64_t quad =
          steps(set, image) * p.pooling.pixels() + y / 2 * p.pooling.width.out + x / 2;
      return values[quad * p.out_per_group + channel];
    };
    const bool is_closed = p.activation == Activation::kRelu &&
                           !(float(read(static_cast<const T*>(b.output), p.steps.output)) > 0);
    if (is_closed || read(b.winners, p.steps.winners) != y % 2 * 2 + x % 2) return 0;
    return read(static_cast<const T*>(b.dy), p.steps.dy);
  }
};

template <typename T>
cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const int64_t blocks = int64_t{plan.p.sets} * plan.splits;
  const auto launch = [&](auto index) {
    constexpr PoolWindow kWindow = kPoolWindows[index];
    return Enqueue(PoolBackwardKernel<T, kWindow.side, kWindow.channels>, blocks, 32, 0, stream,
                   plan);
  };
  RR_RETURN_IF_ERROR((WithConstant<0, 1, 2>(IndexOf(kPoolWindows, plan.window), launch)));
  return FinishKernelGrad<T, PooledCotangent<T>>(plan.p, plan.b, plan.splits, stream);
}

}  // namespace

cudaError_t LaunchPoolBackward(const PoolBackwardPlan& plan, cudaStream_t stream) {
  return plan.p.type == ValueType::kF16 ? Launch<__half>(plan, stream)
                                        : Launch<__nv_bfloat16>(plan, stream);
}

}  // namespace rrconv::stem
