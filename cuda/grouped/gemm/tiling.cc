#include "cuda/grouped/gemm/tiling.h"

#include <numeric>

namespace rrconv::gemm {
namespace {

// A pooled axis map covers whole pooling strides, from the start of the pooling's padding. A
// backward pass goes on past the last window, since it writes all of dz.
AxisMap ForwardMap(const Problem& p, const Axis& axis, const Axis& pool) {
  const int pool_windows =
      p.pooled() && !p.has_output ? pool.out : CeilDiv(axis.out + pool.pad, pool.stride);
  const int origin = -pool.pad * axis.stride - axis.pad;
  return {pool_windows * pool.stride,
          -pool.pad,
          1,
          axis.out,
          origin,
          axis.stride,
          axis.dilation,
          axis.in,
          axis.taps,
          0,
          1};
}

// The input positions with this remainder. Taps run backwards, so that source positions rise.
AxisMap TransposedMap(const Axis& axis, int remainder) {
  const int common = std::gcd(axis.stride, axis.dilation), period = axis.stride / common;
  const int count = CeilDiv(axis.in - remainder, axis.stride);
  // If no tap reaches these positions, one tap reads an empty source.
  AxisMap map = {count, remainder, axis.stride, axis.in, 0, 1, axis.dilation / common, 0, 1, 0, 0};
  for (int tap = axis.taps - 1; tap >= std::max(axis.taps - period, 0); --tap) {
    const int scaled = remainder + axis.pad - tap * axis.dilation;
    if (scaled % axis.stride != 0) continue;
    map.origin = scaled / axis.stride;
    map.src_size = axis.out;
    map.taps = tap / period + 1;
    map.first_tap = tap;
    map.tap_step = -period;
  }
  return map;
}

std::vector<AxisMap> TransposedMaps(Axis axis, Joining joining) {
  const int phases = std::min(axis.stride, axis.in);
  const bool joins = joining != Joining::kNone && axis.dilation == 1;
  if (joins && joining == Joining::kPaddedPhases) axis.taps = RoundUp(axis.taps, axis.stride);
  std::vector<AxisMap> maps = {TransposedMap(axis, 0)};
  if (joins && axis.taps % axis.stride == 0) {
    maps[0].stride_phases = phases;
    maps[0].wrap = axis.taps - maps[0].first_tap;
    return maps;
  }
  for (int phase = 1; phase < phases; ++phase) maps.push_back(TransposedMap(axis, phase));
  return maps;
}

// The smallest size that cuts `count` into as few pieces as `most` does.
int Balanced(int count, int most) { return CeilDiv(count, CeilDiv(count, most)); }

std::vector<int> PatchSizes(const AxisMap& map, int multiple, int rows) {
  std::vector<int> sizes;
  for (int most = 1; most * multiple <= rows; most *= 2) {
    const int size = Balanced(map.count / multiple, most) * multiple;
    if (sizes.empty() || size != sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

// Taps a whole number of strides apart share a run of slots, unless separate runs are shorter.
struct Runs {
  int phases, shift, extent;

  Runs(const AxisMap& map, int patch, int taps) {
    const int common = std::gcd(map.stride, map.dilation);
    shift = map.dilation / common;
    phases = shift >= patch ? taps : std::min(taps, map.stride / common);
    extent = patch + (taps - 1) / phases * shift;
  }

  int Slot(int tap) const { return tap % phases * extent + tap / phases * shift; }
};

// Everything but the number of patches in a tile.
Tiling Lay(const AxisMaps& maps, const Extents& patch, const Extents& chunk, int images,
           const VectorLayout& vectors) {
  Tiling t = {};
  t.set_patches = images;
  t.stride_phases = StridePhases(maps);
  t.patch_slots = t.chunks = t.chunk_taps = 1;
  int rows = 1, bytes = vectors.pitch;
  for (int i = 2; i >= 0; --i) {
    const Runs runs(maps[i], patch[i], chunk[i]);
    TiledAxis& axis = t.axes[i];
    axis = {maps[i],
            patch[i],
            CeilDiv(maps[i].count, patch[i]),
            chunk[i],
            CeilDiv(maps[i].taps, chunk[i]),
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
    // `ldmatrix` reads eight rows at once, free of bank conflicts if their slots are consecutive.
    // Where eight rows can wrap to the next line of a patch, the halo lies between them, so the
    // line is padded until the halo's size is a multiple of the banks' period.
    const int period = vectors.swizzle ? 8 * vectors.pitch : 128;
    bytes *= axis.box;
    if (rows % 8 != 0) bytes += (rows * vectors.pitch - bytes) & (period - 1);
  }
  t.patch_rows = rows;
  t.patch_bytes = bytes;
  return t;
}

}  // namespace

std::vector<AxisMaps> MapAxes(const Problem& p, Joining joining) {
  if (p.direction != Direction::kInputGrad) {
    return {{ForwardMap(p, p.depth, p.pooling.depth), ForwardMap(p, p.height, p.pooling.height),
             ForwardMap(p, p.width, p.pooling.width)}};
  }
  std::vector<AxisMaps> all;
  for (const AxisMap& z : TransposedMaps(p.depth, joining)) {
    for (const AxisMap& y : TransposedMaps(p.height, joining)) {
      for (const AxisMap& x : TransposedMaps(p.width, joining)) all.push_back({z, y, x});
    }
  }
  return all;
}

Extents ChunkShape(const AxisMaps& maps, int most) {
  Extents shape;
  for (int i = 2; i >= 0; --i) {
    shape[i] = Balanced(maps[i].taps, most);
    most /= shape[i];
  }
  return shape;
}

std::vector<Extents> ChunkShapes(const AxisMaps& maps) {
  std::vector<Extents> shapes;
  for (int most : {kMaxChunkTaps, 18, 9, 5, 1}) {
    const Extents shape = ChunkShape(maps, most);
    if (shapes.empty() || shape != shapes.back()) shapes.push_back(shape);
  }
  return shapes;
}

std::vector<Tiling> Tilings(const Problem& p, const AxisMaps& maps, const Extents& chunk,
                            const VectorLayout& vectors, const TileLimits& limits) {
  std::vector<Tiling> tilings;
  for (int depth : PatchSizes(maps[0], p.pooling.depth.stride, limits.rows)) {
    for (int height : PatchSizes(maps[1], p.pooling.height.stride, limits.rows / depth)) {
      for (int width : PatchSizes(maps[2], p.pooling.width.stride, limits.rows / depth / height)) {
        Tiling t = Lay(maps, {depth, height, width}, chunk, p.images, vectors);
        const int bytes = limits.copies * t.patch_bytes + limits.entry_bytes * (t.patch_slots + 8);
        t.tile_patches =
            std::min({limits.rows / t.patch_rows, limits.bytes / bytes, t.set_patches});
        t.axes[0].pool_windows = depth / p.pooling.depth.stride;
        t.axes[1].pool_windows = height / p.pooling.height.stride;
        t.axes[2].pool_windows = width / p.pooling.width.stride;
        if (t.tile_patches > 0) tilings.push_back(t);
      }
    }
  }
  return tilings;
}

double MaskOverhead(const Problem& p, const Tiling& tiling) {
  if (!p.has_pad_label) return 1;
  // The chance to touch a live area grows with each side of the patch.
  double factor = 1;
  for (const TiledAxis& axis : tiling.axes) factor *= 1 + axis.patch / 64.;
  return factor;
}

GroupMerge MergeGroups(const Problem& p, bool transposed, int src_multiple) {
  const int src = transposed ? p.out_per_group : p.in_per_group;
  const int dst = transposed ? p.in_per_group : p.out_per_group;
  const int vector = kVectorBytes / SizeOf(p.type);
  GroupMerge best = {};
  double least = 0;
  for (int merged = 1; merged <= std::min(p.groups, 16); ++merged) {
    const GroupMerge b = {static_cast<int>(CeilDiv(p.groups, merged)), merged * src, merged * dst};
    const double cost = static_cast<double>(b.supergroups) * RoundUp(b.src, src_multiple) *
                        RoundUp(b.dst, 8) * (b.src % vector ? 1.5 : 1) * (b.dst % 8 ? 1.5 : 1);
    if (merged == 1 || cost < least) best = b, least = cost;
  }
  return best;
}

VectorLayout::VectorLayout(int supergroups, int per_supergroup, int supergroup_bytes,
                           int pixel_bytes)
    : per_slot(supergroups * per_supergroup),
      per_supergroup(per_supergroup),
      supergroup_bytes(supergroup_bytes),
      pixel_bytes(pixel_bytes),
      alignment(std::gcd(std::gcd(supergroup_bytes, pixel_bytes), kVectorBytes)),
      slots_at_once(kThreads / per_slot),
      pitch(Pitch(per_slot)) {}

void VectorLayout::PreferSwizzle() {
  if (per_slot != 2 && per_slot != 4 && per_slot != 8) return;
  pitch = per_slot * kVectorBytes;
  swizzle = pitch - kVectorBytes;
}

}  // namespace rrconv::gemm
