// Fills the strip family's table. All of the family's label and padding logic is here.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/strip/strip.h"

namespace rrconv::strip {
namespace {

constexpr int kWarps = 4;
constexpr int kRowsAtOnce = 8;
constexpr unsigned kAllLanes = 0xffffffffu;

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

// The runs of a pass: a run is up to `length` strips, one below the other. They are numbered
// (set, column of strips, run, chunk).
struct Runs {
  int length, first;
  Divisor per_column, per_set;
};

// One source column's labels, a row apart.
template <typename Label>
struct Column {
  const Label* first;
  int64_t pitch;

  __device__ __forceinline__ bool AllAre(Label label, int begin, int end) const {
    bool all = true;
#pragma unroll 4
    for (int row = begin; row < end; ++row) all &= __ldg(first + row * pitch) == label;
    return all;
  }
};

// Writes this lane's masks for rows [begin, end), and narrows those to its first and last match.
// `label` is that of the lane's pixel, and `met` has the pixels that its column meets.
template <typename Label>
__device__ __forceinline__ void MatchRows(const Plan& plan, const Column<Label>& column,
                                          Label label, uint32_t live, uint32_t met, uint16_t* masks,
                                          int& begin, int& end) {
  const int lane = threadIdx.x % 32, first_pixel = FirstPixel(plan.chunk_width, lane);
  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  int first = plan.rows, last = 0;
  for (int row = begin; row < end; row += kRowsAtOnce) {
    Label seen[kRowsAtOnce] = {};
    uint32_t matches[kRowsAtOnce] = {};
    const Label* next = column.first + row * column.pitch;
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r, next += column.pitch) {
      if (met && r < end - row) seen[r] = __ldg(next);
    }
    // One round for each distinct label of the strip.
    for (uint32_t rest = live; rest != 0;) {
      const Label wanted = __shfl_sync(kAllLanes, label, __ffs(rest) - 1);
      const uint32_t pixels = __ballot_sync(kAllLanes, label == wanted);
      const uint32_t mask = Spread((pixels & met) >> first_pixel);
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) matches[r] = seen[r] == wanted ? mask : matches[r];
      rest &= ~pixels;
    }
    uint32_t matched = 0;
    const int stored = lane < mask_pitch ? end - row : 0;
    uint16_t* row_masks = masks + row * mask_pitch;
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      uint16_t* address = Advance(row_masks, r, 2 * mask_pitch);
      if (r < stored) *address = matches[r];
      matched |= uint32_t{matches[r] != 0} << r;
    }
    matched &= (1 << min(end - row, kRowsAtOnce)) - 1;
    if (matched) {
      first = min(first, row + __ffs(matched) - 1);
      last = row + 32 - __clz(matched);
    }
  }
  begin = first;
  end = last;
}

// A warp does one run and chunk. Lane i stands for pixel i and for source column i.
template <typename Label>
__global__ void __launch_bounds__(32 * kWarps)
    TableKernel(const __grid_constant__ Plan plan, Pass pass, Runs runs) {
  if (plan.leftovers.none()) return;
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const bool transposed = plan.g.transposed;
  const int lane = threadIdx.x % 32;
  int set = blockIdx.x * kWarps + threadIdx.x / 32;
  const int chunk_index = plan.chunks.Peel(set);
  int run = runs.first + runs.per_set.Peel(set);
  if (set >= pass.sets) return;
  // The run's strips, counted from the pass's first in this set.
  const int top = runs.per_column.Peel(run) * runs.length,
            base = run * dst.height - pass.first_strip;
  const int first_strip = max(base + top, 0);
  const int end_strip = min(base + min(top + runs.length, dst.height), int{pass.strips});
  const Place at = Locate(plan, pass, set * pass.strips + first_strip);
  const ChunkPlace chunk = LocateChunk(plan, chunk_index);

  // Transposed, taps run backwards from the end of the window.
  const Link z = Connect(p.depth, transposed, at.z, chunk.z, 1);
  const Link x = Connect(p.width, transposed, at.x, chunk.x + (transposed ? p.width.taps - 1 : 0),
                         -plan.across.tap);
  const uint32_t taps = __ballot_sync(
      kAllLanes, lane < plan.chunk_width && InRange(x.tap + lane * plan.across.tap, p.width.taps));
  const bool has_pixel = lane < kStrip && at.x + lane * plan.across.dst < dst.width;
  const bool has_column = z.exists && x.exists && InRange(z.src, src.depth) &&
                          InRange(x.src + lane * plan.across.src, src.width);
  // The pixels that this lane's column meets through some tap: pixel t does through tap lane - t.
  const uint32_t reached = has_column ? __brev(taps) >> (31 - lane) : 0;
  const bool all_exist = __popc(taps) == plan.chunk_width &&
                         __all_sync(kAllLanes, has_column || lane >= Columns(plan.chunk_width));
  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  const Label* dst_labels = static_cast<const Label*>(dst.labels) +
                            dst.first_label(at.set, at.image) + lane * plan.across.dst;
  const Label* src_labels = static_cast<const Label*>(src.labels) +
                            src.first_label(at.set, at.image) + lane * plan.across.src;
  const int64_t first_src = src.first_value(at.set, at.image),
                first_dst = dst.first_value(at.set, at.image);

#pragma unroll 1
  for (int strip = first_strip; strip < end_strip; ++strip) {
    const int index = (set * pass.strips + strip) * plan.chunks + chunk_index, dst_y = strip - base;
    if (!plan.leftovers.Include(at.set * p.images + at.image, dst_y, at.x)) {
      if (lane == 0) plan.entries[index] = {};
      continue;
    }
    const Link y = Connect(p.height, transposed, dst_y, transposed ? p.height.taps - 1 : 0,
                           -plan.row_tap_step);
    const int dst_pixel = (at.z * dst.height + dst_y) * dst.width + at.x;
    const int64_t src_pixel = (int64_t{z.src} * src.height + y.src) * src.width + x.src;
    const Label label = p.labelled() && has_pixel ? __ldg(dst_labels + dst_pixel) : 0;
    const uint32_t live = __ballot_sync(kAllLanes, has_pixel && !IsPad(p, label));
    const uint32_t met = y.exists ? reached & live : 0;

    // The rows that lie inside both the window and the image.
    int begin = plan.rows, end = 0;
#pragma unroll 1
    for (int row = lane; row < plan.rows; row += 32) {
      if (InRange(y.tap + row * plan.row_tap_step, p.height.taps) &&
          InRange(y.src + row * plan.row_src_step, src.height)) {
        begin = min(begin, row);
        end = row + 1;
      }
    }
    begin = __reduce_min_sync(kAllLanes, begin);
    end = __reduce_max_sync(kAllLanes, end);

    const Column<Label> column = {src_labels + src_pixel, int64_t{plan.row_src_step} * src.width};
    bool whole = all_exist && y.exists && live == (1 << kStrip) - 1;
    if (p.labelled() && whole) {
      const Label only = __shfl_sync(kAllLanes, label, 0);
      whole = __all_sync(kAllLanes, !has_pixel || label == only) &&
              __all_sync(kAllLanes, !met || column.AllAre(only, begin, end));
    }
    uint16_t* masks = reinterpret_cast<uint16_t*>(plan.masks) +
                      int64_t{index} * plan.mask_rows * mask_pitch + lane;
    if (p.labelled() && !whole) {
      MatchRows(plan, column, label, live, met, masks, begin, end);
    } else {
      if (lane < mask_pitch) *masks = Spread(met >> FirstPixel(plan.chunk_width, lane));
      if (!met) begin = plan.rows, end = 0;
    }

    Entry entry;
    entry.src = first_src + src_pixel;
    entry.dst = first_dst + dst_pixel;
    entry.tap = (z.tap * p.height.taps + y.tap) * p.width.taps + x.tap;
    entry.columns = __ballot_sync(kAllLanes, begin < end) | (whole ? Entry::kWhole : 0);
    entry.taps = taps;
    entry.live = live;
    entry.row_begin = __reduce_min_sync(kAllLanes, begin);
    entry.row_end = __reduce_max_sync(kAllLanes, end);
    if (lane == 0) plan.entries[index] = entry;
  }
}

}  // namespace

cudaError_t LaunchTable(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  // Long runs share their set-up, and short ones fill the device.
  const int64_t entries = int64_t{pass.sets} * pass.strips * plan.chunks;
  const int height = plan.dst_height;
  Runs runs;
  runs.length = std::clamp<int64_t>(entries / (kThreadsToFillDevice / 32), 1, 8);
  runs.per_column = CeilDiv(height, runs.length);
  const auto run_of = [&](int strip) {
    return strip / height * runs.per_column + strip % height / runs.length;
  };
  runs.first = run_of(pass.first_strip);
  runs.per_set = run_of(pass.first_strip + pass.strips - 1) - runs.first + 1;
  return Enqueue(plan.p.labels == LabelType::kInt64 ? TableKernel<int64_t> : TableKernel<int32_t>,
                 CeilDiv(int64_t{pass.sets} * runs.per_set * plan.chunks, kWarps), 32 * kWarps, 0,
                 stream, plan, pass, runs);
}

}  // namespace rrconv::strip
