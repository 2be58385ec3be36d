// Compares the labels once for all channels. A thread takes a row, and a block whole patches.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

constexpr int kMaskThreads = 256, kMaskWarps = kMaskThreads / 32;
static_assert(kMaskThreads >= kMaxTileRows);

struct Comparison {
  LabelMasks masks;
  int64_t blocks = 0;  // 0 without labels
  int block_patches;
  FastDivisor set_blocks;
  FastDivisor sizes[3];  // of the destination
  // What the sort goes by: a flag for each patch, and if rows may be listed, a bit for each thread
  // and their number in each block.
  uint8_t* is_busy = nullptr;
  uint32_t* busy_threads = nullptr;
  int* busy_counts = nullptr;

  Comparison(const Problem& p, const Tiling& t, void* scratch);
};

RR_HOST_DEVICE int64_t FlagsPerSet(const Tiling& t) { return RoundUp(t.set_patches, 16); }

// After the comparison: with a pad label, lists the busy patches or rows first.
cudaError_t LaunchSort(const Problem& p, const Tiling& t, const Comparison& c, cudaStream_t stream);

// A bit for each tap of a chunk that reads `label`, for a row whose first tap reads at `origin`.
template <typename Label>
__device__ __forceinline__ uint32_t MatchChunk(const Gather& g, const Tiling& t, const Chunk& chunk,
                                               const int (&origin)[3], const Label* labels,
                                               Label label) {
  uint32_t inside = (1u << t.chunk_taps) - 1;
  int at[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const AxisMap& map = t.image_maps[i];
    const int taps = t.axes[i].chunk_taps, existing = map.taps - chunk.first[i];
    at[i] = origin[i] + chunk.first[i] * map.dilation;
    if (taps <= existing && at[i] >= 0 && at[i] + (taps - 1) * map.dilation < map.src_size)
      continue;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      if (tap < existing && InRange(at[i] + tap * map.dilation, map.src_size)) continue;
      inside &= ~(t.first_taps[i] << tap * t.tap_shifts[i]);
    }
  }
  const uint32_t pixel = (uint32_t(at[0]) * g.src.height + at[1]) * g.src.width + at[2];
  uint32_t bits = 0;
#pragma unroll 1
  for (int first = 0; first < t.chunk_taps; first += kTapsAtOnce) {
    const uint32_t wanted = inside >> first;
    Label seen[kTapsAtOnce];
#pragma unroll
    for (int i = 0; i < kTapsAtOnce; ++i) {
      const Label* address = Advance(labels, pixel + t.tap_pixels[first + i], sizeof(Label));
      seen[i] = TestBit(wanted, i) ? __ldg(address) : label;
    }
    uint32_t matches = 0;
#pragma unroll
    for (int i = 0; i < kTapsAtOnce; ++i) {
      if (seen[i] == label) matches |= 1u << i;
    }
    bits |= matches << first;
  }
  return bits & inside;
}

// Where a row's labels are.
struct RowLabels {
  int pixel;             // of its own, counted from the first of its set; -1 if there is none
  int image, origin[3];  // where its first tap reads

  __device__ __forceinline__ RowLabels(const Gather& g, const Tiling& t, const Comparison& c,
                                       const Patch& patch, const Row& row) {
    const int per_image = g.dst.label_steps.per_image;
    if (t.flat) {
      const int index = image = patch.dst.at[2] + row.at[2];
#pragma unroll
      for (int i = 2; i >= 0; --i) origin[i] = c.sizes[i].DivMod(image) + t.image_maps[i].origin;
      pixel = index < t.axes[2].map.count ? index - (per_image ? 0 : image * g.dst.pixels()) : -1;
      return;
    }
    int steps[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      steps[i] = row.at[i] * t.axes[i].map.step;
      origin[i] = patch.src.at[i] + row.at[i] * t.axes[i].map.stride;
    }
    pixel = Grid::Destination(t, per_image).Pixel(patch.dst, steps);
    image = patch.src.image;
  }
};

// Writes the calling thread's row, and returns whether it has work to do.
template <typename Label>
__device__ __forceinline__ bool CompareRow(const Problem& p, const Gather& g, const Tiling& t,
                                           const Comparison& c, int mask_set, int first_patch,
                                           const Row& row) {
  int set = mask_set;
  const int stride_phase = t.stride_phases.DivMod(set);
  const Patch patch = FindPatch(t, nullptr, first_patch + row.patch,
                                min(t.set_patches, first_patch + c.block_patches), stride_phase);
  if (patch.number < 0) return false;
  const auto [pixel, image, origin] = RowLabels(g, t, c, patch, row);
  Label label = 0;
  if (pixel >= 0) {
    label = __ldg(static_cast<const Label*>(g.dst.labels) + g.dst.first_label(set, 0) + pixel);
  }
  const bool live = pixel >= 0 && !IsPad(p, label);
  const Label* labels = static_cast<const Label*>(g.src.labels) + g.src.first_label(set, image);
  uint32_t* word = c.masks.bits + int64_t{mask_set} * t.chunks * t.set_rows() +
                   int64_t{first_patch} * t.patch_rows + threadIdx.x;

  // Only an epilogue gives a row without taps anything but zeros.
  bool busy = live && (p.direction == Direction::kForward || p.has_bias ||
                       p.activation != Activation::kNone);
#pragma unroll 1
  for (int chunk = 0; chunk < t.chunks; ++chunk, word += t.set_rows()) {
    const uint32_t bits = live ? MatchChunk(g, t, Chunk(t, chunk), origin, labels, label) : 0;
    busy |= bits != 0;
    *word = live ? bits | kLiveBit : 0;
  }
  return busy;
}

// The whole block must call this.
__device__ __forceinline__ void CompareLabels(const Problem& p, const Gather& g, const Tiling& t,
                                              const Comparison& c, int block) {
  __shared__ int is_busy[kMaskThreads];
  int mask_set = block;
  const int first_patch = c.set_blocks.DivMod(mask_set) * c.block_patches;
  const Row row(t, threadIdx.x);
  const bool busy = p.labels == LabelType::kInt64
                        ? CompareRow<int64_t>(p, g, t, c, mask_set, first_patch, row)
                        : CompareRow<int32_t>(p, g, t, c, mask_set, first_patch, row);
  if (!p.has_pad_label) return;
  is_busy[threadIdx.x] = 0;
  const int count = __syncthreads_count(busy);
  const uint32_t lanes = __ballot_sync(kAllLanes, busy);
  if (t.may_list_rows) {
    if (threadIdx.x % 32 == 0)
      c.busy_threads[int64_t{block} * kMaskWarps + threadIdx.x / 32] = lanes;
    if (threadIdx.x == 0) c.busy_counts[block] = count;
  }
  // The first busy lane of each patch in a warp speaks for the others.
  const int lane = threadIdx.x % 32,
            start = max(row.patch * t.patch_rows - (int(threadIdx.x) - lane), 0);
  const uint32_t earlier = lanes & ((1u << lane) - 1);
  if (busy && earlier >> start == 0) atomicOr(&is_busy[row.patch], 1);
  __syncthreads();
  if (threadIdx.x < c.block_patches && first_patch + threadIdx.x < t.set_patches) {
    c.is_busy[mask_set * FlagsPerSet(t) + first_patch + threadIdx.x] = is_busy[threadIdx.x];
  }
}

}  // namespace rrconv::gemm
