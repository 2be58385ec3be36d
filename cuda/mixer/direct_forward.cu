// The forward pass of a small call.
#include "cuda/common/gather.h"
#include "cuda/mixer/direct.cuh"

namespace rrconv::mixer {
namespace {

constexpr int kDirectThreads = 128;

template <typename T, typename Parameter, typename Label>
__global__ void __launch_bounds__(kDirectThreads)
    DirectForwardKernel(const __grid_constant__ PackedMixer m, FastDivisor quads,
                        FastDivisor groups) {
  int row = blockIdx.x * kDirectThreads + threadIdx.x;
  const int channel = quads.DivMod(row) * kDirectChannels, begin = groups.DivMod(row) * kGroup;
  if (row >= m.rows) return;

  GroupLoader<T> group(m, row, begin, channel);
  Quad<T> out_gates[kGroup] = {}, skips[kGroup] = {};
  group.Load(out_gates, m.out_gate);
  group.Load(skips, m.skip);
  const Label* own_labels =
      static_cast<const Label*>(m.regions) + WholeRow(m, row).LabelIndex(begin);
  const uint32_t exist = group.exist(), have_labels = m.regions ? exist : 0;
  Label labels[kInputs];
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    labels[i] = TestBit(have_labels, i) ? __ldg(own_labels + i - kReach) : 0;
  }
  Quad<T> packed[kTaps + 1];
  LoadParameters<T, Parameter>(m, channel, packed);

  // Nothing above waits for a load.
  float parameters[kTaps + 1][kDirectChannels], inputs[kInputs][kDirectChannels],
      sums[kGroup][kDirectChannels];
  group.ReadInputs(inputs);
  Widen(packed, parameters);
  const auto counts = [&](int i, int back) {
    const int own = kReach + i, seen = own - back;
    return (back < m.window) & TestBit(exist, seen) & (labels[seen] == labels[own]);
  };
  ConvolveGroup(parameters, inputs, counts, sums);
  Activate<kGroup * kDirectChannels>(m.activation, sums[0]);
  // The intrinsics keep the gate and the skip from being fused into one multiply-add.
  const auto combine = [&](const Quad<T>(&others)[kGroup], auto f) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      ForEachOfQuad([&](int c) { sums[i][c] = f(sums[i][c], others[i][c]); });
  };
  if (m.out_gate.data)
    combine(out_gates, [](float sum, float gate) { return __fmul_rn(sum, gate); });
  if (m.skip.data) combine(skips, [](float sum, float skip) { return __fadd_rn(sum, skip); });
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const bool is_padding = m.has_pad_label && labels[kReach + i] == m.pad_label;
    group.Store({m.parts[0].data, m.channels}, i, is_padding ? Quad<T>{} : Quad<T>::Round(sums[i]));
  }
}

}  // namespace

cudaError_t LaunchDirectForward(const PackedMixer& m, cudaStream_t stream) {
  const FastDivisor quads = m.channels / kDirectChannels, groups = CeilDiv(m.length, kGroup);
  return WithTunedType(m.type, [&](auto zero) {
    using T = decltype(zero);
    const auto with_labels = [&](auto label) {
      using Label = decltype(label);
      return Enqueue(m.wide_parameters ? DirectForwardKernel<T, float, Label>
                                       : DirectForwardKernel<T, T, Label>,
                     CeilDiv(int64_t{m.rows} * groups * quads, kDirectThreads), kDirectThreads, 0,
                     stream, m, quads, groups);
    };
    return m.labels == LabelType::kInt64 ? with_labels(int64_t{}) : with_labels(int32_t{});
  });
}

}  // namespace rrconv::mixer
