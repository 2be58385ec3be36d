// Fills the strip family's table. All of the family's label and padding logic is here.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/strip/weights.cuh"

namespace rrconv::strip {
namespace {

constexpr int kWarps = 4, kMostPerWarp = 5;
constexpr int kRowsAtOnce = 8;

// A tap and the source position that it connects to a given destination.
struct Link {
  int tap, src;
  bool exists;
};

// Forward, the link through `tap`. Transposed, the highest tap that reaches `dst` from some
// output, be it outside the image, if that tap is among the `candidates` from `tap` down.
__device__ __forceinline__ Link Connect(const Axis& axis, bool transposed, int dst, int tap,
                                        int candidates) {
  if (!transposed) return {tap, dst * axis.stride + tap * axis.dilation - axis.pad, true};
  for (; candidates > 0 && tap >= 0; --candidates, --tap) {
    const int scaled = dst + axis.pad - tap * axis.dilation;
    if (axis.stride == 1) return {tap, scaled, true};
    if (scaled % axis.stride == 0) return {tap, scaled / axis.stride, true};
  }
  return {0, 0, false};
}

// The integers of [begin, end).
struct Range {
  int begin, end;

  // Those i for which `first + i * step` lies in [0, size).
  __device__ __forceinline__ Range Inside(int first, int step, int size) const {
    if (step < 0) first = size - 1 - first, step = -step;
    if (first >= size) return {0, 0};
    uint32_t before = max(-first, 0), last = uint32_t(size - 1) - first;
    if (step > 1) before = (before + step - 1) / step, last /= step;
    const int new_end = min(uint32_t(end), last + 1);
    return {min(max(begin, int(before)), new_end), new_end};
  }

  __device__ __forceinline__ uint32_t Bits() const { return (1u << end) - (1u << begin); }
};

// What an entry's geometry leaves for its labels to decide.
struct alignas(16) Geometry {
  int64_t dst_label, src_label;  // the indices for pixel 0, and for column 0 in the first row
  uint16_t row_begin, row_end;   // the rows inside both the window and the image
  uint32_t columns;              // a bit for each that exists, and likewise
  uint32_t taps, pixels;
};

// Sets the entry's offsets. A strip that is not this family's gets an empty geometry.
__device__ __forceinline__ Geometry FindGeometry(const Plan& plan, const Pass& pass, int index,
                                                 Entry& entry) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const bool transposed = plan.g.transposed;
  const ChunkPosition chunk = LocateChunk(plan, plan.chunks.DivMod(index));
  const StripPosition at = Locate(plan, pass, index);
  if (!plan.leftovers.Include(at.set * p.images + at.image, at.y, at.x)) return {};

  // Transposed, taps run backwards from the end of the window.
  const Link z = Connect(p.depth, transposed, at.z, chunk.z, 1);
  const Link y =
      Connect(p.height, transposed, at.y, transposed ? p.height.taps - 1 : 0, -plan.row_tap_step);
  const int first_tap = chunk.x + (transposed ? p.width.taps - 1 : 0);
  const Link x = Connect(p.width, transposed, at.x, first_tap, -plan.across.tap);
  const Range rows = Range{0, plan.rows}
                         .Inside(y.tap, plan.row_tap_step, p.height.taps)
                         .Inside(y.src, plan.row_src_step, src.height);
  const bool reaches =
      z.exists && y.exists && x.exists && InRange(z.src, src.depth) && rows.begin < rows.end;
  const int dst_pixel = (at.z * dst.height + at.y) * dst.width + at.x;
  const int64_t src_pixel = (int64_t{z.src} * src.height + y.src) * src.width + x.src;

  entry.src = (src.first_value(at.set, at.image) + src_pixel) * p.groups;
  entry.dst = (dst.first_value(at.set, at.image) + dst_pixel) * p.groups;
  entry.line = (z.tap * p.height.taps + y.tap) * plan.chunk_blocks * plan.line_phases + chunk.line +
               first_tap - x.tap;

  Geometry geometry;
  geometry.dst_label = dst.first_label(at.set, at.image) + dst_pixel;
  geometry.src_label = src.first_label(at.set, at.image) + src_pixel + rows.begin * plan.row_pixels;
  geometry.row_begin = rows.begin;
  geometry.row_end = rows.end;
  geometry.columns =
      reaches ? Range{0, Columns(plan.chunk_width)}.Inside(x.src, plan.across.src, src.width).Bits()
              : 0;
  geometry.taps = Range{0, plan.chunk_width}.Inside(x.tap, plan.across.tap, p.width.taps).Bits();
  geometry.pixels = Range{0, kStrip}.Inside(at.x, plan.across.dst, dst.width).Bits();
  return geometry;
}

// Neighbouring entries are a row apart. This starts loading what one reads that the last did not.
template <typename Label>
__device__ __forceinline__ void PrefetchLabels(const Plan& plan, const Geometry& geometry) {
  const auto prefetch = [](const void* labels, int64_t index) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const Label*>(labels) + index));
  };
  const int64_t last_row =
      geometry.src_label + (geometry.row_end - geometry.row_begin - 1) * plan.row_pixels;
  prefetch(plan.g.dst.labels, geometry.dst_label);
  prefetch(plan.g.src.labels, last_row + (__ffs(geometry.columns) - 1) * plan.across.src);
  prefetch(plan.g.src.labels, last_row + (31 - __clz(geometry.columns)) * plan.across.src);
}

// Reads the labels of a source column from the top. It repeats the last row, so that no load or
// store needs a condition.
template <typename Label>
class ColumnReader {
 public:
  __device__ __forceinline__ ColumnReader(const Label* first, int64_t pitch, int rows)
      : first_(KeepInRegisters(first)), pitch_(pitch), last_((rows - 1) * pitch_) {}

  __device__ __forceinline__ void Read(Label (&labels)[kRowsAtOnce]) {
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      labels[r] = __ldg(first_ + offset_);
      offset_ = min(offset_ + pitch_, last_);
    }
  }

 private:
  const Label* first_;
  uint32_t pitch_, last_, offset_ = 0;
};

template <typename Label>
__device__ __forceinline__ bool AllAre(ColumnReader<Label> column, Range rows, Label label) {
  Label differences = 0;
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += kRowsAtOnce) {
    Label seen[kRowsAtOnce];
    column.Read(seen);
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) differences |= seen[r] ^ label;
  }
  return differences == 0;
}

// Writes this lane's masks, and returns the rows from its first match to its last. `label` is that
// of the lane's pixel, and `met` has the pixels that its column meets.
template <typename Label>
__device__ __forceinline__ Range MatchRows(const Plan& plan, ColumnReader<Label> column, Range rows,
                                           Label label, uint32_t live, uint32_t met,
                                           uint16_t* masks) {
  const int lane = threadIdx.x % 32, first_pixel = FirstPixel(plan.chunk_width, lane);
  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  Range found = {plan.rows, 0};
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += kRowsAtOnce) {
    Label seen[kRowsAtOnce];
    column.Read(seen);
    uint32_t matches[kRowsAtOnce] = {}, matched = 0;
    // One round for each distinct label of the strip.
    for (uint32_t rest = live; rest != 0;) {
      const Label wanted = __shfl_sync(kAllLanes, label, 31 - __clz(rest));
      const uint32_t pixels = __ballot_sync(kAllLanes, label == wanted);
      const uint32_t mask = Spread((pixels & met) >> first_pixel);
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) matches[r] = seen[r] == wanted ? mask : matches[r];
      rest &= ~pixels;
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      uint16_t* address = Advance(masks, min(row + r, rows.end - 1), 2 * mask_pitch);
      if (lane < mask_pitch) *address = matches[r];
      matched += min(matches[r], 1u) << r;
    }
    if (matched)
      found = {min(found.begin, row + __ffs(matched) - 1),
               min(rows.end, row + 32 - __clz(matched))};
  }
  return found;
}

// A warp fills `per_warp` entries. First each lane finds the geometry of one. Then the warp
// compares the labels of each in turn, with lane i standing for pixel i and for source column i.
// The first `copiers` blocks copy the weights instead, which saves a launch.
template <typename Label>
__global__ void __launch_bounds__(32 * kWarps, 8)
    TableKernel(const __grid_constant__ Plan plan, Pass pass, int per_warp, int copiers) {
  __shared__ Geometry geometries[kWarps][kMostPerWarp];
  if (plan.leftovers.none()) return;
  if (blockIdx.x < copiers) return CopyWeights(plan, pass, blockIdx.x * 32 * kWarps + threadIdx.x);
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first = ((blockIdx.x - copiers) * kWarps + warp) * per_warp;
  const int count = min(per_warp, pass.sets * pass.strips * plan.chunks - first);
  Entry entry = {};
  if (lane < count) {
    const Geometry geometry = geometries[warp][lane] =
        FindGeometry(plan, pass, first + lane, entry);
    if (p.labelled() && geometry.columns != 0) PrefetchLabels<Label>(plan, geometry);
  }
  __syncwarp();

  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  uint16_t* masks =
      reinterpret_cast<uint16_t*>(plan.masks) + int64_t{first} * plan.mask_rows * mask_pitch + lane;
#pragma unroll 1
  for (int i = 0; i < count; ++i, masks += plan.mask_rows * mask_pitch) {
    const Geometry geometry = geometries[warp][i];
    const bool has_pixel = geometry.pixels >> lane & 1, has_column = geometry.columns >> lane & 1;
    Label label = 0;
    if (p.labelled() && has_pixel) {
      label = __ldg(static_cast<const Label*>(plan.g.dst.labels) + geometry.dst_label +
                    lane * plan.across.dst);
    }
    const uint32_t live = __ballot_sync(kAllLanes, has_pixel && !IsPad(p, label));
    if (lane == i) entry.live = live;
    if (geometry.columns == 0) continue;

    // The pixels that this lane's column meets through some tap: pixel t does through tap lane - t.
    const uint32_t met = has_column ? __brev(geometry.taps) >> (31 - lane) & live : 0;
    const int column_index = has_column ? lane : 31 - __clz(geometry.columns);
    Range rows = {geometry.row_begin, geometry.row_end};
    const ColumnReader<Label> column(static_cast<const Label*>(plan.g.src.labels) +
                                         geometry.src_label + column_index * plan.across.src,
                                     plan.row_pixels, rows.end - rows.begin);
    bool whole = geometry.columns == Range{0, Columns(plan.chunk_width)}.Bits() &&
                 geometry.taps == Range{0, plan.chunk_width}.Bits() &&
                 live == Range{0, kStrip}.Bits();
    if (p.labelled() && whole) {
      const Label only = __shfl_sync(kAllLanes, label, 0);
      whole = __all_sync(kAllLanes, !has_pixel || label == only) &&
              __all_sync(kAllLanes, AllAre(column, rows, only));
    }
    uint32_t columns;
    if (p.labelled() && !whole) {
      rows = MatchRows(plan, column, rows, label, live, met, masks);
      columns = __ballot_sync(kAllLanes, rows.begin < rows.end);
      rows = {__reduce_min_sync(kAllLanes, rows.begin), __reduce_max_sync(kAllLanes, rows.end)};
    } else {
      if (lane < mask_pitch) *masks = Spread(met >> FirstPixel(plan.chunk_width, lane));
      columns = __ballot_sync(kAllLanes, met) | (whole ? Entry::kWhole : 0);
    }
    if (lane == i) entry.columns = columns, entry.rows = rows.begin | uint32_t(rows.end) << 16;
  }
  if (lane < count) plan.entries[first + lane] = entry;
}

}  // namespace

cudaError_t LaunchTable(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  // With more entries a warp, more lanes find geometries at once. With fewer, there are more warps
  // to fill the GPU.
  const int64_t entries = int64_t{pass.sets} * pass.strips * plan.chunks;
  const int per_warp = std::min<int64_t>(CeilDiv(entries, plan.multiprocessors * 32), kMostPerWarp);
  const int copiers = CeilDiv(pass.sets * plan.weights_per_set, 32 * kWarps);
  return Enqueue(plan.p.labels == LabelType::kInt64 ? TableKernel<int64_t> : TableKernel<int32_t>,
                 copiers + CeilDiv(entries, kWarps * per_warp), 32 * kWarps, 0, stream, plan, pass,
                 per_warp, copiers);
}

}  // namespace rrconv::strip
