#include "cuda/grouped/gemm/tiling.h"

#include <numeric>
#include <optional>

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
  uint32_t pitch = 1;
  for (int i = 2; i >= 0; pitch *= maps[i--].src_size) {
    const Runs runs(maps[i], patch[i], chunk[i]);
    TiledAxis& axis = t.axes[i];
    t.image_maps[i] = maps[i];
    axis = {maps[i],
            patch[i],
            CeilDiv(maps[i].count, patch[i]),
            chunk[i],
            CeilDiv(maps[i].taps, chunk[i]),
            runs.extent,
            runs.phases * runs.extent,
            bytes};
    for (int tap = t.chunk_taps; tap < t.chunk_taps * chunk[i]; ++tap) {
      const int along = tap / t.chunk_taps, inner = tap % t.chunk_taps;
      t.tap_offsets[tap] = t.tap_offsets[inner] + runs.Slot(along) * bytes;
      t.tap_pixels[tap] = t.tap_pixels[inner] + pitch * along * maps[i].dilation;
      for (int j = 2; j > i; --j) t.first_taps[j] |= (t.first_taps[j] >> inner & 1) << tap;
    }
    t.tap_shifts[i] = t.chunk_taps;
    t.first_taps[i] = (1u << t.chunk_taps) - 1;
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

// Each tap must then be the same distance away in memory for all pixels of a set.
bool CanBeFlat(const Problem& p, const AxisMaps& maps) {
  const auto keeps_grid = [](const AxisMap& map) {
    return map.stride == 1 && map.step == 1 && map.dst_size == map.src_size &&
           std::max(std::abs(map.origin), (map.taps - 1) * map.dilation) <= 2 * map.src_size;
  };
  const bool reads_x = p.direction != Direction::kInputGrad;
  const bool reads_dy = p.direction != Direction::kForward;
  const bool shares_values = (reads_x && !p.steps.x.per_image) ||
                             (reads_dy && !p.steps.dy.per_image) ||
                             (p.has_residual && !p.steps.residual.per_image);
  return p.labelled() && (p.images == 1 || !shares_values) &&
         p.images * p.out_pixels() <= 1 << 26 && std::all_of(maps.begin(), maps.end(), keeps_grid);
}

// With one patch in a tile. Null if its box would have over `most_slots`.
std::optional<Tiling> LayFlat(const AxisMaps& maps, int rows, const Extents& chunk, int images,
                              const VectorLayout& vectors, int most_slots) {
  Tiling t = Lay(maps, {1, 1, 1}, chunk, images, vectors);
  const int pixels = t.set_patches;
  int origin = 0, span = 0;
  for (int i = 2, pitch = 1, taps = 1; i >= 0; pitch *= maps[i].count, taps *= chunk[i--]) {
    const AxisMap& map = maps[i];
    const int distance = map.taps > 1 ? map.dilation * pitch : 0;
    origin += map.origin * pitch;
    span += (chunk[i] - 1) * distance;
    if (rows + span > most_slots) return {};
    for (int tap = taps; tap < taps * chunk[i]; ++tap) {
      t.tap_offsets[tap] = t.tap_offsets[tap % taps] + tap / taps * distance * vectors.pitch;
    }
    TiledAxis& axis = t.axes[i];
    axis.map = {1, 0, 1, 1, 0, 1, distance, 1, map.taps, map.first_tap, map.tap_step};
    axis.patches = axis.extent = axis.box = 1;
  }
  TiledAxis& line = t.axes[2];
  line.map.count = line.map.dst_size = line.map.src_size = pixels;
  line.map.origin = origin;
  line.patch = t.patch_rows = std::min(rows, pixels);
  line.patches = t.set_patches = CeilDiv(pixels, line.patch);
  line.extent = line.box = t.patch_slots = line.patch + span;
  t.patch_bytes = t.patch_slots * vectors.pitch;
  t.tile_patches = 1;
  t.flat = true;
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

bool DropUnreachedPhases(std::vector<AxisMaps>& launches) {
  std::vector<AxisMaps> reached;
  for (const AxisMaps& maps : launches) {
    if (maps[0].src_size && maps[1].src_size && maps[2].src_size) reached.push_back(maps);
  }
  if (reached.empty() || reached.size() == launches.size()) return false;
  launches = reached;
  return true;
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
        t.sorts = p.has_pad_label;
        if (t.tile_patches > 0) tilings.push_back(t);
      }
    }
  }
  if (!CanBeFlat(p, maps)) return tilings;
  const int most_slots = limits.bytes / (limits.copies * vectors.pitch + limits.entry_bytes);
  if (const auto flat = LayFlat(maps, limits.rows, chunk, p.images, vectors, most_slots)) {
    tilings.push_back(*flat);
    tilings.back().sorts = p.has_pad_label;
  }
  return tilings;
}

double MaskOverhead(const Problem& p, const Tiling& tiling) {
  if (!p.has_pad_label) return 1;
  // The chance to touch a live area grows with each side of the patch. A flat one spans whole lines
  // before it grows along the next axis.
  int rank = 0, rows = tiling.patch_rows;
  for (const AxisMap& map : tiling.image_maps) rank += map.count > 1;
  const double live_side = rank > 1 ? 128 : 4096;
  double factor = 1 + 0.125 / rows;  // each patch is sorted
  for (int i = 2; i >= 0; --i) {
    const int side =
        tiling.flat ? Min(rows, tiling.image_maps[i].count) : int{tiling.axes[i].patch};
    rows = CeilDiv(rows, side);
    factor *= 1 + side / live_side;
  }
  return factor;
}

GroupMerge MergeGroups(const Problem& p, bool transposed, int src_multiple, int dst_multiple) {
  const int src = transposed ? p.out_per_group : p.in_per_group;
  const int dst = transposed ? p.in_per_group : p.out_per_group;
  const int vector = kVectorBytes / SizeOf(p.type);
  GroupMerge best = {};
  double least = 0;
  for (int merged = 1; merged <= std::min(p.groups, 16); ++merged) {
    const GroupMerge b = {static_cast<int>(CeilDiv(p.groups, merged)), merged * src, merged * dst};
    const double cost = static_cast<double>(b.supergroups) * RoundUp(b.src, src_multiple) *
                        RoundUp(b.dst, dst_multiple) * (b.src % vector ? 1.5 : 1) *
                        (b.dst % dst_multiple ? 1.5 : 1);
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
