#include "cuda/grouped/gemm/tiling.h"

#include <numeric>

namespace rrconv::gemm {
namespace {

// A pooled walk covers whole pooling strides, from the start of the pooling's padding. A backward
// pass goes on past the last window, since it writes all of dz.
Walk ForwardWalk(const Problem& p, const Axis& axis, const Axis& pool) {
  const int cells =
      p.pooled() && !p.has_output ? pool.out : CeilDiv(axis.out + pool.pad, pool.stride);
  const int origin = -pool.pad * axis.stride - axis.pad;
  return {cells * pool.stride, -pool.pad, 1,         axis.out, origin, axis.stride,
          axis.dilation,       axis.in,   axis.taps, 0,        1};
}

// The input positions with this remainder. Taps run backwards, so that source positions rise.
Walk TransposedWalk(const Axis& axis, int remainder) {
  const int common = std::gcd(axis.stride, axis.dilation), period = axis.stride / common;
  const int count = CeilDiv(axis.in - remainder, axis.stride);
  // If no tap reaches these positions, one tap reads an empty source.
  Walk walk = {count, remainder, axis.stride, axis.in, 0, 1, axis.dilation / common, 0, 1, 0, 0};
  for (int tap = axis.taps - 1; tap >= std::max(axis.taps - period, 0); --tap) {
    const int scaled = remainder + axis.pad - tap * axis.dilation;
    if (scaled % axis.stride != 0) continue;
    walk.origin = scaled / axis.stride;
    walk.src_size = axis.out;
    walk.taps = tap / period + 1;
    walk.first_tap = tap;
    walk.tap_step = -period;
  }
  return walk;
}

// The smallest size that cuts `count` into as few pieces as `most` does.
int Balanced(int count, int most) { return CeilDiv(count, CeilDiv(count, most)); }

std::vector<int> PatchSizes(const Walk& walk, int multiple, int rows) {
  std::vector<int> sizes;
  for (int most = 1; most * multiple <= rows; most *= 2) {
    const int size = Balanced(walk.count / multiple, most) * multiple;
    if (sizes.empty() || size != sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

// Taps a whole number of strides apart share a run of slots, unless separate runs are shorter.
struct Runs {
  int phases, shift, extent;

  Runs(const Walk& walk, int patch, int taps) {
    const int common = std::gcd(walk.stride, walk.dilation);
    shift = walk.dilation / common;
    phases = shift >= patch ? taps : std::min(taps, walk.stride / common);
    extent = patch + (taps - 1) / phases * shift;
  }

  int Slot(int tap) const { return tap % phases * extent + tap / phases * shift; }
};

// Everything but the number of patches in a tile.
Tiling Lay(const Walks& walks, const Extents& patch, const Extents& chunk, int images,
           const Units& units) {
  Tiling t = {};
  t.set_patches = images;
  t.patch_slots = t.chunks = t.chunk_taps = 1;
  int rows = 1, bytes = units.pitch;
  for (int i = 2; i >= 0; --i) {
    const Runs runs(walks[i], patch[i], chunk[i]);
    TiledAxis& axis = t.axes[i];
    axis = {walks[i],
            patch[i],
            CeilDiv(walks[i].count, patch[i]),
            chunk[i],
            CeilDiv(walks[i].taps, chunk[i]),
            runs.extent,
            runs.phases * runs.extent,
            bytes};
    for (int tap = t.chunk_taps; tap < t.chunk_taps * chunk[i]; ++tap) {
      t.tap_offsets[tap] =
          t.tap_offsets[tap % t.chunk_taps] + runs.Slot(tap / t.chunk_taps) * bytes;
    }
    rows *= patch[i];
    t.set_patches *= axis.patches;
    t.patch_slots *= axis.box;
    t.chunks *= axis.chunks;
    t.chunk_taps *= chunk[i];
    // Eight rows are read at once. Where they can straddle a halo, padding gives them the banks
    // that they would have without it.
    const int period = units.swizzle ? 8 * units.pitch : 128;
    bytes *= axis.box;
    if (rows % 8 != 0) bytes += (rows * units.pitch - bytes) & (period - 1);
  }
  t.patch_rows = rows;
  t.patch_bytes = bytes;
  return t;
}

}  // namespace

std::vector<Walks> FindWalks(const Problem& p) {
  if (p.direction != Direction::kInputGrad) {
    return {{ForwardWalk(p, p.depth, p.pooling.depth), ForwardWalk(p, p.height, p.pooling.height),
             ForwardWalk(p, p.width, p.pooling.width)}};
  }
  std::vector<Walks> all;
  for (int z = 0; z < std::min(p.depth.stride, p.depth.in); ++z) {
    for (int y = 0; y < std::min(p.height.stride, p.height.in); ++y) {
      for (int x = 0; x < std::min(p.width.stride, p.width.in); ++x) {
        all.push_back(
            {TransposedWalk(p.depth, z), TransposedWalk(p.height, y), TransposedWalk(p.width, x)});
      }
    }
  }
  return all;
}

Extents ChunkShape(const Walks& walks, int most) {
  Extents shape;
  for (int i = 2; i >= 0; --i) {
    shape[i] = Balanced(walks[i].taps, most);
    most /= shape[i];
  }
  return shape;
}

std::vector<Extents> ChunkShapes(const Walks& walks) {
  std::vector<Extents> shapes;
  for (int most : {kMaxChunkTaps, 18, 9, 5, 1}) {
    const Extents shape = ChunkShape(walks, most);
    if (shapes.empty() || shape != shapes.back()) shapes.push_back(shape);
  }
  return shapes;
}

std::vector<Tiling> Tilings(const Problem& p, const Walks& walks, const Extents& chunk,
                            const Units& units, const TileLimits& limits) {
  std::vector<Tiling> tilings;
  for (int depth : PatchSizes(walks[0], p.pooling.depth.stride, limits.rows)) {
    for (int height : PatchSizes(walks[1], p.pooling.height.stride, limits.rows / depth)) {
      for (int width : PatchSizes(walks[2], p.pooling.width.stride, limits.rows / depth / height)) {
        Tiling t = Lay(walks, {depth, height, width}, chunk, p.images, units);
        const int bytes = limits.copies * t.patch_bytes + limits.entry_bytes * (t.patch_slots + 8);
        t.tile_patches =
            std::min({limits.rows / t.patch_rows, limits.bytes / bytes, t.set_patches});
        t.axes[0].cells = depth / p.pooling.depth.stride;
        t.axes[1].cells = height / p.pooling.height.stride;
        t.axes[2].cells = width / p.pooling.width.stride;
        if (t.tile_patches > 0) tilings.push_back(t);
      }
    }
  }
  return tilings;
}

double Coarseness(const Problem& p, const Tiling& tiling) {
  if (!p.has_pad_label) return 1;
  // The chance to touch a live area grows with each side of the patch.
  double factor = 1;
  for (const TiledAxis& axis : tiling.axes) factor *= 1 + axis.patch / 64.;
  return factor;
}

Bundling Bundle(const Problem& p, bool transposed, int src_multiple) {
  const int src = transposed ? p.out_per_group : p.in_per_group;
  const int dst = transposed ? p.in_per_group : p.out_per_group;
  const int unit = kUnitBytes / SizeOf(p.type);
  Bundling best = {};
  double least = 0;
  for (int merged = 1; merged <= std::min(p.groups, 16); ++merged) {
    const Bundling b = {static_cast<int>(CeilDiv(p.groups, merged)), merged * src, merged * dst};
    const double cost = static_cast<double>(b.bundles) * RoundUp(b.src, src_multiple) *
                        RoundUp(b.dst, 8) * (b.src % unit ? 1.5 : 1) * (b.dst % 8 ? 1.5 : 1);
    if (merged == 1 || cost < least) best = b, least = cost;
  }
  return best;
}

Units::Units(int bundles, int per_bundle, int bundle_bytes, int pixel_bytes)
    : per_slot(bundles * per_bundle),
      per_bundle(per_bundle),
      bundle_bytes(bundle_bytes),
      pixel_bytes(pixel_bytes),
      alignment(std::gcd(std::gcd(bundle_bytes, pixel_bytes), kUnitBytes)),
      slots_at_once(kThreads / per_slot),
      pitch(Pitch(per_slot)) {}

void Units::PreferSwizzle() {
  if (per_slot != 2 && per_slot != 4 && per_slot != 8) return;
  pitch = per_slot * kUnitBytes;
  swizzle = pitch - kUnitBytes;
}

}  // namespace rrconv::gemm
