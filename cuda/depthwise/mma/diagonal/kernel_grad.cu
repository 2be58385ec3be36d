// The diagonal family's kernel gradient.
//
// Here an `mma` sums over the 16 pixels. It gives the products of each channel of two columns with
// each channel of a row of the cotangent, of which the diagonals are two taps' gradients. At
// stride 1 the columns are odd in number, and ones in the place of a further one give the bias
// gradient.
#include "cuda/common/activation.cuh"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/depthwise/mma/diagonal/track.cuh"

namespace rrconv::diagonal {
namespace {

// Operands are transposed: lane 4 * r + t has channel r of the pixels 2 * t and 2 * t + 1 of a run.
template <typename T, int kDepth, int kSide, int kStride, bool kLabelled, bool kSumsBias>
class TapSums {
 public:
  static constexpr int kColumns = kDepth * kStride * kSide, kAges = CeilDiv(kSide, kStride);
  static_assert(!kSumsBias || kColumns % 2 == 1);

  __device__ __forceinline__ TapSums() {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    masks_ = PinnedAddress(kWindow.masks() + threadIdx.x % 4 * sizeof(Masks));
    newest_ =
        PinnedAddress(kWindow.cotangents() + VectorOffset(threadIdx.x % kPixels, threadIdx.x / 32));
  }

  __device__ __forceinline__ void BeginTrack() { memset(cotangents_, 0, sizeof(cotangents_)); }

  template <Masking kMasking>
  __device__ __forceinline__ void Step(int offset, bool has_source) {
#pragma unroll
    for (int age = kAges - 1; age > 0; --age)
      memcpy(cotangents_[age], cotangents_[age - 1], sizeof(cotangents_[0]));
    LoadMatricesAt<2, true>(cotangents_[0], newest_ + offset);
    Masks masks[2] = {};
#pragma unroll
    for (int run = 0; kLabelled && run < 2; ++run) {
      masks[run] = AtSharedAddress<Masks>(masks_ + offset)[run * kRun / 2];
      cotangents_[0][run] &= PairMask(masks[run], kLiveBit);
    }
    if (has_source) Add<kMasking>(offset, masks);
  }

  // Calls f(tap, sum) in the lanes that hold the diagonal, for channel `lane / 4`. The bias
  // counts as the tap after the last.
  template <typename F>
  __device__ __forceinline__ void ForEachSum(F f) const {
    constexpr Window kWindow = {kDepth, kSide, kStride};
    const int r = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (r / 2 != t) return;
    const float* of_ones = sums_[0][(kColumns - 1) / 2] + 2;
    if (kSumsBias) f(kSide * kColumns, r % 2 ? of_ones[1] : of_ones[0]);
#pragma unroll
    for (int age = 0; age < kAges; ++age) {
#pragma unroll
      for (int column = 0; column < kWindow.ColumnsAt(age); ++column) {
        const float* pair = sums_[age][column / 2] + column % 2 * 2;
        f(kWindow.Tap(age, column), r % 2 ? pair[1] : pair[0]);
      }
    }
  }

 private:
  // Ones in the half of a word for each of two pixels whose mask has this bit.
  static __device__ __forceinline__ uint32_t PairMask(const Masks& masks, int bit) {
    const auto to_sign = [&](int pixel) {
      return masks.words[2 * pixel + bit / 32] << (7 - bit % 8);
    };
    return SpreadSigns(to_sign(0), to_sign(1), 0xcc88 + 0x1111 * (bit / 8 % 4));
  }

  template <Masking kMasking>
  __device__ __forceinline__ void Add(int offset, const Masks (&masks)[2]) {
    constexpr Window kWindow = {kDepth, kSide, kStride};
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      uint32_t source[4];  // [run][column]
      LoadMatricesAt<4, true>(source, sources_(offset, column));
      const float ones[2] = {1, 1};
      if (kSumsBias && column + 1 == kColumns)
        source[1] = source[3] = Packed<T, 2>::Round(ones).words[0];
      uint32_t kept[4];
#pragma unroll
      for (int age = 0; age < kAges; ++age) {
        if (column >= kWindow.ColumnsAt(age)) continue;
#pragma unroll
        for (int i = 0; i < 4 && (kMasking == Masking::kByRow || age == 0); ++i) {
          const bool is_masked = kMasking != Masking::kNone && column + i % 2 < kColumns;
          const int bit = kWindow.Bit(kMasking == Masking::kByRow ? age : kAges, column + i % 2);
          kept[i] = source[i] & (is_masked ? PairMask(masks[i / 2], bit) : ~0u);
        }
        Mma(T(), sums_[age][column / 2], kept, cotangents_[age]);
      }
    }
  }

  const SourceAddresses<kDepth, kSide, kStride, true> sources_;
  uint32_t masks_, newest_;        // this lane's addresses
  uint32_t cotangents_[kAges][2];  // the newest row first
  float sums_[kAges][(kColumns + 1) / 2][4] = {};
};

// Takes the cotangents of the chunk at `offset` back through the activation, in place and into dz.
// Each step's masks lie just before them. The whole block must call this.
template <typename T, int kStepBytes>
__device__ __forceinline__ void PullBackChunk(const Plan& plan, const Block& block,
                                              const Track& track, int step, int offset) {
  using Vector = Packed<T, kWarpChannels>;
  constexpr int kStepVectors = kPixels * kWarps;
  const Side& dst = plan.g.dst;
  const int thread = FreshThreadIndex(), pixel = thread / kWarps % kPixels;
  const Run run(plan, track.first_run + pixel / kRun);
  const int x = run.x + pixel % kRun, channel = block.channel + thread % kWarps * kWarpChannels;
  const bool exists = run.exists && x < dst.width && channel < plan.p.groups;
  const int line =
      ((block.set * plan.p.images + run.image) * dst.depth + run.z) * dst.height + track.y + step;
#pragma unroll 1
  for (int i = thread / kStepVectors; i < kChunkSteps; i += kThreads / kStepVectors) {
    if (!exists || step + i >= track.rows) break;
    T* place = Shared<T>(offset + i * kStepBytes + VectorOffset(pixel, thread % kWarps));
    const Vector dy = Vector::template Load<true>(place);
    const Vector kept = Vector::template Load<true>(place + kPixels * kSliceChannels);
    float values[kWarpChannels];
#pragma unroll
    for (int c = 0; c < kWarpChannels; ++c) values[c] = kept[c];
    PullBack<kWarpChannels>(plan.p.activation, values, [&](int c) { return dy[c]; });
    const uint64_t* masks = Shared<uint64_t>(offset + i * kStepBytes) - kPixels;
    const bool is_live = !plan.p.has_pad_label || masks[pixel] >> kLiveBit;
    const Vector dz = is_live ? Vector::Round(values) : Vector{};
    dz.Store(place);
    dz.Store(Advance(static_cast<T*>(plan.b.dz) + channel, (line + i) * dst.width + x,
                     plan.p.groups * sizeof(T)));
  }
  __syncthreads();
}

template <typename T, int kDepth, int kSide, int kStride, bool kLabelled, bool kFromOutput>
__global__ void __launch_bounds__(kThreads, Window{kDepth, kSide, kStride}.BlocksPerSm(true))
    KernelGradKernel(const __grid_constant__ Plan plan) {
  using Steps = Ring<kDepth, kSide, kStride, 1 + kFromOutput>;
  const Problem& p = plan.p;
  const Block block(plan);
  TapSums<T, kDepth, kSide, kStride, kLabelled, kFromOutput> sums;
#pragma unroll 1
  for (int index = block.split; index < plan.tracks_per_set; index += plan.splits) {
    const Track track(plan, index);
    const Range inside = StepsInside<kStride>(plan, track);
    const int end =
        Max(Min(track.rows + (kSide - 1) / kStride, inside.end), kFromOutput * track.rows);
    Steps ring(plan, block, track, 0, end);
    sums.BeginTrack();
#pragma unroll 1
    for (int step = 0; step < end; step += kChunkSteps) {
      const int offset = ring.Next();
      if constexpr (kFromOutput) {
        PullBackChunk<T, Steps::kStepBytes>(plan, block, track, step,
                                            offset + Window{kDepth, kSide, kStride}.cotangents());
      }
      // The bias gradient needs the steps above the image too.
      int begin = kFromOutput ? 0 : inside.begin - step;
      const auto add = [&](auto masking) {
        ForEachStep<!kLabelled>(end - step, begin, kChunkSteps, [&](int i, bool has_source) {
          sums.template Step<masking.value>(offset + i * Steps::kStepBytes, has_source);
        });
      };
      if (kLabelled && plan.votes) {
        const MaskVote<kDepth, kSide, kStride, Steps::kStepBytes> vote(offset);
        if (!vote.has_pairs && !kFromOutput) begin = kChunkSteps;
        if (!vote.rows_differ) {
          vote.skips ? add(MaskingConstant<Masking::kOnce>())
                     : add(MaskingConstant<Masking::kNone>());
          continue;
        }
      }
      add(MaskingConstant<kLabelled ? Masking::kByRow : Masking::kNone>());
    }
    AwaitCopies();
    __syncthreads();  // the ring is free
  }

  float* partials =
      plan.partials() + (int64_t{block.set} * plan.splits + block.split) * plan.partial_size();
  const int channel = block.channel + threadIdx.x / 4;
  bool has_nan = false;
  if (channel < p.groups) {
    sums.ForEachSum([&](int tap, float sum) {
      *Advance(partials + channel, tap, p.groups * sizeof(float)) = sum;
      has_nan |= isnan(sum);
    });
  }
  if (has_nan) ReportNan(plan.b);
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, cudaStream_t stream) {
  return EnqueueTracks(plan, stream, [&](auto zero, auto depth, auto side, auto stride) {
    using T = decltype(zero);
    const auto choose = [&](auto labelled) {
      constexpr int kDepth = decltype(depth)::value, kSide = decltype(side)::value,
                    kStride = decltype(stride)::value;
      return plan.p.has_output
                 ? KernelGradKernel<T, kDepth, kSide, kStride, labelled.value, kStride == 1>
                 : KernelGradKernel<T, kDepth, kSide, kStride, labelled.value, false>;
    };
    return plan.p.labelled() ? choose(std::true_type()) : choose(std::false_type());
  });
}

}  // namespace rrconv::diagonal
