// Fills the strip family's table. All of the family's label and padding logic is here.
#include "cuda/common/dispatch.cuh"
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

// A warp does one strip and chunk. Lane i stands for pixel i and for source column i.
template <typename Label>
__global__ void __launch_bounds__(32 * kWarps)
    TableKernel(const __grid_constant__ Plan plan, Pass pass) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const bool transposed = plan.g.transposed;
  const int lane = threadIdx.x % 32, index = blockIdx.x * kWarps + threadIdx.x / 32;
  int strip = index;
  const ChunkPlace chunk = LocateChunk(plan, plan.chunks.Peel(strip));
  if (strip >= pass.sets * pass.strips) return;
  const Place at = Locate(plan, pass, strip);

  // Transposed, taps run backwards from the end of the window.
  const Link z = Connect(p.depth, transposed, at.z, chunk.z, 1);
  const Link y =
      Connect(p.height, transposed, at.y, transposed ? p.height.taps - 1 : 0, -plan.row_tap_step);
  const Link x = Connect(p.width, transposed, at.x, chunk.x + (transposed ? p.width.taps - 1 : 0),
                         -plan.across.tap);
  const bool reachable = z.exists && y.exists && x.exists && InRange(z.src, src.depth);
  const uint32_t taps = __ballot_sync(
      kAllLanes, lane < plan.chunk_width && InRange(x.tap + lane * plan.across.tap, p.width.taps));

  const int dst_pixel = (at.z * dst.height + at.y) * dst.width + at.x;
  bool is_live = lane < kStrip && at.x + lane * plan.across.dst < dst.width;
  Label label = 0;
  if (p.labelled() && is_live) {
    label = static_cast<const Label*>(
        dst.labels)[dst.first_label(at.set, at.image) + dst_pixel + lane * plan.across.dst];
    is_live = !IsPad(p, label);
  }
  const uint32_t live = __ballot_sync(kAllLanes, is_live);
  const uint32_t peers = __match_any_sync(kAllLanes, label) & live;

  // The pixels that this lane's column meets through some tap: pixel t does through tap lane - t.
  const bool has_column = reachable && InRange(x.src + lane * plan.across.src, src.width);
  const uint32_t met = has_column ? __brev(taps) >> (31 - lane) & live : 0;
  const int first_pixel = FirstPixel(plan.chunk_width, lane);

  const int64_t src_pixel = (int64_t{z.src} * src.height + y.src) * src.width + x.src;
  const int64_t row_pitch = int64_t{plan.row_src_step} * src.width;
  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  uint16_t* masks =
      reinterpret_cast<uint16_t*>(plan.masks) + int64_t{index} * plan.mask_rows * mask_pitch + lane;

  // The rows that lie inside both the window and the image.
  int begin = plan.rows, end = 0;
  for (int row = lane; row < plan.rows; row += 32) {
    if (InRange(y.tap + row * plan.row_tap_step, p.height.taps) &&
        InRange(y.src + row * plan.row_src_step, src.height)) {
      begin = min(begin, row);
      end = row + 1;
    }
  }
  begin = __reduce_min_sync(kAllLanes, begin);
  end = __reduce_max_sync(kAllLanes, end);

  // This column's first and last match.
  int first = met ? begin : plan.rows, last = met ? end : 0;
  if (!p.labelled()) {
    if (lane < mask_pitch) *masks = Spread(met >> first_pixel);
  } else {
    const Label* labels = static_cast<const Label*>(src.labels) +
                          src.first_label(at.set, at.image) + src_pixel + lane * plan.across.src;
    first = plan.rows;
    last = 0;
    for (int row = begin; row < end; row += kRowsAtOnce) {
      Label seen[kRowsAtOnce] = {};
      uint32_t matches[kRowsAtOnce] = {};
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        if (met && row + r < end) seen[r] = __ldg(labels + (row + r) * row_pitch);
      }
      // One round for each distinct label of the strip.
      for (uint32_t rest = live; rest != 0;) {
        const int leader = __ffs(rest) - 1;
        const Label wanted = __shfl_sync(kAllLanes, label, leader);
        const uint32_t pixels = __shfl_sync(kAllLanes, peers, leader);
        const uint32_t mask = Spread((pixels & met) >> first_pixel);
#pragma unroll
        for (int r = 0; r < kRowsAtOnce; ++r) matches[r] = seen[r] == wanted ? mask : matches[r];
        rest &= ~pixels;
      }
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) {
        if (row + r >= end) break;
        if (lane < mask_pitch) masks[(row + r) * mask_pitch] = matches[r];
        if (matches[r]) {
          first = min(first, row + r);
          last = row + r + 1;
        }
      }
    }
  }

  Entry entry;
  entry.src = src.first_value(at.set, at.image) + src_pixel;
  entry.dst = dst.first_value(at.set, at.image) + dst_pixel;
  entry.tap = (z.tap * p.height.taps + y.tap) * p.width.taps + x.tap;
  entry.columns = __ballot_sync(kAllLanes, first < last);
  entry.taps = taps;
  entry.live = live;
  entry.row_begin = __reduce_min_sync(kAllLanes, first);
  entry.row_end = __reduce_max_sync(kAllLanes, last);
  if (lane == 0) plan.entries[index] = entry;
}

}  // namespace

cudaError_t LaunchTable(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  const int64_t entries = int64_t{pass.sets} * pass.strips * plan.chunks;
  return Enqueue(plan.p.labels == LabelType::kInt64 ? TableKernel<int64_t> : TableKernel<int32_t>,
                 CeilDiv(entries, kWarps), 32 * kWarps, 0, stream, plan, pass);
}

}  // namespace rrconv::strip
