// One warp's run in the sequence family: its loads, its label tests and its window of inputs.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/depthwise/channels/sequence/sequence.h"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::sequence {

// Which pairs of a step match, and which of its outputs exist and are not padding.
template <int kWindow>
struct Matches {
  static constexpr int kWords = kStep * kWindow / 32;
  uint32_t words[kWords];
  uint32_t live;
  // The number of taps if every pair matches, and otherwise 0. `words` is then not filled in. Only
  // long windows look for this case: with one channel a thread, they pay a test for each product.
  int whole = 0;
  static constexpr bool kMayBeWhole = kWindow > kMaxVectorTaps;

  // Calls `f(output, tap)` for each matching pair.
  template <typename F>
  __device__ __forceinline__ void ForEach(F f) const {
    if (kMayBeWhole && whole) {
#pragma unroll
      for (int k = 0; k < kWindow; ++k) {
        if (k > kWindow / 2 && k >= whole) break;
#pragma unroll
        for (int i = 0; i < kStep; ++i) f(i, k);
      }
      return;
    }
#pragma unroll
    for (int pair = 0; pair < kStep * kWindow; ++pair) {
      if (TestBit(words[pair / 32], pair % 32)) f(pair / kWindow, pair % kWindow);
    }
  }
};

// A thread's place in the launch. Lanes past the last channel vote, and load the last channels.
struct Thread {
  int set, split, slice, channel;
  bool active;

  __device__ __forceinline__ Thread(const Plan& plan) {
    set = blockIdx.x;
    slice = plan.split.slices.DivMod(set);
    split = plan.splits.DivMod(set);
    const int vector = slice * 32 + threadIdx.x % 32;
    active = vector < plan.split.vectors;
    channel = min(vector, plan.split.vectors - 1) * plan.vector;
  }

  __device__ __forceinline__ int first_run() const { return split * kWarps + threadIdx.x / 32; }
};

template <typename T, int kVector, int kWindow>
class Run {
 public:
  using Vector = Packed<T, kVector>;

  int image, begin, end;  // the run owns outputs and slots [begin, end)
  // Slots t to t + kStep + kWindow - 2 while the step at t is at work.
  float inputs[kStep + kWindow - 1][kVector];

  __device__ __forceinline__ Run(const Plan& plan, const Thread& thread, int index)
      : p_(plan.p), g_(plan.g), set_(thread.set), channel_(thread.channel) {
    phase_ = plan.phases.DivMod(index);
    begin = plan.first + plan.blocks.DivMod(index) * plan.run_length;
    end = begin + plan.run_length;
    image = index;
  }

  __device__ __forceinline__ int Output(int t) const { return phase_ + t * p_.width.dilation; }
  __device__ __forceinline__ int Input(int slot) const { return Output(slot) - p_.width.pad; }

  // A bit for each of the kStep positions from `first` that lies in [0, size).
  __device__ __forceinline__ uint32_t Inside(int first, int size) const {
    const int lane = threadIdx.x % 32;
    return __ballot_sync(kAllLanes,
                         lane < kStep && InRange(first + lane * p_.width.dilation, size));
  }

  template <typename U>
  __device__ __forceinline__ U* Step(U* base, int count) const {
    return Advance(base, count, p_.width.dilation * p_.groups * sizeof(T));
  }

  // Positions outside the sequence repeat its ends. No pair selects them.
  template <int N>
  __device__ __forceinline__ void Load(const Side& side, int first, Vector (&values)[N]) const {
    const T* sequence =
        static_cast<const T*>(side.values) + side.first_value(set_, image) * p_.groups + channel_;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int position = max(0, min(first + i * p_.width.dilation, side.width - 1));
      values[i] = Vector::Load(Advance(sequence, position, p_.groups * sizeof(T)));
    }
  }

  // Whether the pad label covers every output from t to the run's end.
  __device__ __forceinline__ bool Idle(int t) const {
    if (!p_.has_pad_label) return false;
#pragma unroll 1
    for (; t < end; t += 32) {
      const int position =
          max(0, min(Output(min(t + int(threadIdx.x % 32), end - 1)), p_.width.out - 1));
      const int64_t label =
          LoadLabel(p_.labels, g_.dst.labels, g_.dst.first_label(set_, image) + position);
      if (__any_sync(kAllLanes, label != p_.pad_label)) return false;
    }
    return true;
  }

  // Writes zeros to the run's part of a result whose sequences have `size` positions. `first` is
  // the position of the run's beginning.
  __device__ __forceinline__ void Clear(void* result, int first, int size) const {
    T* sequence =
        static_cast<T*>(result) + (int64_t{set_} * p_.images + image) * size * p_.groups + channel_;
#pragma unroll 1
    for (int i = 0; i < end - begin; ++i) {
      const int position = first + i * p_.width.dilation;
      Vector{}.StoreIf(InRange(position, size), Advance(sequence, position, p_.groups * sizeof(T)));
    }
  }

  // Prepares the window for a first step at t.
  __device__ __forceinline__ void Prime(int t) {
    Vector values[kWindow - 1];
    Load(g_.src, Input(t), values);
    Put(values, kStep);
  }

  __device__ __forceinline__ void LoadInputs(int t, Vector (&values)[kStep]) const {
    Load(g_.src, Input(t + kWindow - 1), values);
  }

  __device__ __forceinline__ void Slide(const Vector (&values)[kStep]) {
#pragma unroll
    for (int i = 0; i < kWindow - 1; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) inputs[i][c] = inputs[i + kStep][c];
    }
    Put(values, kWindow - 1);
  }

  __device__ __forceinline__ Matches<kWindow> Match(int t) const {
    if (Matches<kWindow>::kMayBeWhole && AllMatch(t)) return {{}, (1 << kStep) - 1, p_.width.taps};
    if (p_.labels == LabelType::kInt32) return MatchLabels<int32_t>(t);
    if (p_.labels == LabelType::kInt64) return MatchLabels<int64_t>(t);
    Matches<kWindow> matches;
#pragma unroll
    for (int w = 0; w < matches.kWords; ++w)
      matches.words[w] = __ballot_sync(kAllLanes, Exists(t + PairOutput(w)));
    matches.live = Inside(Output(t), p_.width.out);
    return matches;
  }

 private:
  // The pair that this lane stands for in word w.
  __device__ __forceinline__ static int PairOutput(int w) {
    return (32 * w + threadIdx.x % 32) / kWindow;
  }
  __device__ __forceinline__ static int PairTap() { return threadIdx.x % kWindow; }

  __device__ __forceinline__ bool Exists(int t) const {
    return (PairTap() < p_.width.taps) & InRange(Output(t), p_.width.out) &
           InRange(Input(t + PairTap()), p_.width.in);
  }

  __device__ __forceinline__ bool AllMatch(int t) const {
    const int last = kStep + p_.width.taps - 2, lane = threadIdx.x % 32;
    if (Output(t) < 0 || Output(t + kStep - 1) >= p_.width.out || Input(t) < 0 ||
        Input(t + last) >= p_.width.in) {
      return false;
    }
    if (!p_.labelled()) return true;
    const auto label = [&](const Side& side, int position) {
      return LoadLabel(p_.labels, side.labels, side.first_label(set_, image) + position);
    };
    const int64_t own = label(g_.dst, Output(t + lane % kStep));
    const int64_t early = label(g_.src, Input(t + min(lane, last))),
                  late = label(g_.src, Input(t + max(last - lane, 0)));
    const int64_t first = __shfl_sync(kAllLanes, own, 0);
    return __all_sync(kAllLanes, (own == first) & (early == first) & (late == first)) &&
           !IsPad(p_, first);
  }

  template <typename Label>
  __device__ __forceinline__ Matches<kWindow> MatchLabels(int t) const {
    const auto label = [&](const Side& side, int position) {
      const Label* labels = static_cast<const Label*>(side.labels) + side.first_label(set_, image);
      return __ldg(labels + max(0, min(position, side.width - 1)));
    };
    Matches<kWindow> matches;
    const Label own = label(g_.dst, Output(t + threadIdx.x % kStep));
    Label seen[matches.kWords];
#pragma unroll
    for (int w = 0; w < matches.kWords; ++w)
      seen[w] = label(g_.src, Input(t + PairOutput(w) + PairTap()));
    matches.live = Inside(Output(t), p_.width.out) & __ballot_sync(kAllLanes, !IsPad(p_, own));
#pragma unroll
    for (int w = 0; w < matches.kWords; ++w) {
      const bool equal = __shfl_sync(kAllLanes, own, PairOutput(w)) == seen[w];
      matches.words[w] =
          __ballot_sync(kAllLanes, equal & Exists(t + PairOutput(w)) & !IsPad(p_, seen[w]));
    }
    return matches;
  }

  template <int N>
  __device__ __forceinline__ void Put(const Vector (&values)[N], int first) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) inputs[first + i][c] = values[i][c];
    }
  }

  const Problem& p_;
  const Gather& g_;
  int set_, channel_, phase_;
};

// Taps past the window's end repeat the last one. No pair selects them.
template <typename T, int kVector, int kWindow>
__device__ __forceinline__ void LoadWeights(const Plan& plan, const Thread& thread,
                                            float (&weights)[kWindow][kVector]) {
  const Problem& p = plan.p;
  const T* kernel = static_cast<const T*>(plan.b.kernel) +
                    p.steps.kernel(thread.set, 0) * p.kernel_size() + thread.channel;
  Packed<T, kVector> taps[kWindow];
#pragma unroll
  for (int k = 0; k < kWindow; ++k) {
    taps[k] =
        Packed<T, kVector>::Load(Advance(kernel, min(k, p.width.taps - 1), p.groups * sizeof(T)));
  }
  Widen(taps, weights);
}

// Adds the step's convolution to `sums`.
template <typename T, int kVector, int kWindow>
__device__ __forceinline__ void Convolve(const Run<T, kVector, kWindow>& run,
                                         const Matches<kWindow>& matches,
                                         const float (&weights)[kWindow][kVector],
                                         float (&sums)[kStep][kVector]) {
  matches.ForEach([&](int t, int k) {
#pragma unroll
    for (int c = 0; c < kVector; ++c)
      sums[t][c] = fmaf(run.inputs[t + k][c], weights[k][c], sums[t][c]);
  });
}

// Enqueues `kernel_of(T{}, vector, window)`, given the plan's values as constants.
template <int kWideVector, typename KernelOf>
cudaError_t EnqueueRuns(const Plan& plan, cudaStream_t stream, KernelOf kernel_of) {
  const int64_t blocks = int64_t{plan.p.sets} * plan.splits * plan.split.slices;
  return WithTunedType(plan.p.type, [&](auto zero) {
    const auto with_vector = [&](auto vector) {
      return [&, vector](auto window) {
        return Enqueue(kernel_of(zero, vector, window), blocks, kThreads, 0, stream, plan);
      };
    };
    if (plan.vector == kWideVector)
      return WithConstant<4, 8>(plan.window,
                                with_vector(std::integral_constant<int, kWideVector>{}));
    return WithConstant<4, 8, 16, 32>(plan.window, with_vector(std::integral_constant<int, 1>{}));
  });
}

}  // namespace rrconv::sequence
