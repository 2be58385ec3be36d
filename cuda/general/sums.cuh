// The general family's sums, with 64-bit indices. Only the pairs of pixels that belong in one are
// read, so NaN and infinity go exactly where they should.
#pragma once

#include "cuda/common/element.cuh"

namespace rrconv {

// The sum of products, in type A, for a destination element whose pixel has the given label.
template <typename T, typename A, bool kTransposed>
__device__ __forceinline__ A ElementSum(const Problem& p, const Buffers& b, const Gather& g,
                                        int set, int image, int z, int y, int x, int channel,
                                        int64_t label) {
  const int src_per_group = kTransposed ? p.out_per_group : p.in_per_group;
  const int dst_per_group = kTransposed ? p.in_per_group : p.out_per_group;
  const int src_channels = p.groups * src_per_group, group = channel / dst_per_group;
  const T* src = static_cast<const T*>(g.src.values) +
                 g.src.first_value(set, image) * src_channels + group * src_per_group;
  const int64_t first_label = g.src.first_label(set, image);
  const int64_t first_weight =
      kTransposed ? int64_t{channel % dst_per_group} * src_channels + group * src_per_group
                  : channel;
  const T* kernel =
      static_cast<const T*>(b.kernel) + p.steps.kernel(set, 0) * p.kernel_size() + first_weight;
  const int64_t weight_step = kTransposed ? 1 : p.out_channels();

  A sum = 0;
  for (int kz = 0; kz < p.depth.taps; ++kz) {
    const int sz = SourcePosition<kTransposed>(p.depth, z, kz);
    for (int ky = 0; sz >= 0 && ky < p.height.taps; ++ky) {
      const int sy = SourcePosition<kTransposed>(p.height, y, ky);
      for (int kx = 0; sy >= 0 && kx < p.width.taps; ++kx) {
        const int sx = SourcePosition<kTransposed>(p.width, x, kx);
        if (sx < 0) continue;
        const int64_t from = (int64_t{sz} * g.src.height + sy) * g.src.width + sx;
        if (p.labelled() && LoadLabel(p.labels, g.src.labels, first_label + from) != label)
          continue;
        const int64_t tap = (int64_t{kz} * p.height.taps + ky) * p.width.taps + kx;
        const T* values = src + from * src_channels;
        const T* weights = kernel + tap * p.in_per_group * p.out_channels();
        for (int c = 0; c < src_per_group; ++c) sum += A(values[c]) * A(weights[c * weight_step]);
        if (sum != sum) return sum;
      }
    }
  }
  return sum;
}

// An element of y, or of dx if kTransposed.
template <typename T, bool kTransposed>
__device__ T ElementValue(const Problem& p, const Buffers& b, const Gather& g, int set, int image,
                          int z, int y, int x, int channel) {
  using A = Accumulator<T>;
  const int64_t pixel = (int64_t{z} * g.dst.height + y) * g.dst.width + x;
  int64_t label = 0;
  if (p.labelled())
    label = LoadLabel(p.labels, g.dst.labels, g.dst.first_label(set, image) + pixel);
  if (IsPad(p, label)) return T(0.f);

  const A sum = ElementSum<T, A, kTransposed>(p, b, g, set, image, z, y, x, channel, label);
  return FinishElement<T>(p, b, set, image, pixel, channel, sum);
}

// The gradient of one weight, given by its flat index in a set's kernel, over the set's output
// pixels [begin, end), which are numbered (image, z, y, x). `g` is not transposed.
template <typename T>
__device__ Accumulator<T> WeightGradient(const Problem& p, const Buffers& b, const Gather& g,
                                         int set, int64_t weight, int64_t begin, int64_t end) {
  using A = Accumulator<T>;
  const int out_channel = DivMod(weight, p.out_channels());
  const int in_channel =
      out_channel / p.out_per_group * p.in_per_group + DivMod(weight, p.in_per_group);
  const int kx = DivMod(weight, p.width.taps), ky = DivMod(weight, p.height.taps);
  const int kz = static_cast<int>(weight);

  A sum = 0;
  for (int64_t next = begin; next < end && sum == sum;) {
    int64_t rest = next;
    const int first = DivMod(rest, g.dst.width);
    const int y = DivMod(rest, g.dst.height), z = DivMod(rest, g.dst.depth);
    const int image = static_cast<int>(rest);
    const int last = static_cast<int>(min(int64_t{g.dst.width}, first + end - next));
    next += last - first;
    const int sz = SourcePosition<false>(p.depth, z, kz);
    const int sy = SourcePosition<false>(p.height, y, ky);
    if (sz < 0 || sy < 0) continue;

    const int64_t src_row = (int64_t{sz} * g.src.height + sy) * g.src.width;
    const int64_t dst_row = (int64_t{z} * g.dst.height + y) * g.dst.width;
    A row_sum = 0;  // two levels of sums keep rounding errors small over long runs
    for (int x = first; x < last; ++x) {
      const int sx = SourcePosition<false>(p.width, x, kx);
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
  return sum;
}

}  // namespace rrconv
