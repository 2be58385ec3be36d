// Compares the labels once for all channels, and sorts the patches into busy and idle ones.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kMaskThreads = 256, kSortBlocks = 128;
static_assert(kMaskThreads >= kMaxTileRows);

RR_HOST_DEVICE int64_t FlagsPerSet(const Tiling& t) { return RoundUp(t.set_patches, 16); }

// A thread takes a row, and a block `block_patches` whole patches.
template <typename Label>
__global__ void __launch_bounds__(kMaskThreads)
    CompareKernel(Problem p, Gather g, Tiling t, LabelMasks masks, int block_patches,
                  FastDivisor set_blocks) {
  __shared__ int is_busy[kMaskThreads];
  int set = blockIdx.x;
  const int first_patch = set_blocks.DivMod(set) * block_patches;
  const int mask_set = set, stride_phase = t.stride_phases.DivMod(set);
  const Row row(t, threadIdx.x);
  const int number = first_patch + row.patch;
  const Patch patch =
      FindPatch(t, nullptr, number, min(t.set_patches, first_patch + block_patches), stride_phase);
  const int steps[3] = {row.at[0] * t.axes[0].map.step, row.at[1] * t.axes[1].map.step,
                        row.at[2] * t.axes[2].map.step};
  const int pixel = Grid::Destination(t, g.dst.label_steps.per_image).Pixel(patch.dst, steps);
  Label label = 0;
  if (pixel >= 0) {
    label = __ldg(static_cast<const Label*>(g.dst.labels) + g.dst.first_label(set, 0) + pixel);
  }
  const bool live = pixel >= 0 && !IsPad(p, label);
  const Label* labels =
      static_cast<const Label*>(g.src.labels) + g.src.first_label(set, patch.src.image);

  // Only an epilogue gives a row without taps anything but zeros.
  bool busy = live && (p.direction == Direction::kForward || p.has_bias ||
                       p.activation != Activation::kNone);
  for (int number = 0; patch.number >= 0 && number < t.chunks; ++number) {
    const Chunk chunk(t, number);
    // The source position of a tap along an axis, or -1.
    const auto source = [&](int i, int tap) {
      const AxisMap& map = t.axes[i].map;
      tap += chunk.first[i];
      const int position = patch.src.at[i] + row.at[i] * map.stride + tap * map.dilation;
      return tap < map.taps && InRange(position, map.src_size) ? position : -1;
    };
    uint32_t bits = 0;
    if (live) {
#pragma unroll 9
      for (int tap = 0; tap < t.chunk_taps; ++tap) {
        int rest = tap;
        const int x = source(2, t.axes[2].chunk_taps.DivMod(rest));
        const int y = source(1, t.axes[1].chunk_taps.DivMod(rest)), z = source(0, rest);
        const bool inside = (x | y | z) >= 0;
        const Label other = __ldg(labels + (inside ? (z * g.src.height + y) * g.src.width + x : 0));
        bits |= static_cast<uint32_t>(inside && other == label) << tap;
      }
    }
    busy |= bits != 0;
    masks.bits[(int64_t{mask_set} * t.chunks + number) * t.set_rows() +
               int64_t{first_patch} * t.patch_rows + threadIdx.x] = live ? bits | kLiveBit : 0;
  }

  if (!p.has_pad_label) return;
  is_busy[threadIdx.x] = 0;
  __syncthreads();
  // The first busy lane of each patch in a warp speaks for the others.
  const int lane = threadIdx.x % 32,
            start = max(row.patch * t.patch_rows - (int(threadIdx.x) - lane), 0);
  const uint32_t earlier = __ballot_sync(kAllLanes, busy) & ((1u << lane) - 1);
  if (busy && earlier >> start == 0) atomicOr(&is_busy[row.patch], 1);
  __syncthreads();
  if (threadIdx.x < block_patches && first_patch + threadIdx.x < t.set_patches) {
    masks.is_busy[mask_set * FlagsPerSet(t) + first_patch + threadIdx.x] = is_busy[threadIdx.x];
  }
}

// The sum of `value` over the block's earlier threads, and over all of them.
__device__ __forceinline__ int2 Scan(int value) {
  __shared__ int totals[kMaskThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += other;
  }
  __syncthreads();
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
  int2 sums = {sum - value, 0};
  for (int i = 0; i < kMaskThreads / 32; ++i) {
    sums.x += i < warp ? totals[i] : 0;
    sums.y += totals[i];
  }
  return sums;
}

// Busy patches keep their order, so that a kernel gradient sums them in a fixed one. Idle patches
// fill the list from its end. A block places `span` patches, after counting the busy ones before.
__global__ void __launch_bounds__(kMaskThreads)
    SortKernel(LabelMasks masks, int patches, int64_t flags_per_set, int span,
               FastDivisor set_blocks) {
  int set = blockIdx.x;
  const int begin = set_blocks.DivMod(set) * span, end = min(begin + span, patches);
  const uint8_t* is_busy = masks.is_busy + set * flags_per_set;
  int count = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < begin / 16; i += kMaskThreads) {
    const uint4 flags = reinterpret_cast<const uint4*>(is_busy)[i];
    count += __popc(flags.x) + __popc(flags.y) + __popc(flags.z) + __popc(flags.w);
  }
  count = Scan(count).y;
  int* order = masks.order + int64_t{set} * patches;
  for (int first = begin; first < end; first += kMaskThreads) {
    const int patch = first + threadIdx.x, busy = patch < end && is_busy[patch];
    const int2 sums = Scan(busy);
    const int before = count + sums.x;
    if (patch < end) order[busy ? before : patches - 1 - (patch - before)] = patch;
    count += sums.y;
  }
  if (end == patches && threadIdx.x == 0) masks.busy[set] = count;
}

int64_t MaskSets(const Problem& p, const Tiling& t) { return int64_t{p.sets} * t.stride_phases; }

struct Layout {
  size_t bits, order, busy, is_busy, size;

  Layout(const Problem& p, const Tiling& t) {
    Arena<size_t> arena;
    const int64_t sets = MaskSets(p, t), sorted_sets = p.has_pad_label ? sets : 0;
    bits = arena.Take(p.labelled() ? sets * t.set_rows() * t.chunks * sizeof(uint32_t) : 0);
    order = arena.Take(sorted_sets * t.set_patches * sizeof(int));
    busy = arena.Take(sorted_sets * sizeof(int));
    is_busy = arena.Take(sorted_sets * FlagsPerSet(t));
    size = arena.size;
  }
};

}  // namespace

size_t LabelMaskBytes(const Problem& p, const Tiling& tiling) { return Layout(p, tiling).size; }

cudaError_t LaunchLabelMasks(const Problem& p, const Gather& g, const Tiling& t, void* scratch,
                             cudaStream_t stream, LabelMasks& masks) {
  if (!p.labelled()) return cudaSuccess;
  const Layout layout(p, t);
  uint8_t* bytes = static_cast<uint8_t*>(scratch);
  masks.bits = reinterpret_cast<uint32_t*>(bytes + layout.bits);
  if (p.has_pad_label) {
    masks.order = reinterpret_cast<int*>(bytes + layout.order);
    masks.busy = reinterpret_cast<int*>(bytes + layout.busy);
    masks.is_busy = bytes + layout.is_busy;
  }
  const int block_patches = kMaskThreads / t.patch_rows;
  FastDivisor blocks = CeilDiv(t.set_patches, block_patches);
  RR_RETURN_IF_ERROR(Enqueue(
      p.labels == LabelType::kInt64 ? CompareKernel<int64_t> : CompareKernel<int32_t>,
      MaskSets(p, t) * blocks, kMaskThreads, 0, stream, p, g, t, masks, block_patches, blocks));
  if (!p.has_pad_label) return cudaSuccess;
  const int span = RoundUp(CeilDiv(t.set_patches, kSortBlocks), kMaskThreads);
  blocks = CeilDiv(t.set_patches, span);
  return Enqueue(SortKernel, MaskSets(p, t) * blocks, kMaskThreads, 0, stream, masks, t.set_patches,
                 FlagsPerSet(t), span, blocks);
}

}  // namespace rrconv::gemm
