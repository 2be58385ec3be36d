// The forward pass and the input gradient of a tile whose two or three labels are scattered, so
// that each needs the whole product. On Hopper one `wgmma` then serves them all, at a higher rate
// than `mma` has.
//
// A warpgroup takes one channel at a time, and each of its warps one group of columns. It first
// copies the plane into a *stack*, once for each label and with the other labels' pixels cleared:
//
//   4 columns:   | zeros | pair 7: A B C | pair 8: A B C | ... | pair 23: A B C | zeros |
//                        |<------------ 16 pairs ------------>|
//
// Any 16 pairs, with all their labels, are a right operand, which moves on a pair at each step.
// Neighbouring runs of four columns share their zeros.
//
// On an H100 at 31x31 with three labels, the L1 pipe is 65% busy and the tensor pipe 52%. The main
// loop takes under three fifths of the time.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/depthwise/mma/banded/product.cuh"

namespace rrconv::banded {

// Element [0][f][2 * h + e] is row h of a lane's *entry* 2 * f + e.
template <int kLabels>
using StackSums = float[1][2 * kLabels][4];

// Where the calling lane's entries lie, all in one column. Each is a pair of rows under one label.
template <int kLabels>
class Entries {
 public:
  static constexpr int kCount = 4 * kLabels;

  __device__ __forceinline__ int Column() const { return thread_ / 4 % kTileWidth; }
  __device__ __forceinline__ int Pair(int i) const { return Number(i) / kLabels; }

  // Bit 2 * i + h says that row h of entry i has that entry's label.
  __device__ __forceinline__ uint32_t Taken(const LabelRecord* records) const {
    uint32_t taken = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t word = records[Number(i) % kLabels].dst[Column() % 8 * 4 + Pair(i) / 4];
      taken |= (word >> Column() / 8 * 8 + Pair(i) % 4 * 2 & 3) << 2 * i;
    }
    return taken;
  }

  // Where the results of entry i leave, in a plane's memory.
  template <typename T>
  __device__ __forceinline__ T* Results(uint32_t* plane, int i) const {
    return reinterpret_cast<T*>(plane + PlanePair(2, kTileWidth, Pair(i)) + Column());
  }

 private:
  // Among the columns of the product, which are numbered (pair, label).
  __device__ __forceinline__ unsigned Number(int i) const {
    return i / 2 * 8 + 2 * (thread_ % 4) + i % 2;
  }

  unsigned thread_ = FreshThreadIndex();
};

// The epilogue's view of the sums.
template <typename T, int kLabels>
struct StackOutputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr bool kAddsResidual = false;

  uint32_t* plane;
  uint32_t taken;
  float bias;
  Entries<kLabels> entries;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
#pragma unroll
    for (int i = 0; i < 2 * Entries<kLabels>::kCount; ++i) f(i / 2, i % 2, bias);
  }
  __device__ __forceinline__ void Store(int i, const Vector& rows) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      uint16_t* result = entries.template Results<uint16_t>(plane, i) + h;
      if (TestBit(taken, 2 * i + h)) *result = rows.words[0] >> 16 * h;
    }
  }
};

// A thread copies a pair of rows of one group. There are no more of those than threads.
template <int kLabels>
__device__ __forceinline__ void FillStack(const Plan& plan, const Block& block, int channel,
                                          int stack) {
  static_assert(kTileGroups * kPlaneSize / 2 <= kWarpgroupThreads);
  const StackLayout& layout = plan.stack;
  int v = FreshThreadIndex() % kWarpgroupThreads;
  const int pair = layout.box.top / 2 + layout.pairs.DivMod(v), group = layout.box.left / 8 + v;
  if (v >= kTileGroups) return;
  const uint4* source =
      reinterpret_cast<const uint4*>(block.PlaneWords(channel) + PlaneOrigin(plan, layout.box) +
                                     PlanePair(2, plan.plane_pitch, pair) + 8 * group);
  const uint4 runs[2] = {source[0], source[1]};
  uint4 masks[kLabels];
#pragma unroll
  for (int label = 0; label < kLabels; ++label) {
    masks[label] = *reinterpret_cast<const uint4*>(block.Records()[label].src[pair]);
  }
#pragma unroll
  for (int i = 0; i < 2 * kLabels; ++i) {
    const int run = i / kLabels, label = i % kLabels;
    const auto keep = [&](uint32_t uint4::* column) {
      return runs[run].*column & HalfMasks(masks[label].*column << group, 0, 2 * run, 2 * run + 1);
    };
    Shared<uint4>(stack)[((2 * v + run) * layout.pitch + pair) * kLabels + label] = {
        keep(&uint4::x), keep(&uint4::y), keep(&uint4::z), keep(&uint4::w)};
  }
}

// A warpgroup waits for its products every few steps. The others on its multiprocessor fill the
// gaps.
template <typename T, int kLabels>
__device__ __forceinline__ void AddStack(const Plan& plan, const uint32_t* filter, int stack,
                                         StackSums<kLabels>& sums) {
  constexpr int kWords = 2 * kTileGroups;
  const int thread = FreshThreadIndex(), lane = thread % 32,
            run_vectors = plan.stack.pitch * kLabels;
  const uint32_t* diagonals[kTileGroups];
  uint32_t previous[kWords] = {};
#pragma unroll
  for (int v = 0; v < kTileGroups; ++v) {
    // Diagonals -1 and 5 hold only zeros, and stand for those beyond them.
    const int diagonal = plan.stack.box.left / 8 + v - thread / 32 % 4;
    diagonals[v] = filter + FilterPair(0) + 8 * Max(-1, Min(diagonal, 5)) + lane % 4 - lane / 4;
  }
  const uint64_t sources = KMajorDescriptor(stack, run_vectors);
#pragma unroll 1
  for (int first = 0; first < plan.steps(); first += kStackSteps) {
    uint32_t weights[kStackSteps][2 * kWords];
#pragma unroll
    for (int step = 0; step < kStackSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        // The sums' odd rows see the filter one row later.
        const uint32_t word = diagonals[i / 2][step * kFilterPitch + 4 * (i % 2)];
        weights[step][2 * i] = word;
        weights[step][2 * i + 1] = __byte_perm(previous[i], word, 0x5432);
        previous[i] = word;
      }
    }
    for (const uint32_t*& diagonal : diagonals) diagonal += kStackSteps * kFilterPitch;
    FenceAccumulators(sums);
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kStackSteps * kTileGroups; ++i) {
      const int step = i / kTileGroups, v = i % kTileGroups;
      NarrowWgmma<T>(sums[0], weights[step] + 4 * v,
                     MovedOn(sources, (first + step) * kLabels + 2 * v * run_vectors));
    }
    WgmmaCommit();
    WgmmaWait<0>();
    FenceAccumulators(sums);
  }
}

// Replaces the block's planes with their results, and returns whether any may be NaN. The whole
// block must call this.
template <typename T, int kLabels>
__device__ __forceinline__ bool ConvolveStacks(const Plan& plan, const Block& block, int index) {
  const int warpgroup = Warpgroup(), stack = plan.stack.Start(warpgroup);
  for (int i = FreshThreadIndex() % kWarpgroupThreads; i < plan.stack.vectors;
       i += kWarpgroupThreads) {
    Shared<uint4>(stack)[i] = {};
  }
  const uint32_t taken = Entries<kLabels>().Taken(block.Records());
  const int channels = Min(plan.rounds * kWarps, plan.p.groups - block.first_channel);
  bool has_nan = false;
#pragma unroll 1
  for (int channel = warpgroup; channel < channels; channel += kStacks) {
    const float bias = block.Bias<T>(index, channel);
    SyncWarpgroup(warpgroup);
    FillStack<kLabels>(plan, block, channel, stack);
    FenceAsyncProxy();
    SyncWarpgroup(warpgroup);
    StackSums<kLabels> sums = {};
    AddStack<T, kLabels>(plan, block.Filter(channel), stack, sums);
    float rows[Entries<kLabels>::kCount][2];
#pragma unroll
    for (int i = 0; i < 2 * Entries<kLabels>::kCount; ++i) {
      rows[i / 2][i % 2] = sums[0][i / 4][i % 2 * 2 + i / 2 % 2];
    }
    const StackOutputs<T, kLabels> outputs = {{}, block.PlaneWords(channel), taken, bias};
    has_nan |= Finish(Epilogue::Of(plan.p, plan.b), outputs, rows);
  }
  return has_nan;
}

}  // namespace rrconv::banded
