#include "cuda/common/dispatch.cuh"
#include "cuda/common/element.cuh"
#include "cuda/common/kept_taps.h"
#include "cuda/common/ptx/mma.cuh"

namespace rrconv {
namespace {

constexpr int kThreads = 256, kTapsAtOnce = 4;

// The families that come here take at most 2^30 pixels in a batch.
struct OutputGrid {
  FastDivisor width, height, depth, images;
  int pixels;  // of the whole batch

  explicit OutputGrid(const Problem& p)
      : width(p.width.out),
        height(p.height.out),
        depth(p.depth.out),
        images(p.images),
        pixels(p.batch() * p.out_pixels()) {}
};

struct OutputPixel {
  int set, image, z, y, x;

  __device__ __forceinline__ OutputPixel(const OutputGrid& grid, int index) : set(index) {
    x = grid.width.DivMod(set);
    y = grid.height.DivMod(set);
    z = grid.depth.DivMod(set);
    image = grid.images.DivMod(set);
  }

  __device__ __forceinline__ int InImage(const Problem& p) const {
    return (z * p.height.out + y) * p.width.out + x;
  }
  __device__ __forceinline__ int64_t Label(const Problem& p, const Gather& g) const {
    if (!p.labelled()) return 0;
    return LoadLabel(p.labels, g.dst.labels, g.dst.first_label(set, image) + InImage(p));
  }
};

// The taps of an output that read inside the axis.
struct InsideTaps : Range {
  int origin, dilation;

  __device__ __forceinline__ InsideTaps(const Axis& axis, int out)
      : origin(out * axis.stride - axis.pad), dilation(axis.dilation) {
    static_cast<Range&>(*this) = Range{0, axis.taps}.Inside(origin, dilation, axis.in);
  }

  __device__ __forceinline__ int size() const { return end - begin; }
  __device__ __forceinline__ int Source(int tap) const { return origin + tap * dilation; }
};

// Calls `f(tap, bits)` in the order of the taps, where bit i says that tap + i counts.
template <typename Label, typename F>
__device__ __forceinline__ void ForEachTap(const Problem& p, const Gather& g, const OutputPixel& at,
                                           F f) {
  const Label label = at.Label(p, g);
  if (IsPad(p, label)) return;
  const Label* labels =
      static_cast<const Label*>(g.src.labels) + g.src.first_label(at.set, at.image);
  const InsideTaps depth(p.depth, at.z), height(p.height, at.y), width(p.width, at.x);
  for (int kz = depth.begin; kz < depth.end; ++kz) {
    for (int ky = height.begin; ky < height.end; ++ky) {
      const int row = depth.Source(kz) * p.height.in + height.Source(ky);
      const Label* line = labels + (row * p.width.in + int64_t{width.origin});
      const int first_tap = (kz * p.height.taps + ky) * p.width.taps;
#pragma unroll 1
      for (int kx = width.begin; kx < width.end; kx += kTapsAtOnce) {
        const int count = Min(width.end - kx, kTapsAtOnce);
        Label seen[kTapsAtOnce];
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) {
          const Label* address = Advance(line, (kx + i) * p.width.dilation, sizeof(Label));
          seen[i] = p.labelled() && i < count ? __ldg(address) : label;
        }
        uint32_t matches = 0;
#pragma unroll
        for (int i = 0; i < kTapsAtOnce; ++i) matches |= uint32_t{seen[i] == label} << i;
        f(first_tap + kx, matches & (1u << count) - 1);
      }
    }
  }
}

// Goes down kColumns columns of the window at once. Those past its edge repeat the last and are
// left out of the total, so that the loop has no conditions.
template <typename Label, int kColumns>
__device__ __forceinline__ int CountTaps(const Problem& p, const Gather& g, const OutputPixel& at) {
  const InsideTaps depth(p.depth, at.z), height(p.height, at.y), width(p.width, at.x);
  if (!p.labelled()) return depth.size() * height.size() * width.size();
  const Label label = at.Label(p, g);
  if (IsPad(p, label)) return 0;
  const Label* labels =
      static_cast<const Label*>(g.src.labels) + g.src.first_label(at.set, at.image);
  int total = 0;
  for (int kx = width.begin; kx < width.end; kx += kColumns) {
    const Label* columns[kColumns];
    int counts[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      columns[i] = KeepInRegisters(labels + width.Source(Min(kx + i, width.end - 1)));
    }
    for (int kz = depth.begin; kz < depth.end; ++kz) {
#pragma unroll 2
      for (int ky = height.begin; ky < height.end; ++ky) {
        const int row = (depth.Source(kz) * p.height.in + height.Source(ky)) * p.width.in;
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (__ldg(Advance(columns[i], row, sizeof(Label))) == label) ++counts[i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) total += kx + i < width.end ? counts[i] : 0;
  }
  return total;
}

template <typename Label, int kColumns>
__global__ void __launch_bounds__(kThreads)
    CountKernel(Problem p, Gather g, OutputGrid grid, float* factors) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= grid.pixels) return;
  const int count = CountTaps<Label, kColumns>(p, g, OutputPixel(grid, index));
  factors[index] = count > 0 ? static_cast<float>(p.taps()) / count : 0;
}

template <typename Label>
__global__ void __launch_bounds__(kThreads)
    BitsKernel(Problem p, Gather g, OutputGrid grid, uint32_t* bits) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= grid.pixels) return;
  const OutputPixel at(grid, index);
  const int words = KeptWeights::Words(p);
  const int64_t set_pixels = p.images * p.out_pixels();
  uint32_t* first = bits + int64_t{at.set} * (words - 1) * set_pixels + index;
  uint64_t pending = 0;  // the next two words
  int written = 0;
  const auto write_up_to = [&](int count) {
    for (; written < count; pending >>= 32) first[written++ * set_pixels] = pending;
  };
  ForEachTap<Label>(p, g, at, [&](int tap, uint32_t counting) {
    write_up_to(tap / 32);
    pending |= uint64_t{counting} << tap % 32;
  });
  write_up_to(words);
}

// The weights are rounded as for the products, so that a constant input stays constant.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumWeightsKernel(Problem p, const T* kernel, float* sums, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  int64_t tap = index;
  const int channel = DivMod(tap, p.out_channels());
  const T* weights = kernel + tap * p.in_per_group * p.out_channels() + channel;
  float sum = 0;
#pragma unroll 16
  for (int in = 0; in < p.in_per_group; ++in) {
    const float weight = weights[int64_t{in} * p.out_channels()];
    sum += p.tf32 ? __uint_as_float(RoundToTf32(__float_as_uint(weight))) : weight;
  }
  sums[index] = sum;
}

// Each lane looks at a pixel, and the whole warp then writes the channels of the empty ones.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    FillEmptyKernel(Problem p, Buffers b, Gather g, OutputGrid grid) {
  const int own = blockIdx.x * kThreads + threadIdx.x, lane = threadIdx.x % 32;
  const bool is_empty = own < grid.pixels && static_cast<const float*>(b.factors)[own] == 0 &&
                        !IsPad(p, OutputPixel(grid, own).Label(p, g));
  for (uint32_t lanes = __ballot_sync(kAllLanes, is_empty); lanes != 0; lanes &= lanes - 1) {
    const int index = own - lane + __ffs(lanes) - 1;
    const OutputPixel at(grid, index);
    const float* empty_values = static_cast<const float*>(b.empty_value) +
                                p.steps.empty_value(at.set, at.image) * p.out_channels();
    T* results = static_cast<T*>(b.y) + int64_t{index} * p.out_channels();
    for (int c = lane; c < p.out_channels(); c += 32) {
      results[c] = FinishElement<T>(p, b, at.set, at.image, at.InImage(p), c, empty_values[c]);
    }
  }
}

}  // namespace

cudaError_t LaunchCountFactors(const Problem& p, const Buffers& b, cudaStream_t stream) {
  const OutputGrid grid(p);
  return WithConstant<3, 5, 7>(std::clamp(p.width.taps | 1, 3, 7), [&](auto columns) {
    return Enqueue(p.labels == LabelType::kInt64 ? CountKernel<int64_t, columns.value>
                                                 : CountKernel<int32_t, columns.value>,
                   CeilDiv(grid.pixels, kThreads), kThreads, 0, stream, p, Gather(p, b, false),
                   grid, static_cast<float*>(b.factors));
  });
}

cudaError_t LaunchFillEmpty(const Problem& p, const Buffers& b, cudaStream_t stream) {
  const OutputGrid grid(p);
  return WithTunedType(p.type, [&](auto zero) {
    return Enqueue(FillEmptyKernel<decltype(zero)>, CeilDiv(grid.pixels, kThreads), kThreads, 0,
                   stream, p, b, Gather(p, b, false), grid);
  });
}

cudaError_t LaunchKeptBits(const Problem& p, const Buffers& b, uint32_t* bits,
                           cudaStream_t stream) {
  const OutputGrid grid(p);
  return Enqueue(p.labels == LabelType::kInt64 ? BitsKernel<int64_t> : BitsKernel<int32_t>,
                 CeilDiv(grid.pixels, kThreads), kThreads, 0, stream, p, Gather(p, b, false), grid,
                 bits);
}

cudaError_t LaunchKeptWeights(const Problem& p, const Buffers& b, void* scratch,
                              cudaStream_t stream, KeptWeights& kept) {
  kept.bits = static_cast<uint32_t*>(scratch);
  kept.weights = reinterpret_cast<float*>(static_cast<char*>(scratch) + KeptWeights::BitBytes(p));
  RR_RETURN_IF_ERROR(LaunchKeptBits(p, b, kept.bits, stream));
  const int64_t count = KeptWeights::WeightCount(p);
  return WithTunedType(p.type, [&](auto zero) {
    using T = decltype(zero);
    return Enqueue(SumWeightsKernel<T>, CeilDiv(count, kThreads), kThreads, 0, stream, p,
                   static_cast<const T*>(b.kernel), kept.weights, count);
  });
}

}  // namespace rrconv
