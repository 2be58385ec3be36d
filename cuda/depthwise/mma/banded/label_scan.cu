// Fills the banded family's records, and decides which tiles are worth its while.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/strip/strip.h"
#include "cuda/depthwise/mma/banded/banded.h"

namespace rrconv::banded {
namespace {

constexpr int kScanThreads = 4 * kPlaneSize / 2;  // one for each word of a source mask

// From the lowest to the highest set bit, inclusive.
struct Span {
  int first, last;
};
__device__ __forceinline__ Span SpanOf(uint32_t bits, int bits_per_unit = 1) {
  return {(__ffs(bits) - 1) / bits_per_unit, (31 - __clz(bits)) / bits_per_unit};
}

// Where a label occurs, a bit for each row, column, pair or group.
struct Extent {
  uint32_t dst_rows, dst_columns, src_pairs, src_groups;
};

// The filter pairs through which a label's source pixels reach its destination pixels.
__device__ __forceinline__ Span Reach(const Plan& plan, const Extent& extent) {
  const Span dst = SpanOf(extent.dst_rows, 2), src = SpanOf(extent.src_pairs);
  return {max(0, src.first - dst.last), min(plan.p.height.taps / 2, src.last - dst.first)};
}

// A bit 4 * v + u for each product of a shape.
constexpr RR_HOST_DEVICE uint32_t Products(const Shape& shape) {
  uint32_t bits = 0;
  for (int i = 0; i < 16; ++i) bits |= uint32_t{shape.Has(i / 4, i % 4)} << i;
  return bits;
}

struct Cover {
  int shape, step_cost;  // in cycles of a multiprocessor, for one channel
};

// The cheapest shape of a width that has the wanted products, from source group `group`.
template <int kGroups, int kShape = 0>
__device__ __forceinline__ Cover BestShape(int bands, int group, uint32_t wanted) {
  if constexpr (kShape == kShapes) {
    return {-1, wanted ? 1 << 20 : 0};
  } else {
    constexpr Shape kThis = ShapeOf(kShape);
    constexpr uint32_t kProducts = Products(kThis);
    const Cover other = BestShape<kGroups, kShape + 1>(bands, group, wanted);
    const int cost =
        (3 * bands * __popc(kProducts) + 3 * (kThis.high - kThis.low + 1) + 2 * kGroups + 4) / 2;
    // A filter's zeros reach one group beyond the five diagonals that its weights can.
    const bool fits = kThis.groups == kGroups && (wanted & ~kProducts) == 0 &&
                      group + kThis.low >= -1 && group + kThis.high <= 5 &&
                      group + kGroups <= kPlaneSize / 8;
    return fits && cost < other.step_cost ? Cover{kShape, cost} : other;
  }
}

// Lists a label's jobs, and returns their cost.
__device__ __forceinline__ int ListJobs(const Plan& plan, const Extent& extent, Job* jobs) {
  if (extent.src_pairs == 0) return 0;
  const int last_tap = plan.shift + plan.p.width.taps - 1;
  const Span dst_groups = SpanOf(extent.dst_columns, 8), dst_rows = SpanOf(extent.dst_rows);
  // Source group v and sum group u meet where v - u lies in the band.
  Span steps = Reach(plan, extent), sums = dst_groups, band = {0, (last_tap + 7) / 8};
  if (plan.kernel_grad()) {
    steps = {dst_rows.first / 2, (dst_rows.last + 1) / 2};
    sums = {0, last_tap / 8};
    band = {dst_groups.first, dst_groups.last + 1};
  }
  if (steps.first > steps.last) return 0;
  uint32_t products = 0;
#pragma unroll
  for (int v = 0; v < kPlaneSize / 8; ++v) {
    const int first = max(sums.first, v - band.last), last = min(sums.last, v - band.first);
    if (first <= last && extent.src_groups >> v & 1)
      products |= (2 << last) - (1 << first) << 4 * v;
  }

  int group = SpanOf(products, 4).first, cost = 24;
  if (products >> 28) group &= ~1;  // the last job must end inside the plane
  for (uint32_t rest = products >> 4 * group; rest != 0;) {
    const Cover wide = BestShape<4>(plan.bands, group, rest & 0xffff);
    const Cover narrow = BestShape<2>(plan.bands, group, rest & 0xff);
    const Cover next = BestShape<2>(plan.bands, group + 2, rest >> 8 & 0xff);
    const int width = wide.step_cost < narrow.step_cost + next.step_cost ? 4 : 2;
    if (const Cover cover = width == 4 ? wide : narrow; cover.shape >= 0) {
      *jobs++ = {uint8_t(cover.shape), uint8_t(group), uint8_t(steps.first),
                 uint8_t(steps.last + 1)};
      cost += (steps.last - steps.first + 2) * cover.step_cost;
    }
    group += width;
    rest >>= 4 * width;
  }
  return cost;
}

// From a word for each column, with a bit for each row, to a word for each lane's sums.
__device__ __forceinline__ uint32_t ToSumBits(int bands, uint32_t rows) {
  const int lane = threadIdx.x % 32;
  uint32_t bits = 0;
#pragma unroll
  for (int group = 0; group < kTileGroups; ++group) {
    const uint32_t column = __shfl_sync(kAllLanes, rows, 8 * group + lane / 4);
    bits |= (column >> 4 * bands * (lane % 4) & (1 << 4 * bands) - 1) << 8 * group;
  }
  return bits;
}

// A thread's 32 labels, of which those with a bit in `present` exist.
template <typename Label>
struct Labels {
  Label values[32] = {};
  uint32_t present = 0;

  __device__ __forceinline__ uint32_t Matching(Label label) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) bits |= uint32_t{values[i] == label} << i;
    return bits & present;
  }
};

// A block scans one tile. Each warp finds the tile's labels for itself, in the same order.
template <typename Label>
__global__ void __launch_bounds__(kScanThreads) LabelScanKernel(const __grid_constant__ Plan plan) {
  __shared__ Extent extents[kMaxLabels];
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const OutputTile tile(plan, blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  LabelRecord* records = plan.records + int64_t{blockIdx.x} * plan.label_limit;
  if (threadIdx.x < kMaxLabels) extents[threadIdx.x] = {};
  __syncthreads();

  const Box dst_box = tile.Destination(plan), src_box = tile.Source(plan);
  const Label* dst_labels = static_cast<const Label*>(dst.labels) +
                            dst.first_label(tile.set, tile.image) + tile.FirstDestination(plan);
  const int top = threadIdx.x / 4 * 2, left_column = threadIdx.x % 4;
  const Label* src_labels = static_cast<const Label*>(src.labels) +
                            src.first_label(tile.set, tile.image) + tile.FirstSource(plan) +
                            int64_t{top} * src.width + left_column;
  Labels<Label> own, seen;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    own.present |= uint32_t{dst_box.Holds(i, lane)} << i;
    seen.present |= uint32_t{src_box.Holds(top + i % 2, left_column + i / 2 * 4)}
                    << SourceBit(i % 2, i / 2 * 4);
  }
  if (p.labelled()) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const Label* own_label = Advance(dst_labels + lane, i, dst.width * sizeof(Label));
      const int bit = SourceBit(i % 2, i / 2 * 4);
      if (TestBit(own.present, i)) own.values[i] = __ldg(own_label);
      if (TestBit(seen.present, bit))
        seen.values[bit] = __ldg(src_labels + i % 2 * src.width + i / 2 * 4);
    }
  }
  if (p.has_pad_label && Label(p.pad_label) == p.pad_label) {
    own.present &= ~own.Matching(p.pad_label);
  }

  int count = 0;
  for (; count < plan.label_limit && __any_sync(kAllLanes, own.present); ++count) {
    Label label = 0;
    if (p.labelled()) {
      const int column = __ffs(__ballot_sync(kAllLanes, own.present)) - 1;
      const int row = __ffs(__shfl_sync(kAllLanes, own.present, column)) - 1;
      label = __ldg(dst_labels + int64_t{row} * dst.width + column);
    }
    const uint32_t rows = own.Matching(label), sources = seen.Matching(label);
    own.present &= ~rows;
    records[count].src[threadIdx.x / 4][threadIdx.x % 4] = sources;
    if (warp == count % (kScanThreads / 32)) {
      records[count].dst[lane] = plan.kernel_grad() ? rows : ToSumBits(plan.bands, rows);
      const uint32_t dst_rows = __reduce_or_sync(kAllLanes, rows);
      const uint32_t dst_columns = __ballot_sync(kAllLanes, rows);
      if (lane == 0) extents[count].dst_rows = dst_rows, extents[count].dst_columns = dst_columns;
    }
    if (sources != 0) {
      const uint32_t bytes = sources | sources << 16;
      atomicOr(&extents[count].src_groups, __brev(bytes | bytes << 8) & 0xff);
      atomicOr(&extents[count].src_pairs, 1u << threadIdx.x / 4);
    }
  }
  __syncthreads();
  if (warp != 0) return;

  int cost = 0, reach = 0;
  if (lane < count) {
    const Extent& extent = extents[lane];
    for (Job& job : records[lane].jobs) job = {};
    cost = ListJobs(plan, extent, records[lane].jobs);
    const Span steps = Reach(plan, extent);
    reach = extent.src_pairs ? max(0, steps.last - steps.first + 1) : 0;
  }
  const int job_cost = __reduce_add_sync(kAllLanes, cost);
  // A `wgmma` takes about ten cycles a label, and filling the stack the rest.
  const int stack_cost = plan.steps() * kTileGroups * 10 * count + 400;
  const bool stacked =
      plan.stack.vectors > 0 && 1 < count && count <= kMaxStackLabels && stack_cost < job_cost;
  if (lane < count) records[lane].stacked = stacked;
  // The strip family spends about a third of a cycle on each strip, tap and pair of rows in reach.
  const int strips = dst_box.bottom * CeilDiv(dst_box.right, strip::kStrip);
  const int strip_cost = strips * p.width.taps * __reduce_add_sync(kAllLanes, reach) / 3;
  // Sharing the tiles makes both families run, and each launch ends with the GPU partly idle. So a
  // single tile goes to the strip family only if it is much slower here.
  const int own_cost = ((stacked ? stack_cost : job_cost) + 300) * count;
  const bool left =
      __any_sync(kAllLanes, own.present) || (plan.weighs() && 2 * own_cost > 5 * strip_cost);
  if (lane != 0) return;
  plan.label_counts[blockIdx.x] = left ? -1 : count;
  plan.gains[blockIdx.x] = left ? 0 : 4 * strip_cost - 3 * own_cost;
}

}  // namespace

cudaError_t LaunchLabelScan(const Plan& plan, cudaStream_t stream) {
  return Enqueue(
      plan.p.labels == LabelType::kInt64 ? LabelScanKernel<int64_t> : LabelScanKernel<int32_t>,
      plan.scanned_tiles, kScanThreads, 0, stream, plan);
}

}  // namespace rrconv::banded
