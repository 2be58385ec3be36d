// Compares the labels once for all channels. In each *round*, a thread takes a row and its block
// whole patches. Most of the work is to find where things are, which the rounds of a block share.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

constexpr int kMaskThreads = 256, kMaskWarps = kMaskThreads / 32, kMostRounds = 8;
static_assert(kMaskThreads >= kMaxTileRows);

struct Comparison {
  LabelMasks masks;
  int64_t blocks = 0;  // 0 without labels
  int rounds;          // of a block
  int set_rounds;      // of all blocks of a set
  FastDivisor round_patches, set_blocks;
  FastDivisor sizes[3];  // of the destination
  // What the sort goes by: a flag for each patch, and if rows may be listed, a bit for each thread
  // and their number in each round.
  uint8_t* is_busy = nullptr;
  uint32_t* busy_threads = nullptr;
  int* busy_counts = nullptr;

  Comparison() = default;
  Comparison(const Problem& p, const Tiling& t, void* scratch);
};

RR_HOST_DEVICE int64_t FlagsPerSet(const Tiling& t) { return RoundUp(t.set_patches, 16); }

// After the comparison: if the tiling sorts, lists the busy patches or rows first.
cudaError_t LaunchSort(const Problem& p, const Tiling& t, const Comparison& c, cudaStream_t stream);

// The taps of a chunk, for a row whose window starts at `origin` of an image.
class ChunkTaps {
 public:
  __device__ __forceinline__ ChunkTaps(const Tiling& t, int number) : t_(t), chunk_(t, number) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const AxisMap& map = t.image_maps[i];
      const int taps = t.axes[i].chunk_taps;
      shifts_[i] = chunk_.first[i] * map.dilation;
      room_[i] =
          taps <= map.taps - chunk_.first[i] ? Max(map.src_size - (taps - 1) * map.dilation, 0) : 0;
    }
  }

  // A bit for each that reads `label`. It loads kAtOnce labels together.
  template <int kAtOnce, typename Label>
  __device__ __forceinline__ uint32_t Match(const Side& src, const Label* labels,
                                            const Origin& origin, Label label) const {
    const int sizes[3] = {src.depth, src.height, src.width};
    uint32_t inside = (1u << t_.chunk_taps) - 1, pixel = origin.image * src.label_steps.per_image;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int at = origin.at[i] + shifts_[i];
      pixel = pixel * sizes[i] + at;
      if (!InRange(at, room_[i])) inside &= ~Outside(i, at);
    }
    uint32_t bits = 0;
#pragma unroll 1
    for (int first = 0; first == 0 || (kAtOnce == kTapsAtOnce && first < t_.chunk_taps);
         first += kAtOnce) {
      Label seen[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Label* address = Advance(labels, pixel + t_.tap_pixels[first + i], sizeof(Label));
        seen[i] = TestBit(inside >> first, i) ? __ldg(address) : 0;
      }
      uint32_t matches = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (seen[i] == label) matches |= 1u << i;
      }
      bits |= matches << first;
    }
    return bits & inside;
  }

 private:
  // The taps that lie past the window or the image along an axis.
  __device__ __forceinline__ uint32_t Outside(int axis, int at) const {
    const AxisMap& map = t_.image_maps[axis];
    uint32_t bits = 0;
#pragma unroll 1
    for (int tap = 0; tap < t_.axes[axis].chunk_taps; ++tap, at += map.dilation) {
      if (chunk_.first[axis] + tap >= map.taps || !InRange(at, map.src_size))
        bits |= t_.first_taps[axis] << tap * t_.tap_shifts[axis];
    }
    return bits;
  }

  const Tiling& t_;
  const Chunk chunk_;
  int shifts_[3], room_[3];  // all taps exist where the first reads before the latter
};

struct PatchOrigins {
  Origin src, dst;
};

// Where a row's labels are.
struct RowLabels {
  int pixel;      // of its own, counted from the first of its set; -1 if there is none
  Origin origin;  // where its first tap reads

  __device__ __forceinline__ RowLabels(const Gather& g, const Tiling& t, const Comparison& c,
                                       const PatchOrigins& patch, const Row& row) {
    const int per_image = g.dst.label_steps.per_image;
    if (t.flat) {
      const int index = origin.image = patch.dst.at[2] + row.at[2];
#pragma unroll
      for (int i = 2; i >= 0; --i)
        origin.at[i] = c.sizes[i].DivMod(origin.image) + t.image_maps[i].origin;
      const int shared = per_image ? 0 : origin.image * int(g.dst.pixels());
      pixel = index < t.axes[2].map.count ? index - shared : -1;
      return;
    }
    int steps[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      steps[i] = row.at[i] * t.axes[i].map.step;
      origin.at[i] = patch.src.at[i] + row.at[i] * t.axes[i].map.stride;
    }
    pixel = Grid::Destination(t, per_image).Pixel(patch.dst, steps);
    origin.image = patch.src.image;
  }
};

// Writes the calling thread's rows of `count` patches, whose masks start at `words`. Returns a bit
// for each round in which its row has work to do.
template <typename Label, int kAtOnce>
__device__ __forceinline__ uint32_t CompareRows(const Problem& p, const Gather& g, const Tiling& t,
                                                const Comparison& c, int set,
                                                const PatchOrigins* patches, int count,
                                                uint32_t* words) {
  const Row row(t, threadIdx.x);
  if (row.patch >= c.round_patches) return 0;
  const Label* own =
      KeepInRegisters(static_cast<const Label*>(g.dst.labels) + g.dst.first_label(set, 0));
  const Label* sources =
      KeepInRegisters(static_cast<const Label*>(g.src.labels) + g.src.first_label(set, 0));
  // Only an epilogue gives a row without taps anything but zeros.
  const bool has_epilogue =
      p.direction == Direction::kForward || p.has_bias || p.activation != Activation::kNone;
  const uint32_t makes_busy = has_epilogue ? ~0u : ~kLiveBit;
  uint32_t busy = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < t.chunks; ++chunk, words += t.set_rows()) {
    const ChunkTaps taps(t, chunk);
#pragma unroll 1
    for (int n = row.patch, round = 0; n < count; n += c.round_patches, ++round) {
      const auto [pixel, origin] = RowLabels(g, t, c, patches[n], row);
      const Label label = __ldg(own + Max(pixel, 0));
      const bool live = pixel >= 0 && !IsPad(p, label);
      const uint32_t word =
          live ? taps.Match<kAtOnce>(g.src, sources, origin, label) | kLiveBit : 0;
      words[(n - row.patch) * t.patch_rows + threadIdx.x] = word;
      busy |= uint32_t{(word & makes_busy) != 0} << round;
    }
  }
  return busy;
}

// The whole block must call this.
__device__ __forceinline__ void CompareLabels(const Problem& p, const Gather& g, const Tiling& t,
                                              const Comparison& c, int block) {
  __shared__ PatchOrigins patches[kMaskThreads];
  __shared__ uint32_t busy_lanes[kMostRounds][kMaskWarps];
  int mask_set = block;
  const int first_round = c.set_blocks.DivMod(mask_set) * c.rounds;
  const int rounds = Min(c.rounds, c.set_rounds - first_round),
            first = first_round * c.round_patches;
  const int count = Min(rounds * c.round_patches, t.set_patches - first);
  int set = mask_set;
  const int stride_phase = t.stride_phases.DivMod(set);
  if (threadIdx.x < count) {
    const Patch patch = FindPatch(t, nullptr, first + threadIdx.x, INT_MAX, stride_phase);
    patches[threadIdx.x] = {patch.src, patch.dst};
  }
  __syncthreads();
  uint32_t* words =
      c.masks.bits + int64_t{mask_set} * t.chunks * t.set_rows() + int64_t{first} * t.patch_rows;
  const uint32_t busy =
      p.labels == LabelType::kInt64
          ? CompareRows<int64_t, kTapsAtOnce>(p, g, t, c, set, patches, count, words)
      : t.chunk_taps <= 4
          ? CompareRows<int32_t, 4>(p, g, t, c, set, patches, count, words)
          : CompareRows<int32_t, kTapsAtOnce>(p, g, t, c, set, patches, count, words);
  if (!t.sorts) return;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const uint32_t lanes = __ballot_sync(kAllLanes, busy >> round & 1);
    if (threadIdx.x % 32 == 0) busy_lanes[round][threadIdx.x / 32] = lanes;
  }
  __syncthreads();
  if (t.may_list_rows && threadIdx.x < rounds) {
    const int64_t round = int64_t{mask_set} * c.set_rounds + first_round + threadIdx.x;
    int rows = 0;
#pragma unroll
    for (int warp = 0; warp < kMaskWarps; ++warp)
      rows += __popc(c.busy_threads[round * kMaskWarps + warp] = busy_lanes[threadIdx.x][warp]);
    c.busy_counts[round] = rows;
  }
  if (threadIdx.x >= count) return;
  int round = threadIdx.x;
  const int begin = c.round_patches.DivMod(round) * t.patch_rows, end = begin + t.patch_rows;
  uint32_t any = 0;
#pragma unroll 1
  for (int row = begin; row < end; row = row / 32 * 32 + 32)
    any |=
        (busy_lanes[round][row / 32] & __funnelshift_lc(~0u, 0u, end - row / 32 * 32)) >> row % 32;
  c.is_busy[mask_set * FlagsPerSet(t) + first + threadIdx.x] = any != 0;
}

}  // namespace rrconv::gemm
