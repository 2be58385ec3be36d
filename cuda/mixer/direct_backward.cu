// The backward pass of a small call. The gradient of an input needs dz, the cotangent of the sums,
// of the next three tokens. So the warps of a block take successive groups, and hand their first
// three to each other through shared memory. A block goes through its groups from the last, in
// *rounds*, and begins with one of the next block's, of which it only takes dz:
//
//   group   0   1   2   3   4   5   6  (7)
//   warp    0   1   2   3   0   1   2   3
//   round  [    second    ][    first     ]
#include "cuda/mixer/direct.cuh"
#include "cuda/mixer/rows.cuh"

namespace rrconv::mixer {
namespace {

// One round may write while the one before still reads its own groups and the next one.
constexpr int kSlots = 2 * kDirectWarps + 1;

using Sums = float[kTaps + 1][kDirectChannels];        // laid out as the parameters are
using Exchanged = Packed<float, kDirectChannels>[32];  // one for each lane

template <typename T>
class BackwardGroup {
 public:
  // A lane that is not `active` stores nothing.
  __device__ __forceinline__ BackwardGroup(const PackedMixer& m, int row, int begin, int channel,
                                           bool active)
      : m_(m),
        row_(row),
        begin_(begin),
        channel_(channel),
        active_(active),
        loader_(m, row, begin, channel) {}

  __device__ __forceinline__ void FindDz(const Sums& parameters, bool is_own, Sums& sums,
                                         Exchanged* handed) {
    Quad<T> dy[kGroup] = {};
    LoadDy(dy);
    masks_ = LabelReader(m_, WholeRow(m_, row_), begin_, m_.length)();
    float inputs[kInputs][kDirectChannels], cotangents[kGroup][kDirectChannels];
    loader_.ReadInputs(inputs);

    const auto counts = [&](int i, int back) { return TestBit(masks_.counts[back], i); };
    if (m_.activation != Activation::kNone || m_.out_gate.data)
      ConvolveGroup(parameters, inputs, counts, dz_);
    Widen(dy, cotangents);
    if (m_.out_gate.data) PullBackOutGate(is_own, cotangents);
    PullBack<kGroup * kDirectChannels>(m_.activation, dz_[0], [&](int i) {
      return cotangents[i / kDirectChannels][i % kDirectChannels];
    });
#pragma unroll
    for (int i = 0; i < kReach; ++i) Quad<float>::Round(dz_[i]).Store(Own(handed[i]));
    if (!is_own) return;

#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (counts(i, 0)) ForEachOfQuad([&](int c) { sums[kTaps][c] += dz_[i][c]; });
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        if (!counts(i, back)) continue;
        ForEachOfQuad([&](int c) {
          sums[back][c] = fmaf(dz_[i][c], inputs[kReach + i - back][c], sums[back][c]);
        });
      }
    }
  }

  // `next` is what the next group handed over. What this needs of x, the gate and dy it loads again
  // from the cache, to save registers.
  __device__ __forceinline__ void FinishInputs(const Sums& parameters, Exchanged* next) {
    Quad<float> later[kReach];
#pragma unroll
    for (int i = 0; i < kReach; ++i) later[i] = Quad<float>::Load<true>(Own(next[i]));
    const auto gradient_of = [&](int i, float (&gradient)[kDirectChannels]) {
      ForEachOfQuad([&](int c) { gradient[c] = 0; });
#pragma unroll
      for (int back = 0; back < kTaps; ++back) {
        const int reader = i + back;
        if (reader < 0 || !TestBit(masks_.counts[back], reader)) continue;
        ForEachOfQuad([&](int c) {
          const float dz = reader < kGroup ? dz_[reader][c] : later[reader - kGroup][c];
          gradient[c] = fmaf(dz, parameters[back][c], gradient[c]);
        });
      }
    };

    float gradients[kGroup][kDirectChannels];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) gradient_of(i, gradients[i]);
    if (m_.in_gate.data) PullBackInGate(gradients);
    Quad<T> dy[kGroup] = {};
    if (m_.dskip.data) LoadDy(dy);
    if (m_.dskip == m_.dx) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        ForEachOfQuad([&](int c) { gradients[i][c] = __fadd_rn(gradients[i][c], dy[i][c]); });
    } else if (m_.dskip.data) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) Store(m_.dskip, i, dy[i]);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) Store(m_.dx, i, Quad<T>::Round(gradients[i]));

    if (begin_ > 0 || !m_.past) return;
#pragma unroll
    for (int i = -kReach; i < 0; ++i) {
      gradient_of(i, gradients[0]);
      Quad<T>::Round(gradients[0])
          .StoreIf(active_ && -i <= m_.past_count(),
                   EndOfPast<T>(m_, m_.dpast, WholeRow(m_, row_), channel_) + i * m_.channels);
    }
  }

 private:
  static __device__ __forceinline__ float* Own(Exchanged& line) {
    return reinterpret_cast<float*>(&line[threadIdx.x % 32]);
  }

  // Padding gets zeros.
  __device__ __forceinline__ void Store(const Columns& array, int i, const Quad<T>& values) const {
    if (active_) loader_.Store(array, i, TestBit(masks_.counts[0], i) ? values : Quad<T>{});
  }

  __device__ __forceinline__ void LoadDy(Quad<T> (&dy)[kGroup]) const {
    loader_.Load(dy, {m_.parts[0].data, m_.channels});
  }

  // `dz_` still holds the sums.
  __device__ __forceinline__ void PullBackOutGate(
      bool is_own, float (&cotangents)[kGroup][kDirectChannels]) const {
    Quad<T> gates[kGroup] = {};
    loader_.Load(gates, m_.out_gate);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      float dgate[kDirectChannels];
      ForEachOfQuad([&](int c) { dgate[c] = dz_[i][c]; });
      Activate<kDirectChannels>(m_.activation, dgate);
      ForEachOfQuad([&](int c) { dgate[c] *= cotangents[i][c], cotangents[i][c] *= gates[i][c]; });
      if (is_own) Store(m_.dout_gate, i, Quad<T>::Round(dgate));
    }
  }

  __device__ __forceinline__ void PullBackInGate(
      float (&gradients)[kGroup][kDirectChannels]) const {
    Quad<T> x[kGroup] = {}, gates[kGroup] = {};
    loader_.Load(x, m_.x);
    loader_.Load(gates, m_.in_gate);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      float dgate[kDirectChannels];
      ForEachOfQuad(
          [&](int c) { dgate[c] = gradients[i][c] * x[i][c], gradients[i][c] *= gates[i][c]; });
      Store(m_.din_gate, i, Quad<T>::Round(dgate));
    }
  }

  const PackedMixer& m_;
  const int row_, begin_, channel_;
  const bool active_;
  GroupLoader<T> loader_;
  TokenMasks masks_;
  float dz_[kGroup][kDirectChannels] = {};
};

template <typename T>
__global__ void __launch_bounds__(32 * kDirectWarps, kDirectBlocksPerSm)
    DirectBackwardKernel(const __grid_constant__ PackedMixer m,
                         const __grid_constant__ Rounds rounds) {
  __shared__ alignas(16) Exchanged lines[Max(kSlots * kReach, kDirectWarps * (kTaps + 1))];
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  int split = blockIdx.x;
  const int slice = rounds.slices.DivMod(split);
  const int own_channel = (slice * 32 + lane) * kDirectChannels,
            channel = Min(own_channel, m.channels - kDirectChannels);
  const bool active = own_channel == channel;
  Quad<T> packed[kTaps + 1];
  m.wide_parameters ? LoadParameters<T, float>(m, channel, packed)
                    : LoadParameters<T, T>(m, channel, packed);
  Sums parameters, sums = {};
  Widen(packed, parameters);

  const auto slot = [&](unsigned index) { return lines + index % kSlots * kReach; };
#pragma unroll 1
  for (int index = (rounds.count - 1) * kDirectWarps + warp; index >= 0; index -= kDirectWarps) {
    // Past the last group, a warp repeats it.
    const int number = split * rounds.groups() + index, last = m.rows * rounds.per_row - 1;
    const bool is_own = index < rounds.groups() && number <= last;
    int row = Min(number, last);
    const int begin = rounds.per_row.DivMod(row) * kGroup;
    BackwardGroup<T> group(m, row, begin, channel, active);
    group.FindDz(parameters, is_own, sums, slot(index));
    __syncthreads();
    if (!is_own) continue;
    group.FinishInputs(parameters, slot(index + 1));
    ClearGaps<T>(m, rounds.slices, slice, row * m.length + begin, 1, m.length - begin);
  }

  // Warp i adds up row i of all the warps' sums.
  static_assert(kDirectWarps > kTaps);
  __syncthreads();
#pragma unroll
  for (int i = 0; i <= kTaps; ++i)
    lines[i * kDirectWarps + warp][lane] = Quad<float>::Round(sums[i]);
  __syncthreads();
  if (!active || (warp >= m.window && warp != kTaps)) return;
  float total[kDirectChannels] = {};
#pragma unroll
  for (int i = 0; i < kDirectWarps; ++i) {
    const Quad<float> terms = lines[warp * kDirectWarps + i][lane];
    ForEachOfQuad([&](int c) { total[c] += terms[c]; });
  }
  Quad<float>::Round(total).Store(PartialSums(m, split, warp) + channel);
}

}  // namespace

cudaError_t LaunchDirectBackward(const PackedMixer& m, const Rounds& rounds, int splits,
                                 cudaStream_t stream) {
  return WithTunedType(m.type, [&](auto zero) {
    return Enqueue(DirectBackwardKernel<decltype(zero)>, int64_t{splits} * rounds.slices,
                   32 * kDirectWarps, 0, stream, m, rounds);
  });
}

}  // namespace rrconv::mixer
