// The forward pass of a small call, which would end before a ring is under way. A thread takes four
// channels of one group of tokens, and loads all that they need at once. The arithmetic is that of
// `WalkForward`, in the same order.
#include "cuda/common/gather.h"
#include "cuda/mixer/tokens.cuh"

namespace rrconv::mixer {
namespace {

constexpr int kDirectThreads = 128, kWidth = 4;
constexpr int kReach = kTaps - 1, kInputs = kReach + kGroup;

template <typename T>
using Quad = Packed<T, kWidth>;  // of neighbouring channels

// Rounded to the type of the values, and zero unless `wanted`.
template <typename T, typename Parameter>
__device__ __forceinline__ Quad<T> LoadParameters(bool wanted, const void* array, int index) {
  const auto stored = Quad<Parameter>::LoadIf(wanted, static_cast<const Parameter*>(array) + index);
  if constexpr (std::is_same_v<T, Parameter>) {
    return stored;
  } else {
    return Quad<T>::Round(reinterpret_cast<const float*>(stored.words));
  }
}

template <typename T, typename Parameter, typename Label>
__global__ void __launch_bounds__(kDirectThreads)
    DirectKernel(const __grid_constant__ PackedMixer m, FastDivisor quads, FastDivisor groups) {
  int row = blockIdx.x * kDirectThreads + threadIdx.x;
  const int channel = quads.DivMod(row) * kWidth, begin = groups.DivMod(row) * kGroup;
  if (row >= m.rows) return;
  const int first = row * m.length + begin;

  // Bit i and input i stand for token begin - kReach + i.
  const int before = Min(m.window - 1, begin), count = Min(kGroup, m.length - begin);
  const uint32_t in_row = Range{kReach - before, kReach + count}.Bits();
  const uint32_t exist = in_row | Range{kReach - PastCount(m), kReach}.Bits();
  const auto load = [&](auto& to, const T* start, int width, uint32_t wanted) {
#pragma unroll
    for (int i = 0; i < sizeof(to) / sizeof(Quad<T>); ++i) {
      const T* address = Advance(start, i, width * sizeof(T));
      if (TestBit(wanted, i)) to[i] = Quad<T>::Load(address);
    }
  };
  const auto load_tokens = [&](auto& to, const Columns& array, int back) {
    if (array.data)
      load(to, Row<T>(array, first - back, channel), array.width, in_row >> kReach - back);
  };
  Quad<T> inputs[kInputs] = {}, in_gates[kInputs] = {}, out_gates[kGroup] = {}, skips[kGroup] = {},
          weights[kTaps];
  load_tokens(inputs, m.x, kReach);
  if (exist != in_row) {
    load(inputs, EndOfPast<T>(m, m.past, row, channel) - kReach * m.channels, m.channels,
         exist ^ in_row);
  }
  load_tokens(in_gates, m.in_gate, kReach);
  load_tokens(out_gates, m.out_gate, 0);
  load_tokens(skips, m.skip, 0);
  const Label* own_labels =
      static_cast<const Label*>(m.regions) + row * m.label_pitch + PastCount(m) + begin;
  Label labels[kInputs];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    labels[i] = TestBit(m.regions ? exist : 0, i) ? __ldg(own_labels + i - kReach) : 0;
  }
#pragma unroll
  for (int back = 0; back < kTaps; ++back) {
    const int index = (m.window - 1 - back) * m.channels + channel;
    weights[back] = LoadParameters<T, Parameter>(back < m.window, m.kernel, index);
  }
  const Quad<T> bias[1] = {LoadParameters<T, Parameter>(m.bias, m.bias, channel)};

  if (m.in_gate.data) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (i >= kReach || begin > 0) inputs[i] = Product(inputs[i], in_gates[i]);
    }
  }
  float values[kInputs][kWidth], factors[kTaps][kWidth], start[1][kWidth], sums[kGroup][kWidth];
  Widen(inputs, values);
  Widen(weights, factors);
  Widen(bias, start);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) sums[i][c] = start[0][c];
#pragma unroll
    for (int back = kReach; back >= 0; --back) {
      const int own = kReach + i, seen = own - back;
      if (back >= m.window || !TestBit(exist, seen) || labels[seen] != labels[own]) continue;
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        sums[i][c] = fmaf(values[seen][c], factors[back][c], sums[i][c]);
    }
  }
  Activate<kGroup * kWidth>(m.activation, sums[0]);
  // The intrinsics keep the gate and the skip from being fused into one multiply-add.
  const auto combine = [&](const Quad<T>(&others)[kGroup], auto f) {
#pragma unroll
    for (int i = 0; i < kGroup * kWidth; ++i) {
      float& sum = sums[i / kWidth][i % kWidth];
      sum = f(sum, others[i / kWidth][i % kWidth]);
    }
  };
  if (m.out_gate.data)
    combine(out_gates, [](float sum, float gate) { return __fmul_rn(sum, gate); });
  if (m.skip.data) combine(skips, [](float sum, float skip) { return __fadd_rn(sum, skip); });
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const bool is_padding = m.has_pad_label && labels[kReach + i] == m.pad_label;
    (is_padding ? Quad<T>{} : Quad<T>::Round(sums[i]))
        .StoreIf(TestBit(exist, kReach + i), Row<T>({m.y, m.channels}, first + i, channel));
  }
}

}  // namespace

cudaError_t LaunchDirect(const PackedMixer& m, cudaStream_t stream) {
  const FastDivisor quads = m.channels / kWidth, groups = CeilDiv(m.length, kGroup);
  return WithTunedType(m.type, [&](auto zero) {
    using T = decltype(zero);
    const auto with_labels = [&](auto label) {
      using Label = decltype(label);
      return Enqueue(m.wide_parameters ? DirectKernel<T, float, Label> : DirectKernel<T, T, Label>,
                     CeilDiv(int64_t{m.rows} * groups * quads, kDirectThreads), kDirectThreads, 0,
                     stream, m, quads, groups);
    };
    return m.labels == LabelType::kInt64 ? with_labels(int64_t{}) : with_labels(int32_t{});
  });
}

}  // namespace rrconv::mixer
