// The banded family's forward pass and input gradient. The kernel is the filter.
#include "cuda/depthwise/mma/banded/stack.cuh"

namespace rrconv::banded {
namespace {

// The kernel from a channel on, as a filter: the input gradient sees it turned by half a circle.
template <typename T>
__device__ __forceinline__ Pixels<const T> KernelAsFilter(const Plan& plan, int set, int channel) {
  const Problem& p = plan.p;
  const int step = plan.g.transposed ? -p.groups : p.groups;
  const int64_t first_tap = p.steps.kernel(set, 0) * p.taps() + plan.g.transposed * (p.taps() - 1);
  return {static_cast<const T*>(plan.b.kernel) + first_tap * p.groups + channel - plan.shift * step,
          step * p.width.taps,
          step,
          {0, p.height.taps, plan.shift, plan.shift + p.width.taps}};
}

// A lane's results, rounded, as pairs of rows: elements i and i + 2 of its sums share a word. They
// start as the residual.
template <typename T, int kBands>
class Results {
 public:
  using Pair = Packed<T, 2>;
  static constexpr int kPairs = kBands * kTileGroups * 2;

  // Pair (band, group, i), by its index in the order of `ForEachPair`.
  __device__ __forceinline__ Pair& operator[](int index) { return (&pairs_[0][0][0])[index]; }

  // Replaces the values of that pair which have a bit in `taken`.
  __device__ __forceinline__ void Take(int index, const Pair& values, uint32_t taken) {
    const int bit = SumBit(kBands, index / 2 / kTileGroups, index / 2 % kTileGroups, index % 2);
    const uint32_t mask = PairMasks(taken, bit);
    uint32_t& word = (*this)[index].words[0];
    word = values.words[0] & mask | word & ~mask;
  }

  __device__ __forceinline__ void Read(const uint32_t* staged) {
    ForEachPair(
        [&](Pair& pair, int band, int group, int i) { pair = {staged[Offset(band, group, i)]}; });
  }
  __device__ __forceinline__ void Write(uint32_t* staged) {
    ForEachPair([&](Pair& pair, int band, int group, int i) {
      staged[Offset(band, group, i)] = pair.words[0];
    });
  }

  // Takes the sums that have a bit in `taken`.
  __device__ __forceinline__ void Take(const Sums<kBands>& sums, uint32_t taken) {
    ForEachPair([&](Pair&, int band, int group, int i) {
      const float rows[2] = {sums[band][group][i], sums[band][group][i + 2]};
      Take((band * kTileGroups + group) * 2 + i, Pair::Round(rows), taken);
    });
  }

  __device__ __forceinline__ bool HasNan() {
    using Native = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    Native largest = {};
    ForEachPair([&](Pair& pair, int, int, int) {
      largest = __hmax2_nan(largest, reinterpret_cast<Native&>(pair));
    });
    return !__hbeq2(largest, largest);
  }

 private:
  static __device__ __forceinline__ int Offset(int band, int group, int i) {
    const SumPosition at(kBands, 0, 0, 0);
    return PlanePair(kBands, kTileWidth, at.row / 2) + at.column +
           PlanePair(kBands, kTileWidth, SumRow(kBands, band, i) / 2) + 8 * group;
  }

  template <typename F>
  __device__ __forceinline__ void ForEachPair(F f) {
    ForEachSum<kBands>([&](int band, int group, int i) {
      if (i < 2) f(pairs_[band][group][i], band, group, i);
    });
  }

  Pair pairs_[kBands][kTileGroups][2] = {};
};

// The epilogue's view of one label's sums, of which those with a bit in `*taken` have that label.
template <typename T, int kBands>
struct Outputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr int kPairs = Results<T, kBands>::kPairs;

  Results<T, kBands>& results;
  float bias;
  const uint32_t* taken;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) f(i / 2, i % 2, bias);
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand&, F f) const {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) f(i / 2, i % 2, results[i / 2][i % 2]);
  }
  __device__ __forceinline__ void Store(int i, const Vector& v) const {
    results.Take(i, v, *taken);
  }
};

template <typename T, int kBands>
__device__ __forceinline__ void Convolve(const Plan& plan, const Block& block, int index,
                                         int channel, int labels, Results<T, kBands>& results) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32;
  const float bias = block.Bias<T>(index, channel);
  const Operands<kBands> operands(plan, block, index, channel);
#pragma unroll 1
  for (const LabelRecord* label = block.Records(); label < block.Records() + labels; ++label) {
    Sums<kBands> sums = {};
    AddProduct<T>(operands, *label, sums);
    float pairs[Results<T, kBands>::kPairs][2];
    ForEachSum<kBands>([&](int band, int group, int i) {
      pairs[(band * kTileGroups + group) * 2 + i % 2][i / 2] = sums[band][group][i];
    });
    Finish(Epilogue::Of(p, plan.b), Outputs<T, kBands>{{}, results, bias, label->dst + lane},
           pairs);
  }

  if (p.has_residual) {  // No label has replaced the residual of a pixel under the pad label.
    uint32_t live = 0;
#pragma unroll 1
    for (int i = 0; i < labels; ++i) live |= block.Records()[i].dst[lane];
    results.Take({}, ~live);
  }
}

// Returns whether the scan chose stacks for the tile, whose results are then ready.
template <typename T>
__device__ __forceinline__ bool TryStacks(const Plan& plan, const Block& block, int index,
                                          int labels, bool& has_nan) {
  if constexpr (kHasWgmma) {
    // The shuffle tells the compiler that all lanes take the same branch.
    const int stacked =
        __shfl_sync(kAllLanes, labels > 0 && block.Records()->stacked ? labels : 0, 0);
    if (stacked == 2) has_nan |= ConvolveStacks<T, 2>(plan, block, index);
    if (stacked == 3) has_nan |= ConvolveStacks<T, 3>(plan, block, index);
    return stacked != 0;
  }
  return false;
}

// Stacks are compiled apart, since they would spill the registers of problems that have none.
template <typename T, int kBands, bool kHasStacks>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    GatherKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Block block(plan);
  if (!block.Start()) return;
  block.Load<4>(KernelAsFilter<T>(plan, block.set, block.first_channel),
                [&](int channel, int pair, int column) {
                  return block.Filter(channel) + FilterPair(pair) + column;
                });

  // The residual comes in and the results leave through the planes' memory.
  const auto staged = [&](int channel, int pair, int column) {
    return block.PlaneWords(channel) + PlanePair(kBands, kTileWidth, pair) + column;
  };
  bool has_nan = false;
  block.ForEachTile(block.FirstTile(0), block.FirstTile(1), [&](int index, int labels) {
    Results<T, kBands> results;
    if (!kHasStacks && p.has_residual) {  // With a residual, a warp has only one channel.
      block.Load<2>(block.TileOf(static_cast<const T*>(plan.b.residual), p.steps.residual,
                                 block.TileAt(index)),
                    staged);
      __syncthreads();
      results.Read(block.PlaneWords(threadIdx.x / 32));
      __syncthreads();
    }
    block.LoadTile<5, T>(block.TileAt(index), labels);
    __syncthreads();
    if (!kHasStacks || !TryStacks<T>(plan, block, index, labels, has_nan)) {
#pragma unroll 1
      for (int channel = threadIdx.x / 32; channel < plan.rounds * kWarps; channel += kWarps) {
        if (block.first_channel + channel >= p.groups) break;
        Convolve(plan, block, index, channel, labels, results);
        has_nan |= results.HasNan();
        __syncwarp();
        results.Write(block.PlaneWords(channel));
        results = {};
      }
    }
    __syncthreads();
    block.Store(block.TileOf(static_cast<T*>(plan.g.result), p.dense_steps(), block.TileAt(index)),
                staged);
    __syncthreads();
  });
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueHalves(plan, kThreads, stream, [&](auto zero) {
    using T = decltype(zero);
    if (plan.stack.vectors > 0) return GatherKernel<T, 2, true>;
    return plan.bands == 1 ? GatherKernel<T, 1, false> : GatherKernel<T, 2, false>;
  });
}

}  // namespace rrconv::banded
