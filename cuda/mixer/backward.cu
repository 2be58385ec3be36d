// The mixer's backward pass on rows of packed documents.
#include "cuda/mixer/rows.cuh"

namespace rrconv::mixer {
namespace {

// The lanes that sum an entry of dtoken_kernel, and which piece of the channels that is.
struct Piece {
  Team team;
  int index;
};

// The gradient of an input is complete three tokens later, so a run goes that far past its end.
template <typename T, bool kHasHead, bool kHasTokenTaps>
class BackwardWalk {
 public:
  __device__ __forceinline__ BackwardWalk(const PackedMixer& m, const RingLayout& layout,
                                          const Parameters<T>& parameters, const Lane<T>& lane,
                                          const Piece& piece, const Span& span)
      : m_(m),
        layout_(layout),
        parameters_(parameters),
        lane_(lane),
        piece_(piece),
        span_(span),
        end_(Min(span.end + kTaps - 1, span.length)),
        ring_(m, layout, lane, span, end_, m.past, m.past_count()) {}

  // `sums` are the kernel's gradient by how far back a tap reaches, and then the bias's.
  template <typename AfterGroup>
  __device__ __forceinline__ void Run(Floats<T> (&sums)[kTaps + 1], AfterGroup after_group) {
    constexpr int kAhead = kBackwardGroups - 2;
    LabelReader next_masks(m_, span_, span_.begin, end_);
#pragma unroll
    for (int group = 0; group < kAhead; ++group) {
      ring_.Start(group);
      CommitCopies();
    }
    Taps next_taps[kGroup];
    ring_.StartTaps(0, next_taps);
    AwaitCommitted<kAhead - 1>();
#pragma unroll
    for (int i = 1; i < kGroup; ++i) ring_.ReadInput(-1, i, inputs_[i]);
    TokenMasks masks;
#pragma unroll 1
    for (int group = 0; span_.Position(group, 0) < span_.end + kTaps - 1;
         ++group, masks.Drop(kGroup)) {
      ring_.Start(group + kAhead);
      CommitCopies();
      if (group % (32 / kGroup) == 0) masks = next_masks();
      live_ = live_ >> kGroup | masks.counts[0] << kGroup & 0xf0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) taps_[i] = next_taps[i];
      ring_.StartTaps(group + 1, next_taps);
      AwaitCommitted<kAhead>();
      if (!IsPlain(group, masks)) {
        AddGroup<false>(group, masks, m_.activation, sums);
      } else if (m_.activation == Activation::kSilu) {
        AddGroup<true>(group, masks, Activation::kSilu, sums);
      } else {
        AddGroup<true>(group, masks, Activation::kNone, sums);
      }
      after_group(span_.Position(group, 0));
    }
  }

 private:
  using Taps = TokenTaps<T, kHasTokenTaps>;

  __device__ __forceinline__ void Store(const Columns& array, int position, bool live,
                                        const Vector<T>& values) const {
    (live ? values : Vector<T>{})
        .StoreIf(lane_.active, Row<T>(array, span_.Token(position), lane_.channel));
  }

  // Most groups lie inside a document and a run, and most blocks have no gates. Such a *plain*
  // group gets code without branches, in which the work of its four tokens overlaps.
  __device__ __forceinline__ bool IsPlain(int group, const TokenMasks& masks) const {
    const uint32_t missing = ~(masks.counts[1] & masks.counts[2] & masks.counts[3]) % (1 << kGroup);
    return missing == 0 && group > 0 && span_.Position(group + 1, 0) <= span_.end &&
           !m_.in_gate.data && !m_.out_gate.data && !(kHasHead && m_.skip.data) &&
           (!kHasTokenTaps || piece_.team.size >= kTaps) &&
           (m_.activation == Activation::kSilu || m_.activation == Activation::kNone);
  }

  static __device__ constexpr bool MaySkip(bool is_plain) { return !(is_plain && kHasHead); }

  template <bool kPlain>
  __device__ __forceinline__ void AddGroup(int group, const TokenMasks& masks,
                                           Activation activation, Floats<T> (&sums)[kTaps + 1]) {
    constexpr TokenMasks kAll = {{~0u, ~0u, ~0u, ~0u}, ~0u};
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      AddToken<kPlain>(group, i, kPlain ? kAll : masks, activation, sums);
      FinishInput<kPlain>(group - (i < kGroup - 1), (i + 1) % kGroup,
                          kPlain || TestBit(live_, i + 1));
    }
  }

  template <bool kPlain>
  __device__ __forceinline__ void AddToken(int group, int i, TokenMasks masks,
                                           Activation activation, Floats<T> (&sums)[kTaps + 1]) {
    const int position = span_.Position(group, i);
    const bool live = TestBit(masks.counts[0], i), is_own = kPlain || position < span_.end;
    ring_.template ReadInput<!kPlain>(group, i, inputs_[i]);
    Vector<T> dy = ring_.Read(layout_.dy, group, i);
    Floats<T> dz, cotangents;
    Convolve<T>(parameters_, taps_[i], masks, i, inputs_, dz);
    ForEachChannel<T>([&](int c) { cotangents[c] = dy[c]; });
    if constexpr (kHasHead) {
      Floats<T> y;
      ForEachChannel<T>([&](int c) { y[c] = dz[c]; });
      Activate<kChannels<T>>(activation, y);
      if (!kPlain) ring_.template GateAndSkip<1>(group, i, &y);
      lane_.PullBackScaling(m_.epsilon, y, cotangents);
      // The skip's gradient is now this.
      if (!kPlain) ring_.Write(layout_.dy, group, i, dy = Vector<T>::Round(cotangents));
    }
    if (!kPlain && m_.out_gate.data) {
      const Vector<T> gate = ring_.Read(layout_.out_gate, group, i);
      Floats<T> dgate;
      ForEachChannel<T>([&](int c) { dgate[c] = dz[c]; });
      Activate<kChannels<T>>(activation, dgate);
      ForEachChannel<T>([&](int c) { dgate[c] *= cotangents[c], cotangents[c] *= gate[c]; });
      if (is_own) Store(m_.dout_gate, position, live, Vector<T>::Round(dgate));
    }
    if (MaySkip(kPlain) && m_.dskip.data && !(m_.dskip == m_.dx) && is_own)
      Store(m_.dskip, position, live, dy);
    PullBack<kChannels<T>>(activation, dz, [&](int c) { return cotangents[c]; });

    ForEachChannel<T>([&](int c) { gradients_[i][c] = 0; });
    if (live && is_own) ForEachChannel<T>([&](int c) { sums[kTaps][c] += dz[c]; });
    float shares[kTaps] = {};  // of the gradients of the token's taps
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      const int slot = (i + kTaps - back) % kTaps;
      const bool counts = TestBit(masks.counts[back], i);
      if (counts)
        ForEachChannel<T>([&](int c) {
          gradients_[slot][c] = fmaf(dz[c], taps_[i].AddedTo(parameters_.weights[back][c], back),
                                     gradients_[slot][c]);
        });
      if (counts && is_own)
        ForEachChannel<T>(
            [&](int c) { sums[back][c] = fmaf(dz[c], inputs_[slot][c], sums[back][c]); });
      if (kHasTokenTaps && counts)
        ForEachChannel<T>(
            [&](int c) { shares[back] = fmaf(dz[c], inputs_[slot][c], shares[back]); });
    }
    const Team& team = piece_.team;
    if (kHasTokenTaps && kPlain) StoreTapGradient(position, team.place, true, team.SumEach(shares));
#pragma unroll
    for (int back = 0; kHasTokenTaps && !kPlain && back < kTaps; ++back)
      StoreTapGradient(position, back, is_own && team.place == 0, team.SumInFirst(shares[back]));
  }

  __device__ __forceinline__ void StoreTapGradient(int position, int back, bool wanted,
                                                   float sum) const {
    float* first =
        static_cast<float*>(m_.dtoken_kernel) + (m_.window - 1) * m_.pieces + piece_.index;
    float* latest = Advance(first, span_.Token(position), m_.window * m_.pieces * sizeof(float));
    float* address = Advance(latest, -back, m_.pieces * sizeof(float));
    if (wanted && lane_.active && back < m_.window) *address = sum;
  }

  template <bool kPlain>
  __device__ __forceinline__ void FinishInput(int group, int i, bool live) {
    const int position = span_.Position(group, i);
    Floats<T>& gradient = gradients_[i];
    if (!kPlain && group < 0) {
      T* past = Advance(EndOfPast<T>(m_, m_.dpast, span_, lane_.channel), position * span_.step,
                        m_.channels * sizeof(T));
      return Vector<T>::Round(gradient).StoreIf(
          lane_.active && position < 0 && -position <= m_.past_count(), past);
    }
    if (!kPlain && position >= span_.end) return;
    if (!kPlain && m_.in_gate.data) {
      const Vector<T> x = ring_.Read(0, group, i), gate = ring_.Read(layout_.in_gate, group, i);
      Floats<T> dgate;
      ForEachChannel<T>([&](int c) { dgate[c] = gradient[c] * x[c], gradient[c] *= gate[c]; });
      Store(m_.din_gate, position, live, Vector<T>::Round(dgate));
    }
    if (MaySkip(kPlain) && m_.dskip == m_.dx) {
      const Vector<T> dy = ring_.Read(layout_.dy, group, i);
      ForEachChannel<T>([&](int c) { gradient[c] += dy[c]; });
    }
    Store(m_.dx, position, live, Vector<T>::Round(gradient));
  }

  const PackedMixer& m_;
  const RingLayout& layout_;
  const Parameters<T>& parameters_;
  const Lane<T>& lane_;
  const Piece& piece_;
  const Span& span_;
  const int end_;
  const Ring<T, kBackwardGroups> ring_;
  Floats<T> inputs_[kTaps], gradients_[kTaps] = {};  // of the window's tokens, cyclically
  Taps taps_[kGroup];
  uint32_t live_ = 0;  // a bit for each token of the last group and of this one
};

template <typename T, Options kOptions>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm)
    BackwardKernel(const __grid_constant__ PackedMixer m, const __grid_constant__ Runs runs,
                   int splits, const __grid_constant__ RingLayout layout) {
  constexpr bool kHasOptions = kOptions != kNoOptions, kHasTokenTaps = kOptions == kTokenTaps;
  const int slice = blockIdx.x / splits, split = blockIdx.x % splits;
  const auto lane = Lane<T>::template Of<kHasOptions>(m, runs.slices, slice);
  const int piece_lanes = kHasTokenTaps ? m.channels / m.pieces / kChannels<T> : 1;
  const Piece piece = {{int(threadIdx.x) % piece_lanes, piece_lanes},
                       lane.channel / kChannels<T> / piece_lanes};
  const Parameters<T> parameters(m, lane.channel);
  Floats<T> sums[kTaps + 1] = {};
  const auto walk = [&](auto has_head) {
#pragma unroll 1
    for (int index = split; index < m.rows * runs.per_strand * runs.phases; index += splits) {
      const Span span = FindSpan<kHasOptions>(m, runs, index);
      BackwardWalk<T, has_head.value, kHasTokenTaps>(m, layout, parameters, lane, piece, span)
          .Run(sums, [&](int position) {
            ClearGaps<T>(m, runs.slices.count, slice, span.Token(position), span.step,
                         span.end - position);
          });
    }
  };
  lane.has_head ? walk(std::bool_constant<kHasOptions>{}) : walk(std::false_type{});
  if (!lane.active) return;
#pragma unroll
  for (int i = 0; i <= kTaps; ++i) {
    if (i < kTaps && i >= m.window) continue;
    float* row = PartialSums(m, split, i) + lane.channel;
#pragma unroll
    for (int c = 0; c < kChannels<T>; c += 4) Packed<float, 4>::Round(sums[i] + c).Store(row + c);
  }
}

}  // namespace

cudaError_t LaunchBackward(const PackedMixer& m, const Runs& runs, int splits,
                           cudaStream_t stream) {
  return WithTunedType(m.type, [&](auto zero) {
    return WithConstant<kNoOptions, kSomeOptions, kTokenTaps>(OptionsOf(m), [&](auto options) {
      const RingLayout layout(m, true);
      return Enqueue(BackwardKernel<decltype(zero), Options(options.value)>,
                     int64_t{splits} * runs.slices.count, kThreads, layout.bytes, stream, m, runs,
                     splits, layout);
    });
  });
}

}  // namespace rrconv::mixer
