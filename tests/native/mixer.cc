// A mixer on packed rows and its gradients, against a loop over the tokens and taps.
#include "tests/native/support.h"

namespace rrconv::testing {

void CheckMixer() {
  PackedMixer m;
  m.type = static_cast<ValueType>(Draw(0, 3));
  m.wide_parameters = SizeOf(m.type) == 2 && Draw(0, 1);
  m.activation = Draw(0, 1) ? Activation::kRelu : Activation::kNone;  // which keep integers exact
  m.channels = Draw(1, Draw(0, 9) ? 70 : 600), m.window = Draw(1, 6);
  m.rows = Draw(1, 4), m.length = Draw(1, Draw(0, 1) ? 5 : 120), m.tokens = m.rows * m.length;
  const int channels = m.channels, reach = m.window - 1, before = Draw(0, 1) * reach;
  m.label_pitch = before + m.length;
  m.labels = LabelType::kInt32, m.has_pad_label = Draw(0, 1), m.pad_label = 0;
  std::vector<int32_t> labels = Random<int32_t>(m.rows * m.label_pitch, 0, 2);
  for (size_t i = 1; i < labels.size(); ++i) labels[i] = Draw(0, 3) ? labels[i - 1] : labels[i];

  // The columns of x are the in_gate, a gap, and the input, which may also be the skip.
  const int gap = Draw(0, 9), start = channels + gap, width = start + channels;
  const bool has_skip = Draw(0, 1);
  const auto draw = [&](int rows) { return Random(rows * channels, -1, 1); };
  const Values x = Random(m.tokens * width, -1, 1), gate = draw(m.tokens), dy = draw(m.tokens);
  const Values past = draw(m.rows * before), kernel = draw(m.window), bias = draw(1);
  const ValueType parameters = m.wide_parameters ? ValueType::kF32 : m.type;
  Result y = {"y", Values(dy.size()), m.type, 1}, dgate = {"dout_gate", y.wanted, m.type, 1};
  Result dx = {"dx", Values(x.size()), m.type, 1},
         dpast = {"dpast", Values(past.size()), m.type, 1};
  Result dkernel = {"dkernel", Values(kernel.size()), parameters, 1};
  Result dbias = {"dbias", Values(channels), parameters, 1};
  for (int token = 0; token < m.tokens; ++token) {
    const int row = token / m.length, position = token % m.length;
    const int32_t* label = &labels[row * m.label_pitch + before + position];
    if (m.has_pad_label && *label == m.pad_label) continue;
    for (int c = 0; c < channels; ++c) {
      // Calls f with the indices of a weight, of its in_gate in x, and of its input in `past`.
      const auto for_each_tap = [&](auto f) {
        for (int back = 0; back <= std::min(reach, position + before); ++back) {
          if (label[-back] != *label) continue;
          const int in_past = (row * before + before + position - back) * channels + c;
          f((reach - back) * channels + c, (token - back) * width + c,
            back > position ? in_past : -1);
        }
      };
      const auto input = [&](int i, int old) { return old < 0 ? x[i] * x[i + start] : past[old]; };
      double z = bias[c];
      for_each_tap([&](int k, int i, int old) { z += kernel[k] * input(i, old); });
      const int at = token * channels + c, own = token * width + start + c;
      const double activated = Activate(m.activation, z);
      const double dz = m.activation == Activation::kRelu && z <= 0 ? 0 : dy[at] * gate[at];
      y.wanted[at] = has_skip * x[own] + gate[at] * activated;
      dgate.wanted[at] = dy[at] * activated;
      dx.wanted[own] += has_skip * dy[at];
      dbias.wanted[c] += dz;
      for_each_tap([&](int k, int i, int old) {
        dkernel.wanted[k] += dz * input(i, old);
        if (old >= 0) {
          dpast.wanted[old] += dz * kernel[k];
        } else {
          dx.wanted[i] += dz * kernel[k] * x[i + start];
          dx.wanted[i + start] += dz * kernel[k] * x[i];
        }
      });
    }
  }

  Bytes operands[] = {Encode(x, m.type),    Encode(gate, m.type),       Encode(dy, m.type),
                      Encode(past, m.type), Encode(kernel, parameters), Encode(bias, parameters)};
  const auto columns = [&](Bytes& array, int first) {
    return Columns{array.data() + first * SizeOf(m.type), width};
  };
  m.in_gate = columns(operands[0], 0), m.x = columns(operands[0], start);
  m.skip = has_skip ? m.x : Columns{}, m.out_gate = {operands[1].data(), channels};
  m.past = before ? operands[3].data() : nullptr, m.regions = labels.data();
  m.kernel = operands[4].data(), m.bias = operands[5].data(),
  m.parts[0] = {y.bytes.data(), 0, channels};

  PackedMixer back = m;
  Bytes scratch(cpu::ScratchBytes(m), -1);
  back.parts[0].data = operands[2].data();
  back.din_gate = columns(dx.bytes, 0), back.dx = columns(dx.bytes, start);
  back.gaps[0] = {columns(dx.bytes, channels), gap};
  back.dskip = has_skip ? back.dx : Columns{}, back.dout_gate = {dgate.bytes.data(), channels};
  back.dpast = dpast.bytes.data(), back.dkernel = dkernel.bytes.data();
  back.dbias = dbias.bytes.data();
  back.scratch = scratch.data(), back.scratch_bytes = scratch.size();
  for (const auto& [suffix, instructions] : cpu::SupportedSets()) {
    RunAndCheck("mixer" + suffix + " forward", cpu::MakeJob(m, *instructions), {&y});
    RunAndCheck("mixer" + suffix + " backward", cpu::MakeJob(back, *instructions),
                {&dx, &dgate, &dpast, &dkernel, &dbias});
  }
}

}  // namespace rrconv::testing
