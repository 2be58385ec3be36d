// The mixer on rows of packed documents, forward and backward.
#include "cuda/mixer/rows.cuh"

namespace rrconv::mixer {
namespace {

// Leaves the row in `index`.
__device__ __forceinline__ Span FindSpan(const PackedMixer& m, const Runs& runs, int& index,
                                         int channel) {
  const int begin = runs.per_row.DivMod(index) * runs.length;
  return {index * m.length, begin, Min(begin + runs.length, m.length), channel};
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    ForwardKernel(const __grid_constant__ PackedMixer m, Runs runs,
                  const __grid_constant__ RingLayout layout) {
  int row = blockIdx.x;
  bool active;
  const int channel = ThreadChannel<T>(m, runs.slices.DivMod(row), active);
  const Span span = FindSpan(m, runs, row, channel);
  WalkForward<T>(m, layout, span, active, EndOfPast<T>(m, m.past, row, channel), PastCount(m),
                 LabelReader(m, row, span.begin, span.end));
}

// The gradient of an input is complete three tokens later, so a run goes that far past its end.
template <typename T>
class BackwardWalk {
 public:
  __device__ __forceinline__ BackwardWalk(const PackedMixer& m, const RingLayout& layout,
                                          const Columns& dy, const Parameters<T>& parameters,
                                          const Span& span, int row, bool active)
      : m_(m),
        layout_(layout),
        parameters_(parameters),
        span_(span),
        row_(row),
        active_(active),
        end_(Min(span.end + kTaps - 1, m.length)),
        ring_(m, layout, dy, span, end_, EndOfPast<T>(m, m.past, row, span.channel), PastCount(m)) {
  }

  // `sums` are the kernel's gradient by how far back a tap reaches, and then the bias's.
  template <typename AfterGroup>
  __device__ __forceinline__ void Run(Floats<T> (&sums)[kTaps + 1], AfterGroup after_group) {
    constexpr int kAhead = kBackwardGroups - 2;
    LabelReader next_masks(m_, row_, span_.begin, end_);
#pragma unroll
    for (int group = 0; group < kAhead; ++group) {
      ring_.Start(group);
      CommitCopies();
    }
    AwaitCommitted<kAhead - 1>();
#pragma unroll
    for (int i = 1; i < kGroup; ++i) ring_.ReadInput(-1, i, inputs_[i]);
    TokenMasks masks;
#pragma unroll 1
    for (int group = 0; span_.begin + group * kGroup < span_.end + kTaps - 1;
         ++group, masks.Drop(kGroup)) {
      ring_.Start(group + kAhead);
      CommitCopies();
      if (group % (32 / kGroup) == 0) masks = next_masks();
      live_ = live_ >> kGroup | masks.counts[0] << kGroup & 0xf0;
      AwaitCommitted<kAhead>();
      if (!IsPlain(group, masks)) {
        AddGroup<false>(group, masks, m_.activation, sums);
      } else if (m_.activation == Activation::kSilu) {
        AddGroup<true>(group, masks, Activation::kSilu, sums);
      } else {
        AddGroup<true>(group, masks, Activation::kNone, sums);
      }
      after_group(span_.begin + group * kGroup);
    }
  }

 private:
  __device__ __forceinline__ void Store(const Columns& array, int token, bool live,
                                        const Vector<T>& values) const {
    (live ? values : Vector<T>{})
        .StoreIf(active_, Row<T>(array, span_.first + token, span_.channel));
  }

  // Most groups lie inside a document and a run, and most blocks have no gates. Such a *plain*
  // group gets code without branches, in which the work of its four tokens overlaps.
  __device__ __forceinline__ bool IsPlain(int group, const TokenMasks& masks) const {
    const uint32_t missing = ~(masks.counts[1] & masks.counts[2] & masks.counts[3]) % (1 << kGroup);
    return missing == 0 && group > 0 && span_.begin + (group + 1) * kGroup <= span_.end &&
           !m_.in_gate.data && !m_.out_gate.data &&
           (m_.activation == Activation::kSilu || m_.activation == Activation::kNone);
  }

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
    const int token = span_.begin + group * kGroup + i;
    const bool live = TestBit(masks.counts[0], i), is_own = kPlain || token < span_.end;
    ring_.template ReadInput<!kPlain>(group, i, inputs_[i]);
    const Vector<T> dy = ring_.Read(layout_.last, group, i);
    Floats<T> dz, cotangents;
    Convolve<T>(parameters_, masks, i, inputs_, dz);
    ForEachChannel<T>([&](int c) { cotangents[c] = dy[c]; });
    if (!kPlain && m_.out_gate.data) {
      const Vector<T> gate = ring_.Read(layout_.out_gate, group, i);
      Floats<T> dgate;
      ForEachChannel<T>([&](int c) { dgate[c] = dz[c]; });
      Activate<kChannels<T>>(activation, dgate);
      ForEachChannel<T>([&](int c) { dgate[c] *= cotangents[c], cotangents[c] *= gate[c]; });
      if (is_own) Store(m_.dout_gate, token, live, Vector<T>::Round(dgate));
    }
    if (m_.dskip.data && !(m_.dskip == m_.dx) && is_own) Store(m_.dskip, token, live, dy);
    PullBack<kChannels<T>>(activation, dz, [&](int c) { return cotangents[c]; });

    ForEachChannel<T>([&](int c) { gradients_[i][c] = 0; });
    if (live && is_own) ForEachChannel<T>([&](int c) { sums[kTaps][c] += dz[c]; });
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      const int slot = (i + kTaps - back) % kTaps;
      const bool counts = TestBit(masks.counts[back], i);
      if (counts)
        ForEachChannel<T>([&](int c) {
          gradients_[slot][c] = fmaf(dz[c], parameters_.weights[back][c], gradients_[slot][c]);
        });
      if (counts && is_own)
        ForEachChannel<T>(
            [&](int c) { sums[back][c] = fmaf(dz[c], inputs_[slot][c], sums[back][c]); });
    }
  }

  template <bool kPlain>
  __device__ __forceinline__ void FinishInput(int group, int i, bool live) {
    const int token = span_.begin + group * kGroup + i;
    Floats<T>& gradient = gradients_[i];
    if (!kPlain && group < 0) {
      T* past = EndOfPast<T>(m_, m_.dpast, row_, span_.channel) + token * m_.channels;
      return Vector<T>::Round(gradient).StoreIf(active_ && token < 0 && -token <= PastCount(m_),
                                                past);
    }
    if (!kPlain && token >= span_.end) return;
    if (!kPlain && m_.in_gate.data) {
      const Vector<T> x = ring_.Read(0, group, i), gate = ring_.Read(layout_.in_gate, group, i);
      Floats<T> dgate;
      ForEachChannel<T>([&](int c) { dgate[c] = gradient[c] * x[c], gradient[c] *= gate[c]; });
      Store(m_.din_gate, token, live, Vector<T>::Round(dgate));
    }
    if (m_.dskip == m_.dx) {
      const Vector<T> dy = ring_.Read(layout_.last, group, i);
      ForEachChannel<T>([&](int c) { gradient[c] += dy[c]; });
    }
    Store(m_.dx, token, live, Vector<T>::Round(gradient));
  }

  const PackedMixer& m_;
  const RingLayout& layout_;
  const Parameters<T>& parameters_;
  const Span& span_;
  const int row_;
  const bool active_;
  const int end_;
  const Ring<T, kBackwardGroups> ring_;
  Floats<T> inputs_[kTaps], gradients_[kTaps] = {};  // of the window's tokens, cyclically
  uint32_t live_ = 0;  // a bit for each token of the last group and of this one
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm)
    BackwardKernel(const __grid_constant__ PackedMixer m, const __grid_constant__ Runs runs,
                   int splits, const __grid_constant__ Columns dy,
                   const __grid_constant__ RingLayout layout) {
  int split = blockIdx.x;
  bool active;
  const int slice = runs.slices.DivMod(split), channel = ThreadChannel<T>(m, slice, active);
  const Parameters<T> parameters(m, channel);
  Floats<T> sums[kTaps + 1] = {};
#pragma unroll 1
  for (int index = split; index < m.rows * runs.per_row; index += splits) {
    int row = index;
    const Span span = FindSpan(m, runs, row, channel);
    BackwardWalk<T>(m, layout, dy, parameters, span, row, active).Run(sums, [&](int token) {
      ClearGaps<T>(m, runs.slices, slice, span.first + token, span.end - token);
    });
  }
  if (!active) return;
#pragma unroll
  for (int i = 0; i <= kTaps; ++i) {
    if (i < kTaps && i >= m.window) continue;
    float* row = PartialSums(m, split, i) + channel;
#pragma unroll
    for (int c = 0; c < kChannels<T>; c += 4) Packed<float, 4>::Round(sums[i] + c).Store(row + c);
  }
}

}  // namespace

cudaError_t LaunchForward(const PackedMixer& m, const Runs& runs, cudaStream_t stream) {
  return WithTunedType(m.type, [&](auto zero) {
    return EnqueueRings(ForwardKernel<decltype(zero)>, int64_t{m.rows} * runs.per_row * runs.slices,
                        RingLayout(m, m.skip, kForwardGroups), stream, m, runs);
  });
}

cudaError_t LaunchBackward(const PackedMixer& m, const Runs& runs, int splits,
                           cudaStream_t stream) {
  const Columns dy = {const_cast<void*>(m.dy), m.channels};
  return WithTunedType(m.type, [&](auto zero) {
    return EnqueueRings(BackwardKernel<decltype(zero)>, int64_t{splits} * runs.slices,
                        RingLayout(m, dy, kBackwardGroups), stream, m, runs, splits, dy);
  });
}

}  // namespace rrconv::mixer
