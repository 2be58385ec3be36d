#include "cpu/taps.h"

#include <cstdlib>
#include <numeric>

namespace rrconv::cpu {
namespace {

// Evenly spaced taps or destinations along an axis, and their evenly spaced sources.
struct Run {
  int64_t count, first, step, source, source_step;
};

// The t in [begin, end) for which (base + t * slope) / divisor is one of the axis's sources.
[[gnu::always_inline]] inline Run Solve(const AxisMap& axis, int64_t base, int64_t slope,
                                        int64_t begin, int64_t end) {
  const int64_t top = int64_t{axis.sources - 1} * axis.divisor, rate = std::abs(slope);
  const auto steps_past = [&](int64_t excess) {
    return excess <= 0 ? 0 : rate == 1 ? excess : CeilDiv(excess, rate);
  };
  const int64_t first = base + begin * slope, last = base + (end - 1) * slope;
  begin += steps_past(slope > 0 ? -first : first - top);
  end -= steps_past(slope > 0 ? last - top : -last);
  if (axis.divisor == 1) return {end - begin, begin, 1, base + begin * slope, slope};

  while (begin < end && (base + begin * slope) % axis.divisor != 0) ++begin;
  if (begin >= end) return {};
  const int64_t step = axis.divisor / std::gcd(rate, axis.divisor);
  return {CeilDiv(end - begin, step), begin, step, (base + begin * slope) / axis.divisor,
          slope * step / axis.divisor};
}

[[gnu::always_inline]] inline Run TapsOf(const AxisMap& axis, int64_t destination) {
  return Solve(axis, destination * axis.step + axis.offset, axis.tap_step, 0, axis.taps);
}

[[gnu::always_inline]] inline Run ReachOf(const AxisMap& axis, int64_t tap, int begin, int size) {
  return Solve(axis, tap * axis.tap_step + axis.offset, axis.step, begin, begin + size);
}

// Stands in for an array of labels that are all equal.
struct NoLabels {
  int operator[](int64_t) const { return 0; }
};

}  // namespace

AxisMap::AxisMap(const Axis& axis, bool transposed)
    : destinations(transposed ? axis.in : axis.out),
      taps(axis.taps),
      sources(transposed ? axis.out : axis.in),
      step(transposed ? 1 : axis.stride),
      tap_step(transposed ? -axis.dilation : axis.dilation),
      offset(transposed ? axis.pad : -axis.pad),
      divisor(transposed ? axis.stride : 1) {}

template <typename F>
void PixelTile::WithLabels(F f) const {
  switch (label_type_) {
    case LabelType::kNone:
      return f(NoLabels(), NoLabels());
    case LabelType::kInt32:
      return f(static_cast<const int32_t*>(source_labels_), static_cast<const int32_t*>(labels_));
    case LabelType::kInt64:
      return f(static_cast<const int64_t*>(source_labels_), static_cast<const int64_t*>(labels_));
  }
}

PixelTile::PixelTile(const Pass& pass, int set, int image, int64_t index)
    : depth_(pass.problem.depth, pass.transposed),
      height_(pass.problem.height, pass.transposed),
      width_(pass.problem.width, pass.transposed),
      first_(index * pass.tile_pixels),
      size_(std::min<int64_t>(pass.tile_pixels, pass.pixels() - first_)),
      label_type_(pass.problem.labels) {
  const Problem& p = pass.problem;
  if (p.labelled()) {
    const int64_t bytes = label_type_ == LabelType::kInt32 ? 4 : 8;
    const char* ins = static_cast<const char*>(pass.buffers.regions) +
                      p.steps.regions(set, image) * p.in_pixels() * bytes;
    const char* outs = static_cast<const char*>(pass.buffers.out_regions) +
                       p.steps.out_regions(set, image) * p.out_pixels() * bytes;
    source_labels_ = pass.transposed ? outs : ins;
    labels_ = (pass.transposed ? ins : outs) + first_ * bytes;
  }
  WithLabels([&](auto, auto labels) {
    for (int i = 0; i < size_; ++i) live_[i] = !p.has_pad_label || labels[i] != p.pad_label;
  });

  int64_t rest = first_;
  int x = DivMod(rest, width_.destinations), y = DivMod(rest, height_.destinations), z = rest;
  for (int i = 0; i < size_; ++i) {
    if (live_[i]) {
      if (i == 0 || x == 0 || !live_[i - 1]) strips_[strip_count_++] = {i, 0, z, y, x};
      ++strips_[strip_count_ - 1].size;
    }
    if (++x < width_.destinations) continue;
    x = 0;
    if (++y < height_.destinations) continue;
    y = 0;
    ++z;
  }
}

int TapsByPixel::Fill(const PixelTile& tile, int begin) {
  const AxisMap depth = tile.depth_, height = tile.height_, width = tile.width_;
  const int taps = depth.taps * height.taps * width.taps;
  int end = begin;
  starts_[begin] = 0;
  tile.WithLabels([&](auto source_labels, auto labels) {
    int64_t used = 0;
    for (int s = 0; s < tile.strip_count_; ++s) {
      const PixelTile::Strip strip = tile.strips_[s];
      while (end < strip.pixel) starts_[++end] = used;
      const Run zs = TapsOf(depth, strip.z), ys = TapsOf(height, strip.y);
      for (; end < strip.pixel + strip.size; starts_[++end] = used) {
        if (used + taps > kMostListedTaps) return;
        const Run xs = TapsOf(width, strip.x + end - strip.pixel);
        const auto label = labels[end];
        for (int64_t z = 0; z < zs.count; ++z) {
          for (int64_t y = 0; y < ys.count; ++y) {
            const int64_t tap_row = (zs.first + z * zs.step) * height.taps + ys.first + y * ys.step;
            const int64_t row =
                (zs.source + z * zs.source_step) * height.sources + ys.source + y * ys.source_step;
            int64_t tap = tap_row * width.taps + xs.first, source = row * width.sources + xs.source;
            for (int64_t x = 0; x < xs.count; ++x, tap += xs.step, source += xs.source_step) {
              // Written either way, because a branch on noisy labels cannot be predicted.
              links_[used] = {static_cast<int>(tap), static_cast<int>(source)};
              used += source_labels[source] == label;
            }
          }
        }
      }
    }
    while (end < tile.size_) starts_[++end] = used;
  });
  return end;
}

void PixelsByTap::Fill(const PixelTile& tile, int begin, int end) {
  const AxisMap depth = tile.depth_, height = tile.height_, width = tile.width_;
  begin_ = begin;
  starts_[0] = 0;
  tile.WithLabels([&](auto source_labels, auto labels) {
    int64_t used = 0;
    for (int tap = begin; tap < end; starts_[++tap - begin] = used) {
      int64_t z = tap;
      const int x = DivMod(z, width.taps), y = DivMod(z, height.taps);
      for (int s = 0; s < tile.strip_count_; ++s) {
        const PixelTile::Strip strip = tile.strips_[s];
        const Run zs = ReachOf(depth, z, strip.z, 1), ys = ReachOf(height, y, strip.y, 1);
        if (zs.count <= 0 || ys.count <= 0) continue;
        const Run xs = ReachOf(width, x, strip.x, strip.size);
        int64_t pixel = strip.pixel + xs.first - strip.x;
        int64_t source = (zs.source * height.sources + ys.source) * width.sources + xs.source;
        for (int64_t i = 0; i < xs.count; ++i, pixel += xs.step, source += xs.source_step) {
          links_[used] = {static_cast<int>(pixel), static_cast<int>(source)};
          used += source_labels[source] == labels[pixel];
        }
      }
    }
  });
}

}  // namespace rrconv::cpu
