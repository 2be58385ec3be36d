// Fills the strip family's table. The family's padding logic is here, and that of its labels in
// matches.cuh.
#include "cuda/common/dispatch.cuh"
#include "cuda/depthwise/channels/strip/matches.cuh"
#include "cuda/depthwise/channels/strip/weights.cuh"

namespace rrconv::strip {
namespace {

constexpr int kWarps = 4, kMostPerWarp = 8;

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

  entry.src = (src.first_value(at.set, at.image) + src_pixel) * plan.src_channels;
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

// A warp fills `per_warp` entries. First each lane finds the geometry of one. Then the warp
// compares the labels of each in turn, by `MatchSmallChunk` unless kSide is 0. The first `copiers`
// blocks copy the weights instead, which saves a launch.
template <typename Label, int kSide = 0>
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
    Matches found;
    if constexpr (kSide > 0) {
      found = MatchSmallChunk<kSide>(plan, geometry, masks);
    } else {
      found = MatchChunk<Label>(plan, geometry, masks);
    }
    if (lane == i) entry.live = found.live, entry.columns = found.columns, entry.rows = found.rows;
  }
  if (lane < count) plan.entries[first + lane] = entry;
}

}  // namespace

cudaError_t LaunchTable(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  // With more entries a warp, more lanes find geometries at once. With fewer, there are more warps
  // to fill the GPU.
  const int64_t entries = int64_t{pass.sets} * pass.strips * plan.chunks;
  const int side = plan.chunk_width;
  const bool is_small = plan.p.labels == LabelType::kInt32 && side <= 7 && plan.rows <= side;
  const int per_warp =
      std::min<int64_t>(CeilDiv(entries, plan.multiprocessors * 32), is_small ? kMostPerWarp : 5);
  const int copiers = CeilDiv(pass.sets * plan.weights_per_set, 32 * kWarps);
  const auto launch = [&](auto kernel) {
    return Enqueue(kernel, copiers + CeilDiv(entries, kWarps * per_warp), 32 * kWarps, 0, stream,
                   plan, pass, per_warp, copiers);
  };
  if (is_small) {
    return WithConstant<3, 4, 5, 7>(side,
                                    [&](auto n) { return launch(TableKernel<int32_t, n.value>); });
  }
  return launch(plan.p.labels == LabelType::kInt64 ? TableKernel<int64_t> : TableKernel<int32_t>);
}

}  // namespace rrconv::strip
