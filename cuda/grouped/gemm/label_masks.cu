// Lays out and launches the comparison of labels, and sorts the patches or the rows into busy and
// idle ones.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/label_masks.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kSortBlocks = 128, kEnoughBlocks = 512;
constexpr int kSampledSets = 4;  // whose first stride phases decide whether rows are listed

__global__ void __launch_bounds__(kMaskThreads)
    CompareKernel(const __grid_constant__ Problem p, const __grid_constant__ Gather g,
                  const __grid_constant__ Tiling t, const __grid_constant__ Comparison c) {
  CompareLabels(p, g, t, c, blockIdx.x);
}

// The sum of `value` over the block's earlier threads, and over all of them.
__device__ __forceinline__ int2 Scan(int value) {
  __shared__ int totals[kMaskWarps];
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
  for (int i = 0; i < kMaskWarps; ++i) {
    sums.x += i < warp ? totals[i] : 0;
    sums.y += totals[i];
  }
  return sums;
}

// This thread's share of the sum of `count(items[i])`. A canvas has so many that the loads must not
// wait for each other.
template <typename Item, typename Count>
__device__ __forceinline__ int AddUp(const Item* items, int size, Count count) {
  constexpr int kAtOnce = 16;
  int sum = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < size; first += kAtOnce * kMaskThreads) {
    Item loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * kMaskThreads;
      loaded[i] = index < size ? __ldg(items + index) : Item{};
    }
#pragma unroll
    for (const Item& item : loaded) sum += count(item);
  }
  return sum;
}

// How many of a set's first patches are busy. `count` is a multiple of 16, or all that there are.
__device__ __forceinline__ int CountPatches(const uint8_t* is_busy, int count) {
  const int rest = threadIdx.x < count % 16 && is_busy[count / 16 * 16 + threadIdx.x];
  return rest + AddUp(reinterpret_cast<const uint4*>(is_busy), count / 16, [](uint4 flags) {
           return __popc(flags.x | flags.y << 1 | flags.z << 2 | flags.w << 3);
         });
}

// Likewise the rows, of the comparison's first rounds.
__device__ __forceinline__ int CountRows(const int* counts, int rounds) {
  return AddUp(counts, rounds, [](int count) { return count; });
}

// Busy items keep their order, so that a kernel gradient sums them in a fixed one. Idle ones fill
// the list from its end. A block places a span of them, after counting the busy ones before.
__device__ __forceinline__ void Place(int* order, int items, int item, bool busy, int busy_before) {
  order[busy ? busy_before : items - 1 - (item - busy_before)] = item;
}

__device__ __forceinline__ void SortPatches(const Tiling& t, const Comparison& c, int set, int part,
                                            int parts) {
  const int patches = t.set_patches, span = RoundUp(CeilDiv(patches, parts), kMaskThreads);
  const int begin = part * span, end = min(begin + span, patches);
  if (begin >= end) return;
  const uint8_t* is_busy = c.is_busy + set * FlagsPerSet(t);
  int count = Scan(CountPatches(is_busy, begin)).y;
  for (int first = begin; first < end; first += kMaskThreads) {
    const int patch = first + threadIdx.x, busy = patch < end && is_busy[patch];
    const int2 sums = Scan(busy);
    if (patch < end)
      Place(c.masks.order + set * c.masks.order_size, patches, patch, busy, count + sums.x);
    count += sums.y;
  }
  if (end == patches && threadIdx.x == 0) c.masks.busy[set] = count;
}

__device__ __forceinline__ void SortRows(const Tiling& t, const Comparison& c, int set, int part,
                                         int parts) {
  const int span = CeilDiv(c.set_rounds, parts), round_rows = c.round_patches * t.patch_rows;
  const int begin = min(part * span, c.set_rounds), end = min(begin + span, c.set_rounds);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = t.set_rows();
  const int64_t first_round = int64_t{set} * c.set_rounds;
  int count = Scan(CountRows(c.busy_counts + first_round, begin)).y;
#pragma unroll 4
  for (int round = begin; round < end; ++round) {
    const uint32_t word =
        lane < kMaskWarps ? __ldg(c.busy_threads + (first_round + round) * kMaskWarps + lane) : 0;
    const uint32_t own = __shfl_sync(kAllLanes, word, warp);
    const int before = count + __reduce_add_sync(kAllLanes, lane < warp ? __popc(word) : 0) +
                       __popc(own & (1u << lane) - 1);
    const int row = round * round_rows + threadIdx.x;
    if (threadIdx.x < round_rows && row < rows) {
      Place(c.masks.order + set * c.masks.order_size, rows, row, own >> lane & 1, before);
    }
    count += __reduce_add_sync(kAllLanes, __popc(word));
  }
  if (part == parts - 1 && threadIdx.x == 0) c.masks.busy[set] = count;
}

__global__ void __launch_bounds__(kMaskThreads)
    SortKernel(const __grid_constant__ Tiling t, const __grid_constant__ Comparison c,
               FastDivisor parts, int sampled_sets) {
  int set = blockIdx.x;
  const int part = parts.DivMod(set);
  bool lists = false;
  if (t.may_list_rows) {
    // A listed row loads its own source for each tap, and takes this much longer.
    constexpr float kListedRowCost = 1.3f;
    float rows = 0, patches = 0;
#pragma unroll 1
    for (int64_t i = 0; i < sampled_sets * t.stride_phases; i += t.stride_phases) {
      const int own_rows = CountRows(c.busy_counts + i * c.set_rounds, c.set_rounds);
      patches += Scan(CountPatches(c.is_busy + i * FlagsPerSet(t), t.set_patches)).y;
      rows += Scan(own_rows).y;
    }
    lists = kListedRowCost * rows < t.patch_rows * patches;
    if (blockIdx.x == 0 && threadIdx.x == 0) *c.masks.listed = lists;
  }
  lists ? SortRows(t, c, set, part, parts) : SortPatches(t, c, set, part, parts);
}

int64_t MaskSets(const Problem& p, const Tiling& t) { return int64_t{p.sets} * t.stride_phases; }

int64_t OrderSize(const Tiling& t) { return t.may_list_rows ? t.set_rows() : t.set_patches; }
int64_t SetRounds(const Tiling& t) { return CeilDiv(t.set_patches, kMaskThreads / t.patch_rows); }

// Points the comparison at the arrays that it needs, and returns their bytes.
size_t LayOut(const Problem& p, const Tiling& t, void* scratch, Comparison& c) {
  Arena<size_t> arena;
  const int64_t sets = MaskSets(p, t);
  if (p.labelled()) arena.Place(c.masks.bits, scratch, sets * t.set_rows() * t.chunks);
  if (t.sorts) {
    c.masks.order_size = OrderSize(t);
    arena.Place(c.masks.order, scratch, sets * OrderSize(t));
    arena.Place(c.masks.busy, scratch, sets);
    arena.Place(c.is_busy, scratch, sets * FlagsPerSet(t));
  }
  if (t.may_list_rows) {
    arena.Place(c.masks.listed, scratch, 1);
    arena.Place(c.busy_threads, scratch, sets * SetRounds(t) * kMaskWarps);
    arena.Place(c.busy_counts, scratch, sets * SetRounds(t));
  }
  return arena.size;
}

}  // namespace

size_t LabelMaskBytes(const Problem& p, const Tiling& tiling) {
  Comparison unused;
  return LayOut(p, tiling, nullptr, unused);
}

Comparison::Comparison(const Problem& p, const Tiling& t, void* scratch) {
  if (!p.labelled()) return;
  LayOut(p, t, scratch, *this);
  round_patches = kMaskThreads / t.patch_rows;
  set_rounds = SetRounds(t);
  // A thread finds one of its block's patches.
  const int most = Min(kMostRounds, kMaskThreads / round_patches);
  rounds = std::clamp<int64_t>(CeilDiv(MaskSets(p, t) * set_rounds, kEnoughBlocks), 1, most);
  set_blocks = CeilDiv(set_rounds, rounds);
  blocks = MaskSets(p, t) * set_blocks;
  for (int i = 0; i < 3; ++i) sizes[i] = t.image_maps[i].dst_size;
}

cudaError_t LaunchSort(const Problem& p, const Tiling& t, const Comparison& c,
                       cudaStream_t stream) {
  if (!t.sorts) return cudaSuccess;
  const int parts = std::min<int64_t>(CeilDiv(OrderSize(t), kMaskThreads), kSortBlocks);
  return Enqueue(SortKernel, MaskSets(p, t) * parts, kMaskThreads, 0, stream, t, c,
                 FastDivisor(parts), Min(p.sets, kSampledSets));
}

cudaError_t LaunchLabelMasks(const Problem& p, const Gather& g, const Tiling& t, void* scratch,
                             cudaStream_t stream, LabelMasks& masks) {
  if (!p.labelled()) return cudaSuccess;
  const Comparison comparison(p, t, scratch);
  masks = comparison.masks;
  RR_RETURN_IF_ERROR(
      Enqueue(CompareKernel, comparison.blocks, kMaskThreads, 0, stream, p, g, t, comparison));
  return LaunchSort(p, t, comparison, stream);
}

}  // namespace rrconv::gemm
