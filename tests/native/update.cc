// A pool of states, against a loop over each request's history and tokens.
#include <algorithm>
#include <numeric>

#include "tests/native/support.h"

namespace rrconv::testing {

void CheckUpdate() {
  Update u;
  u.type = u.pool_type = static_cast<ValueType>(Draw(0, 3));
  u.activation = static_cast<Activation>(Draw(0, 7));
  u.channels = Draw(1, 70), u.window = Draw(1, 5), u.history = u.window + Draw(0, 2);
  u.requests = Draw(1, 4), u.capacity = u.requests + 1;
  std::vector<int32_t> slots(u.capacity + 1), bounds = {0};
  std::iota(slots.begin(), slots.end(), -1);
  std::shuffle(slots.begin(), slots.end(), generator);
  for (int i = 0; i < u.requests; ++i) bounds.push_back(bounds.back() + Draw(0, 20));
  u.tokens = bounds.back() + 1;
  const auto has_state = Random<uint8_t>(u.requests, 0, 1);

  const int channels = u.channels;
  const auto draw = [&](int rows) { return Random(rows * channels, -2, 2); };
  const Values x = draw(u.tokens), gate = draw(u.tokens), kernel = draw(u.window), bias = draw(1);
  const Values before = draw(u.capacity * u.history);
  Result y = {"y", Values(x.size()), u.type, 1}, pool = {"pool", before, u.type, 1};
  for (int i = 0; i < u.requests; ++i) {
    for (int c = 0; c < channels && slots[i] >= 0 && bounds[i] < bounds[i + 1]; ++c) {
      const auto state = [&](int row) { return (slots[i] * u.history + row) * channels + c; };
      Values inputs;
      for (int row = 0; row < u.history; ++row) inputs.push_back(has_state[i] * before[state(row)]);
      for (int at = bounds[i] * channels + c; at < bounds[i + 1] * channels; at += channels) {
        inputs.push_back(x[at] * gate[at]);
        double z = bias[c];
        for (int k = 0; k < u.window; ++k)
          z += kernel[k * channels + c] * inputs.end()[k - u.window];
        y.wanted[at] = x[at] + gate[at] * Activate(u.activation, z);
      }
      for (int row = 0; row < u.history; ++row)
        pool.wanted[state(row)] = inputs.end()[row - u.history];
    }
  }

  Bytes operands[] = {Encode(x, u.type), Encode(gate, u.type), Encode(kernel, u.type),
                      Encode(bias, u.type)};
  u.x = u.skip = {operands[0].data(), channels};
  u.in_gate = u.out_gate = {operands[1].data(), channels};
  u.kernel = operands[2].data(), u.bias = operands[3].data();
  u.slots = slots.data(), u.cumulative_lengths = bounds.data(), u.has_state = has_state.data();
  for (const auto& [suffix, instructions] : cpu::SupportedSets()) {
    pool.bytes = Encode(before, u.type);
    u.parts[0] = {y.bytes.data(), 0, channels}, u.pool = pool.bytes.data();
    RunAndCheck("update" + suffix, cpu::MakeJob(u, *instructions), {&y, &pool});
  }
}

}  // namespace rrconv::testing
