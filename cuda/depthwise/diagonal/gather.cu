// The diagonal family's forward pass and input gradient.
#include "cuda/common/element.cuh"
#include "cuda/depthwise/diagonal/track.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::diagonal {
namespace {

// A warp's weights, and the sums of the result rows that the window spans. Lane 4 * r + t has the
// channels 2 * t and 2 * t + 1 of pixel r of each run.
template <typename T, int kDepth, int kSide, bool kLabelled>
class RollingRows {
 public:
  __device__ __forceinline__ RollingRows(const Plan& plan, const Block& block) {
    const Problem& p = plan.p;
    const int lane = threadIdx.x % 32, r = lane / 4, t = lane % 4;
    const int channel = Min(block.channel + threadIdx.x / 32 * kWarpChannels, p.groups - kWarpChannels);
    const int last = kSide * kColumns - 1, step = (plan.g.transposed ? -2 : 2) * p.groups;
    const T* first = static_cast<const T*>(plan.b.kernel) + p.steps.kernel(block.set, 0) * p.kernel_size() +
                     (plan.g.transposed ? last * p.groups : 0) + channel + 2 * t;
    masks_ = PinnedAddress(Window{kDepth, kSide}.masks() + r * sizeof(uint64_t));
    results_ = PinnedAddress(r * kSumsPitch + (threadIdx.x / 32 * kWarpChannels + 2 * t) * sizeof(float));
    const uint32_t on_diagonal = r / 2 != t ? 0 : r % 2 ? 0xffff0000 : 0xffff;
#pragma unroll
    for (int tap = 0; tap <= last; ++tap) {
      weights_[tap / kSide % kSide][tap / (kSide * kSide) * kSide + tap % kSide] =
          Packed<T, 2>::Load(Advance(first, tap, step)).words[0] & on_diagonal;
    }
  }

  // Adds the step at this offset, and writes the row that it finishes to another.
  __device__ __forceinline__ void Step(int offset, bool has_source, int results) {
    uint64_t masks[2] = {};
    bool is_full = true;
    if constexpr (kLabelled) {
      const uint64_t* all = AtSharedAddress<uint64_t>(masks_ + offset);
      masks[0] = all[0], masks[1] = all[kRun];
      is_full = __all_sync(kAllLanes, (masks[0] & masks[1]) == FullMask<kDepth, kSide>());
      has_source = __any_sync(kAllLanes, (masks[0] | masks[1]) != 0);
    }
    float* finished = AtSharedAddress<float>(results_ + results);
    if (!has_source) return Roll(finished, [](auto&) { __syncwarp(); });
    if (is_full) return Roll(finished, [&](auto& sums) { Add<false>(offset, masks, sums); });
    Roll(finished, [&](auto& sums) { Add<true>(offset, masks, sums); });
  }

 private:
  static constexpr int kColumns = kDepth * kSide;

  // Each sum moves to the next row's registers as part of its first `mma`.
  template <typename F>
  __device__ __forceinline__ void Roll(float* finished, F add) {
    float sums[kSide][4] = {};
    memcpy(sums[1], sums_, sizeof(sums_));
    add(sums);
    memcpy(sums_, sums, sizeof(sums_));
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      *reinterpret_cast<float2*>(finished + run * kRun * kSumsPitch / sizeof(float)) = {
          sums[kSide - 1][2 * run], sums[kSide - 1][2 * run + 1]};
    }
  }

  template <bool kMasked>
  __device__ __forceinline__ void Add(int offset, const uint64_t (&masks)[2], float (&sums)[kSide][4]) const {
    constexpr Window kWindow = {kDepth, kSide};
    // The `and` changes no bit, but ptxas merges no tests of a word that comes straight from a load.
    uint32_t words[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = (masks[i / 2] & FullMask<kDepth, kSide>()) >> i % 2 * 32;
    uint32_t source[2 * kColumns];  // [column][run]
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      const uint32_t address = sources_(offset, column);
      column + 1 < kColumns ? LoadMatricesAt<4>(source + 2 * column, address) : LoadMatricesAt<2>(source + 2 * column, address);
    }
#pragma unroll
    for (int age = kSide - 1; age >= 0; --age) {
      uint32_t kept[2 * kColumns];
#pragma unroll
      for (int i = 0; i < 2 * kColumns; ++i) {
        const int run = i / kColumns, column = i % kColumns, bit = kWindow.Bit(age, column);
        const uint32_t pair = source[2 * column + run];
        kept[2 * column + run] = !kMasked || TestBit(words[run][bit / 32], bit % 32) ? pair : 0;
      }
#pragma unroll
      for (int column = 0; column + 1 < kColumns; column += 2) Mma(T(), sums[age], kept + 2 * column, weights_[age] + column);
      HalfMma(T(), sums[age], kept + 2 * (kColumns - 1), weights_[age][kColumns - 1]);
    }
  }

  const SourceAddresses<kDepth, kSide, false> sources_;
  uint32_t masks_, results_;  // this lane's addresses
  uint32_t weights_[kSide][kColumns];
  float sums_[kSide - 1][4] = {};  // the newest row first
};

// A thread finishes four channels of one pixel in each row.
struct Column {
  static constexpr int kChannels = 4, kLanes = kSliceChannels / kChannels;

  int pixel, channel;
  Run run;

  __device__ __forceinline__ Column(const Plan& plan, const Block& block, const Track& track)
      : pixel(threadIdx.x / kLanes), channel(block.channel + threadIdx.x % kLanes * kChannels),
        run(plan, track.first_run + pixel / kRun) {}

  __device__ __forceinline__ int x() const { return run.x + pixel % kRun; }
  __device__ __forceinline__ int Rows(const Plan& plan, const Track& track) const {
    return run.exists && x() < plan.g.dst.width && channel < plan.p.groups ? track.rows : 0;
  }
  __device__ __forceinline__ int Pixel(const Plan& plan, int y) const {
    return (run.z * plan.g.dst.height + y) * plan.g.dst.width + x();
  }
};

// Takes the sums of a chunk, whose first is the track's row `top`, through the epilogue. Returns
// whether any result may be NaN.
template <typename T>
__device__ __forceinline__ bool StoreChunk(const Plan& plan, const Block& block, const Track& track,
                                           const Column& column, int top, int offset) {
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const int begin = Max(-top, 0), end = Min(column.Rows(plan, track) - top, kChunkSteps);
  if (begin >= end) return false;
  const int pixel = column.Pixel(plan, track.y + top);
  const uint32_t stored = (1u << end) - (1u << begin);
  uint32_t live = stored;
  float sums[kChunkSteps][Column::kChannels];
#pragma unroll
  for (int i = 0; i < kChunkSteps; ++i) {
    const float4 quad = Shared<float4>(offset + (i * kPixels + column.pixel) * kSumsPitch)[threadIdx.x % Column::kLanes];
    memcpy(sums[i], &quad, sizeof(quad));
  }
#pragma unroll 1
  for (int i = begin; p.has_pad_label && i < end; ++i) {
    const int64_t index = dst.first_label(block.set, column.run.image) + pixel + i * dst.width;
    live &= ~(uint32_t{IsPad(p, LoadLabel(p.labels, dst.labels, index))} << i);
  }
  const ThreadPixels at = {block.set, column.run.image, column.channel, int64_t{pixel} * p.groups + column.channel,
                           stored, live, pixel, dst.width};
  const int pitch = dst.width * p.groups * sizeof(T);
  return FinishPixels<T, /*kStartedFromBias=*/false>(plan, at, [&](auto* base, int i) { return Advance(base, i, pitch); }, sums);
}

template <typename T>
__device__ __noinline__ void MendNans(const Plan& plan) {
  const Problem& p = plan.p;
  const Block block(plan);
  const Track track(plan, block.split);
  const Column column(plan, block, track);
  for (int row = 0; row < column.Rows(plan, track); ++row) {
    const int pixel = column.run.image * plan.g.dst.pixels() + column.Pixel(plan, track.y + row);
    T* results = static_cast<T*>(plan.g.result) + (block.set * p.images * plan.g.dst.pixels() + pixel) * p.groups;
#pragma unroll 1
    for (int c = column.channel; c < column.channel + Column::kChannels; ++c) {
      if (__hisnan(results[c])) results[c] = ElementValue<T>(p, plan.b, plan.g, block.set, pixel, c);
    }
  }
}

template <typename T, int kDepth, int kSide, bool kLabelled, int kB>
__global__ void __launch_bounds__(kThreads, kB)
    GatherKernel(const __grid_constant__ Plan plan) {
  using Steps = Ring<kDepth, kSide, false>;
  const Block block(plan);
  const Track track(plan, block.split);
  // Steps above the image would only add zeros to zeros.
  const int first = Max(Min(-track.SourceRow(plan, 0), kSide - 1), 0), end = track.rows + kSide - 1;
  Steps ring(plan, block, track, first, end);
  RollingRows<T, kDepth, kSide, kLabelled> rows(plan, block);
  const Column column(plan, block, track);
  constexpr int kSums = Window{kDepth, kSide}.RingBytes(false);
  bool has_nan = false;
#pragma unroll 1
  for (int step = first, turn = 0;; step += kChunkSteps, turn ^= kChunkSumsBytes) {
    const int offset = ring.Next();
    if (step > first) {
      has_nan |= StoreChunk<T>(plan, block, track, column, step - kChunkSteps - (kSide - 1), kSums + (turn ^ kChunkSumsBytes));
    }
    if (step >= end) break;
#pragma unroll 1
    for (int i = 0; i < Min(end - step, kChunkSteps); ++i) {
      rows.Step(offset + i * Steps::kStepBytes, InRange(track.SourceRow(plan, step + i), plan.g.src.height),
                kSums + turn + i * kPixels * kSumsPitch);
    }
  }
  AwaitCopies();
  if (has_nan) MendNans<T>(plan);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueTracks(plan, stream, [&](auto zero, auto depth, auto side) {
    using T = decltype(zero);
    if (getenv("B3")) return plan.p.labelled() ? GatherKernel<T, depth.value, side.value, true, 3> : GatherKernel<T, depth.value, side.value, false, 3>;
    return plan.p.labelled() ? GatherKernel<T, depth.value, side.value, true, 4> : GatherKernel<T, depth.value, side.value, false, 4>;
  });
}

}  // namespace rrconv::diagonal
