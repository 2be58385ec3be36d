// The diagonal family's forward pass and input gradient.
#include "cuda/depthwise/mma/diagonal/track.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::diagonal {
namespace {

// A warp's weights, and the sums of the result rows that the window spans. Lane 4 * r + t has the
// channels 2 * t and 2 * t + 1 of pixel r of each run.
template <typename T, int kDepth, int kSide, int kStride>
class RollingRows {
 public:
  __device__ __forceinline__ RollingRows(const Plan& plan, const Block& block) {
    const Problem& p = plan.p;
    const int lane = threadIdx.x % 32, r = lane / 4, t = lane % 4;
    const int last = kDepth * kSide * kSide - 1, step = (plan.g.transposed ? -2 : 2) * p.groups;
    const T* first = static_cast<const T*>(plan.b.kernel) +
                     p.steps.kernel(block.set, 0) * p.kernel_size() +
                     (plan.g.transposed ? last * p.groups : 0) + FirstChannel(p, block);
    masks_ = PinnedAddress(Window{kDepth, kSide, kStride}.masks() + r * sizeof(uint64_t));
    results_ =
        PinnedAddress(r * kSumsPitch + (threadIdx.x / 32 * kWarpChannels + 2 * t) * sizeof(float));
    const uint32_t on_diagonal = r / 2 != t ? 0 : r % 2 ? 0xffff0000 : 0xffff;
#pragma unroll
    for (int i = 0; i < kAges * kColumns; ++i) {
      constexpr Window kWindow = {kDepth, kSide, kStride};
      const int age = i / kColumns, column = i % kColumns;
      if (column >= kWindow.ColumnsAt(age)) continue;
      weights_[age][column] =
          Packed<T, 2>::Load(Advance(first, kWindow.Tap(age, column), step)).words[0] & on_diagonal;
    }
  }

  __device__ __forceinline__ void BeginTrack(const Plan& plan, const Block& block,
                                             const Track& track) {
    const Problem& p = plan.p;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Run run(plan, Min(track.first_run + i, plan.runs_per_set - 1));
      const auto bias = LoadBias<T, 2>(p, plan.b, block.set, run.image, FirstChannel(p, block));
      // Factors come before the bias, which the epilogue then adds.
      for (int c = 0; c < 2; ++c) bias_[2 * i + c] = p.given_factors() ? 0 : bias[c];
    }
#pragma unroll
    for (auto& row : sums_) memcpy(row, bias_, sizeof(bias_));
  }

  // Adds the step at this offset, and writes the row that it finishes to another.
  template <Masking kMasking>
  __device__ __forceinline__ void Step(int offset, bool has_source, int results) {
    // Each sum moves to the next row's registers as part of its first `mma`.
    float sums[kAges][4];
    memcpy(sums[0], bias_, sizeof(bias_));
    memcpy(sums[1], sums_, sizeof(sums_));
    if (has_source) Add<kMasking>(offset, sums);
    memcpy(sums_, sums, sizeof(sums_));
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      *AtSharedAddress<float2>(results_ + results + run * kRun * kSumsPitch) = {
          sums[kAges - 1][2 * run], sums[kAges - 1][2 * run + 1]};
    }
  }

 private:
  static constexpr int kColumns = kDepth * kStride * kSide, kAges = CeilDiv(kSide, kStride);

  static __device__ __forceinline__ int FirstChannel(const Problem& p, const Block& block) {
    const int thread = FreshThreadIndex();
    return Min(block.channel + thread / 32 * kWarpChannels, p.groups - kWarpChannels) +
           thread % 4 * 2;
  }

  template <Masking kMasking>
  __device__ __forceinline__ void Add(int offset, float (&sums)[kAges][4]) const {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    // The `and` changes no tap's bit, but ptxas merges no tests of a word that comes from a load.
    uint32_t words[2][2];
#pragma unroll
    for (int run = 0; kMasking != Masking::kNone && run < 2; ++run) {
      const uint2 mask = AtSharedAddress<uint2>(masks_ + offset)[run * kRun];
      words[run][0] = mask.x & INT32_MAX, words[run][1] = mask.y & INT32_MAX;
    }
    uint32_t source[2 * kColumns];  // [column][run]
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      const uint32_t address = sources_(offset, column);
      column + 1 < kColumns ? LoadMatricesAt<4>(source + 2 * column, address)
                            : LoadMatricesAt<2>(source + 2 * column, address);
    }
    uint32_t kept[2 * kColumns];
#pragma unroll
    for (int age = kAges - 1; age >= 0; --age) {
#pragma unroll
      for (int i = 0; i < 2 * kColumns && (kMasking == Masking::kByRow || age == kAges - 1); ++i) {
        const int run = i / kColumns, column = i % kColumns;
        const int bit = kWindow.Bit(kMasking == Masking::kByRow ? age : kAges, column);
        const bool counts = kMasking == Masking::kNone || TestBit(words[run][bit / 32], bit % 32);
        kept[2 * column + run] = counts ? source[2 * column + run] : 0;
      }
#pragma unroll
      for (int column = 0; column < kWindow.ColumnsAt(age); column += 2) {
        column + 1 < kWindow.ColumnsAt(age)
            ? Mma(T(), sums[age], kept + 2 * column, weights_[age] + column)
            : HalfMma(T(), sums[age], kept + 2 * column, weights_[age][column]);
      }
    }
  }

  const SourceAddresses<kDepth, kSide, kStride, false> sources_;
  uint32_t masks_, results_;  // this lane's addresses
  uint32_t weights_[kAges][kColumns];
  float bias_[4], sums_[kAges - 1][4];  // the newest row first
};

constexpr uint32_t kAllRows = (1 << kChunkSteps) - 1;
constexpr int kThreadChannels = 4, kPixelThreads = kSliceChannels / kThreadChannels;

// What a thread finishes: four channels of one pixel in each row of the track. Code that few calls
// reach finds it anew, so that it takes no registers from the others.
struct ThreadResults {
  int set, image, first_pixel, channel;
  int rows;  // 0 if it lies outside the result

  __device__ __forceinline__ ThreadResults(const Plan& plan, int track_index) {
    const Side& dst = plan.g.dst;
    const Block block(plan);
    const Track track(plan, track_index);
    const int thread = FreshThreadIndex(), pixel = thread / kPixelThreads;
    const Run run(plan, track.first_run + pixel / kRun);
    const int x = run.x + pixel % kRun;
    set = block.set, image = run.image;
    first_pixel = (run.z * dst.height + track.y) * dst.width + x;
    channel = block.channel + thread % kPixelThreads * kThreadChannels;
    rows = run.exists && x < dst.width && channel < plan.p.groups ? track.rows : 0;
  }

  // The index of its first pixel, or element, in an array with these steps.
  __device__ __forceinline__ int64_t Pixel(const Plan& plan, BatchSteps steps) const {
    return steps(set, image) * plan.g.dst.pixels() + first_pixel;
  }
  __device__ __forceinline__ int64_t Element(const Plan& plan, BatchSteps steps) const {
    return Pixel(plan, steps) * plan.p.groups + channel;
  }
};

template <typename F>
__device__ __forceinline__ void ForEachSum(F f) {
#pragma unroll
  for (int i = 0; i < kChunkSteps * kThreadChannels; ++i)
    f(i / kThreadChannels, i % kThreadChannels);
}

// The epilogue's view of a thread's sums in a chunk, whose first is the track's row `top`.
template <typename T>
struct ChunkOutputs : BasicOutputs {
  using Vector = Packed<T, kThreadChannels>;
  static constexpr bool kAddsBias = false, kScales = true, kKeepsSums = true;

  const Plan& plan;
  T* result;  // in the track's first row
  int track, rows, top;
  uint32_t live;  // a bit for each row that is not under the pad label

  __device__ __forceinline__ bool Exists(int i) const { return InRange(top + i, rows); }
  template <typename V>
  __device__ __forceinline__ V* InRow(V* first, int i) const {
    return Advance(first, top + i, plan.g.dst.width * plan.p.groups * sizeof(T));
  }

  template <typename F>
  __device__ __forceinline__ void ReadFactors(const Operand& factors, F f) const {
    const ThreadResults own(plan, track);
    const float* first = static_cast<const float*>(factors.data) + own.Pixel(plan, factors.steps);
    float values[kChunkSteps];
#pragma unroll
    for (int i = 0; i < kChunkSteps; ++i)
      values[i] = Exists(i) ? __ldg(first + (top + i) * plan.g.dst.width) : 0;
    ForEachSum([&](int i, int c) { f(i, c, values[i]); });
  }
  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
    const ThreadResults own(plan, track);
    const Vector values =
        Vector::LoadIf(rows > 0, static_cast<const T*>(bias.data) +
                                     bias.steps(own.set, own.image) * plan.p.groups + own.channel);
    ForEachSum([&](int i, int c) { f(i, c, values[c]); });
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
    const T* first = static_cast<const T*>(residual.data) +
                     ThreadResults(plan, track).Element(plan, residual.steps);
    Vector values[kChunkSteps];
#pragma unroll
    for (int i = 0; i < kChunkSteps; ++i) values[i] = Vector::LoadIf(Exists(i), InRow(first, i));
    ForEachSum([&](int i, int c) { f(i, c, values[i][c]); });
  }
  __device__ __forceinline__ bool AllLive() const { return live == kAllRows; }
  __device__ __forceinline__ bool Live(int i) const { return TestBit(live, i); }

  __device__ __forceinline__ void Keep(void* kept,
                                       const float (&sums)[kChunkSteps][kThreadChannels]) const {
    T* first =
        static_cast<T*>(kept) + ThreadResults(plan, track).Element(plan, plan.p.dense_steps());
#pragma unroll
    for (int i = 0; i < kChunkSteps; ++i)
      Vector::Round(sums[i]).StoreIf(Exists(i), InRow(first, i));
  }
  __device__ __forceinline__ void Store(int i, const Vector& vector) const {
    vector.StoreIf(Exists(i), InRow(result, i));
  }
};

// Returns whether any result may be NaN.
template <typename T>
__device__ __forceinline__ bool StoreChunk(const ChunkOutputs<T>& outputs, uint32_t address) {
  float sums[kChunkSteps][kThreadChannels];
#pragma unroll
  for (int i = 0; i < kChunkSteps; ++i) {
    const float4 quad = *AtSharedAddress<float4>(address + i * kPixels * kSumsPitch);
    memcpy(sums[i], &quad, sizeof(quad));
  }
  return Finish(Epilogue::Of(outputs.plan.p, outputs.plan.b), outputs, sums);
}

// A bit for each step of the chunk at `masks`: whether it finishes a live result of this thread's.
template <int kStepBytes>
__device__ __forceinline__ uint32_t FinishesLive(int masks) {
  const int own = masks + FreshThreadIndex() / kPixelThreads * sizeof(uint64_t);
  uint32_t live = 0;
#pragma unroll
  for (int i = 0; i < kChunkSteps; ++i) {
    live |= *Shared<uint32_t>(own + i * kStepBytes) >> kOldestLiveBit << i;
  }
  return live;
}

template <bool kLabelled, bool kVotes, typename T, int kDepth, int kSide, int kStride>
__device__ __forceinline__ void Walk(const Plan& plan, const Block& block, int index,
                                     RollingRows<T, kDepth, kSide, kStride>& rows) {
  using Steps = Ring<kDepth, kSide, kStride, 0>;
  const Track track(plan, index);
  // Steps above the image would add nothing.
  constexpr int kOldest = CeilDiv(kSide, kStride) - 1;
  const int first = Max(Min(StepsInside<kStride>(plan, track).begin, kOldest), 0);
  const int end = track.rows + kOldest;
  Steps ring(plan, block, track, first, end);
  rows.BeginTrack(plan, block, track);
  const ThreadResults own(plan, index);
  constexpr int kSums = Window{kDepth, kSide, kStride}.RingBytes(0);
  T* result =
      KeepInRegisters(static_cast<T*>(plan.g.result) + own.Element(plan, plan.p.dense_steps()));
  const uint32_t sums = PinnedAddress(kSums + threadIdx.x / kPixelThreads * kSumsPitch +
                                      threadIdx.x % kPixelThreads * sizeof(float4));
  bool has_nan = false;
  uint32_t live = kAllRows;
#pragma unroll 1
  for (int step = first, turn = 0;; step += kChunkSteps, turn ^= kChunkSumsBytes) {
    const int offset = ring.Next(), top = step - kChunkSteps - kOldest;
    if (step > first && top > -kChunkSteps)
      has_nan |= StoreChunk<T>({{}, plan, result, index, own.rows, top, live},
                               sums + (turn ^ kChunkSumsBytes));
    if (step >= end) break;
    const Range inside = StepsInside<kStride>(plan, track);
    const int sources_begin = inside.begin - step;
    int sources_end = inside.end - step;
    const auto add = [&](auto masking) {
      return [&](int i, bool has_source) {
        rows.template Step<decltype(masking)::value>(offset + i * Steps::kStepBytes, has_source,
                                                     kSums + turn + i * kPixels * kSumsPitch);
      };
    };
    if constexpr (kVotes) {
      if (plan.p.has_pad_label)
        live = FinishesLive<Steps::kStepBytes>(offset + Window{kDepth, kSide, kStride}.masks());
      const MaskVote<kDepth, kSide, kStride, Steps::kStepBytes> vote(offset);
      if (!vote.has_pairs) sources_end = 0;
      if (!vote.rows_differ && IsWholeChunk(end - step, sources_begin, sources_end)) {
        vote.skips
            ? ForEachStep(kChunkSteps, 0, kChunkSteps, add(MaskingConstant<Masking::kOnce>()))
            : ForEachStep(kChunkSteps, 0, kChunkSteps, add(MaskingConstant<Masking::kNone>()));
        continue;
      }
    }
    constexpr Masking kMasking = kLabelled ? Masking::kByRow : Masking::kNone;
    ForEachStep(end - step, sources_begin, sources_end, add(MaskingConstant<kMasking>()));
  }
  AwaitCopies();
  if (has_nan) ReportNan(plan.b);
}

template <typename T, int kDepth, int kSide, int kStride, bool kLabelled, bool kVotes>
__global__ void __launch_bounds__(kThreads, Window{kDepth, kSide, kStride}.BlocksPerSm(false))
    GatherKernel(const __grid_constant__ Plan plan) {
  const Block block(plan);
  RollingRows<T, kDepth, kSide, kStride> rows(plan, block);
  int index = block.split;
#pragma unroll 1
  do {
    Walk<kLabelled, kVotes>(plan, block, index, rows);
    if (kLabelled) break;  // a loop would spill its registers
    __syncthreads();
  } while ((index += plan.splits) < plan.tracks_per_set);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueTracks(plan, stream, [&](auto zero, auto depth, auto side, auto stride) {
    using T = decltype(zero);
    if (!plan.p.labelled())
      return GatherKernel<T, depth.value, side.value, stride.value, false, false>;
    return plan.votes ? GatherKernel<T, depth.value, side.value, stride.value, true, true>
                      : GatherKernel<T, depth.value, side.value, stride.value, true, false>;
  });
}

}  // namespace rrconv::diagonal
