// The general family: every problem, one result element per thread, 64-bit indices throughout.
// It needs no scratch memory, so it can stand in for any other family.
#include "cuda/common/activation.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/reduce.h"
#include "cuda/common/vector.cuh"
#include "cuda/family.h"

namespace rrconv {
namespace {

constexpr int kThreads = 128;

__device__ __forceinline__ int Peel(int64_t& index, int size) {
  const int64_t quotient = index / size;
  const int remainder = static_cast<int>(index - quotient * size);
  index = quotient;
  return remainder;
}

// The source position that `tap` connects to position `dst`, or -1 if there is none.
template <bool kTransposed>
__device__ __forceinline__ int Source(const Axis& axis, int dst, int tap) {
  if constexpr (kTransposed) {
    const int scaled = dst + axis.pad - tap * axis.dilation;
    const int out = axis.stride == 1 ? scaled : scaled / axis.stride;
    return InRange(out, axis.out) && out * axis.stride == scaled ? out : -1;
  } else {
    const int in = dst * axis.stride + tap * axis.dilation - axis.pad;
    return InRange(in, axis.in) ? in : -1;
  }
}

template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kThreads) GatherKernel(Problem p, Buffers b, Gather g) {
  using A = Accumulator<T>;
  const int src_per_group = kTransposed ? p.out_per_group : p.in_per_group;
  const int dst_per_group = kTransposed ? p.in_per_group : p.out_per_group;
  const int src_channels = p.groups * src_per_group, dst_channels = p.groups * dst_per_group;

  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t rest = element;
  const int channel = Peel(rest, dst_channels);
  const int x = Peel(rest, g.dst.width), y = Peel(rest, g.dst.height), z = Peel(rest, g.dst.depth);
  const int image = Peel(rest, p.images);
  if (rest >= p.sets) return;
  const int set = static_cast<int>(rest), group = channel / dst_per_group;
  const int64_t pixel = (int64_t{z} * g.dst.height + y) * g.dst.width + x;
  T& result = static_cast<T*>(g.result)[element];

  int64_t label = 0;
  if (p.labelled())
    label = LoadLabel(p.labels, g.dst.labels, g.dst.first_label(set, image) + pixel);
  if (IsPad(p, label)) {
    result = static_cast<T>(A(0));
    return;
  }

  const T* src = static_cast<const T*>(g.src.values) +
                 g.src.first_value(set, image) * src_channels + group * src_per_group;
  const int64_t first_label = g.src.first_label(set, image);
  const int64_t first_weight =
      kTransposed ? int64_t{channel % dst_per_group} * src_channels + group * src_per_group
                  : channel;
  const T* kernel =
      static_cast<const T*>(b.kernel) + p.steps.kernel(set, 0) * p.kernel_size() + first_weight;
  const int64_t weight_step = kTransposed ? 1 : dst_channels;

  A sum = 0;
  for (int kz = 0; kz < p.depth.taps; ++kz) {
    const int sz = Source<kTransposed>(p.depth, z, kz);
    for (int ky = 0; sz >= 0 && ky < p.height.taps; ++ky) {
      const int sy = Source<kTransposed>(p.height, y, ky);
      for (int kx = 0; sy >= 0 && kx < p.width.taps; ++kx) {
        const int sx = Source<kTransposed>(p.width, x, kx);
        if (sx < 0) continue;
        const int64_t from = (int64_t{sz} * g.src.height + sy) * g.src.width + sx;
        if (p.labelled() && LoadLabel(p.labels, g.src.labels, first_label + from) != label)
          continue;
        const int64_t tap = (int64_t{kz} * p.height.taps + ky) * p.width.taps + kx;
        const T* values = src + from * src_channels;
        const T* weights = kernel + tap * p.in_per_group * p.out_channels();
        for (int c = 0; c < src_per_group; ++c) sum += A(values[c]) * A(weights[c * weight_step]);
      }
    }
  }
  if (p.has_bias) {
    sum += A(static_cast<const T*>(b.bias)[p.steps.bias(set, image) * dst_channels + channel]);
  }
  if (p.has_residual) {
    const int64_t at = p.steps.residual(set, image) * g.dst.pixels() + pixel;
    sum += A(static_cast<const T*>(b.residual)[at * dst_channels + channel]);
  }
  Activate<1>(p.activation, &sum);
  result = static_cast<T>(sum);
}

// A thread sums one weight's gradient over one of `splits` runs of its set's output pixels.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    KernelGradKernel(Problem p, Buffers b, Gather g, int splits) {
  using A = Accumulator<T>;
  const int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t rest = element;
  const int out_channel = Peel(rest, p.out_channels());
  const int in_channel =
      out_channel / p.out_per_group * p.in_per_group + Peel(rest, p.in_per_group);
  const int kx = Peel(rest, p.width.taps), ky = Peel(rest, p.height.taps);
  const int kz = Peel(rest, p.depth.taps), split = Peel(rest, splits);
  if (rest >= p.sets) return;
  const int set = static_cast<int>(rest);

  const int64_t pixels = p.images * g.dst.pixels(), run = CeilDiv(pixels, splits);
  const int64_t end = min(pixels, (split + 1) * run);
  A sum = 0;
  for (int64_t next = split * run; next < end;) {
    rest = next;
    const int first = Peel(rest, g.dst.width);
    const int y = Peel(rest, g.dst.height), z = Peel(rest, g.dst.depth);
    const int image = static_cast<int>(rest);
    const int last = static_cast<int>(min(int64_t{g.dst.width}, first + end - next));
    next += last - first;
    const int sz = Source<false>(p.depth, z, kz), sy = Source<false>(p.height, y, ky);
    if (sz < 0 || sy < 0) continue;

    const int64_t src_row = (int64_t{sz} * g.src.height + sy) * g.src.width;
    const int64_t dst_row = (int64_t{z} * g.dst.height + y) * g.dst.width;
    A row_sum = 0;  // two levels of sums keep rounding errors small over long runs
    for (int x = first; x < last; ++x) {
      const int sx = Source<false>(p.width, x, kx);
      if (sx < 0) continue;
      const int64_t from = src_row + sx, to = dst_row + x;
      if (p.labelled()) {
        const int64_t label = LoadLabel(p.labels, g.dst.labels, g.dst.first_label(set, image) + to);
        if (IsPad(p, label) ||
            label != LoadLabel(p.labels, g.src.labels, g.src.first_label(set, image) + from)) {
          continue;
        }
      }
      const int64_t in = (g.src.first_value(set, image) + from) * p.in_channels() + in_channel;
      const int64_t out = (g.dst.first_value(set, image) + to) * p.out_channels() + out_channel;
      row_sum += A(static_cast<const T*>(b.x)[in]) * A(static_cast<const T*>(b.dy)[out]);
    }
    sum += row_sum;
  }
  if (splits == 1) {
    static_cast<T*>(b.dkernel)[element] = static_cast<T>(sum);
  } else {
    static_cast<A*>(b.scratch)[element] = sum;
  }
}

int64_t BytesPerSplit(const Problem& p) {
  return p.sets * p.kernel_size() * std::max(SizeOf(p.type), sizeof(float));
}

int Splits(const Problem& p) {
  constexpr int kShortestRun = 16;
  const int64_t budget = std::min<size_t>(p.scratch_limit, kPartialSumBytes);
  const int64_t splits =
      std::min({CeilDiv(4 * kThreadsToFillDevice, p.sets * p.kernel_size()),
                p.images * p.out_pixels() / kShortestRun, budget / BytesPerSplit(p)});
  return static_cast<int>(std::max<int64_t>(splits, 1));
}

const char* Refusal(const Problem& p) {
  return p.direction == Direction::kBackward ? "has no fused backward pass" : nullptr;
}

size_t ScratchBytes(const Problem& p) {
  return p.direction == Direction::kKernelGrad && Splits(p) > 1 ? Splits(p) * BytesPerSplit(p) : 0;
}

cudaError_t Launch(const Problem& p, const Buffers& b, cudaStream_t stream) {
  const Gather g(p, b, p.direction == Direction::kInputGrad);
  return WithAnyType(p.type, [&](auto zero) {
    using T = decltype(zero);
    if (p.direction != Direction::kKernelGrad) {
      const int channels = g.transposed ? p.in_channels() : p.out_channels();
      return Enqueue(g.transposed ? GatherKernel<T, true> : GatherKernel<T, false>,
                     CeilDiv(p.batch() * g.dst.pixels() * channels, kThreads), kThreads, 0, stream,
                     p, b, g);
    }
    const int splits = Splits(p);
    const int64_t blocks = CeilDiv(p.sets * p.kernel_size() * splits, kThreads);
    RR_RETURN_IF_ERROR(Enqueue(KernelGradKernel<T>, blocks, kThreads, 0, stream, p, b, g, splits));
    if (splits == 1) return cudaSuccess;
    return ReducePartials({p.type, b.scratch, p.sets, splits, p.kernel_size()}, b.dkernel, nullptr,
                          stream);
  });
}

}  // namespace

extern const Family kGeneralFamily = {"general", Refusal, ScratchBytes, Launch};

}  // namespace rrconv
