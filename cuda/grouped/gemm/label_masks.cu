// Lays out and launches the comparison of labels, and sorts the patches into busy and idle ones.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/label_masks.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kSortBlocks = 128;

__global__ void __launch_bounds__(kMaskThreads)
    CompareKernel(const __grid_constant__ Problem p, const __grid_constant__ Gather g,
                  const __grid_constant__ Tiling t, const __grid_constant__ Comparison c) {
  CompareLabels(p, g, t, c, blockIdx.x);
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

Comparison::Comparison(const Problem& p, const Gather& g, const Tiling& t, void* scratch) {
  if (!p.labelled()) return;
  const Layout layout(p, t);
  uint8_t* bytes = static_cast<uint8_t*>(scratch);
  masks.bits = reinterpret_cast<uint32_t*>(bytes + layout.bits);
  if (p.has_pad_label) {
    masks.order = reinterpret_cast<int*>(bytes + layout.order);
    masks.busy = reinterpret_cast<int*>(bytes + layout.busy);
    masks.is_busy = bytes + layout.is_busy;
  }
  block_patches = kMaskThreads / t.patch_rows;
  set_blocks = CeilDiv(t.set_patches, block_patches);
  blocks = MaskSets(p, t) * set_blocks;

  const uint32_t pitches[3] = {uint32_t(g.src.height) * g.src.width, uint32_t(g.src.width), 1};
  for (int i = 2, shift = 1; i >= 0; shift *= t.axes[i--].chunk_taps) {
    tap_shifts[i] = shift;
    for (int tap = 0; tap < t.chunk_taps; ++tap) {
      const int along = tap / shift % t.axes[i].chunk_taps;
      tap_pixels[tap] += pitches[i] * along * t.axes[i].map.dilation;
      first_taps[i] |= uint32_t{along == 0} << tap;
    }
  }
}

cudaError_t LaunchSort(const Problem& p, const Tiling& t, const LabelMasks& masks,
                       cudaStream_t stream) {
  if (!p.has_pad_label) return cudaSuccess;
  const int span = RoundUp(CeilDiv(t.set_patches, kSortBlocks), kMaskThreads);
  const FastDivisor blocks = CeilDiv(t.set_patches, span);
  return Enqueue(SortKernel, MaskSets(p, t) * blocks, kMaskThreads, 0, stream, masks, t.set_patches,
                 FlagsPerSet(t), span, blocks);
}

cudaError_t LaunchLabelMasks(const Problem& p, const Gather& g, const Tiling& t, void* scratch,
                             cudaStream_t stream, LabelMasks& masks) {
  if (!p.labelled()) return cudaSuccess;
  const Comparison comparison(p, g, t, scratch);
  masks = comparison.masks;
  RR_RETURN_IF_ERROR(
      Enqueue(CompareKernel, comparison.blocks, kMaskThreads, 0, stream, p, g, t, comparison));
  return LaunchSort(p, t, masks, stream);
}

}  // namespace rrconv::gemm
