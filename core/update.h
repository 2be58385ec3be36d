// What a kernel is asked to do to a pool of states, on a CPU or a GPU.
#pragma once

#include "core/problem.h"

namespace rrconv {

// Each request has a slot of the pool, with its latest `history` inputs, and some new tokens.
// Its outputs are skip + out_gate * activation(bias + causal convolution of in_gate * x).
struct Update {
  // Some channels of a (tokens, width) array. `data` points to the first, or is null.
  struct Columns {
    const void* data = nullptr;
    int64_t width = 0;
  };

  ValueType type = ValueType::kF32, pool_type = ValueType::kF32;  // the second holds the first
  int tokens = 0, requests = 0, channels = 0, window = 0, capacity = 0, history = 0;
  Activation activation = Activation::kNone;

  Columns x, in_gate, out_gate, skip;
  const void *kernel = nullptr, *bias = nullptr;
  // The values of these are not checked: a kernel must bring them into range. All but the first may
  // be null.
  const int32_t *slots = nullptr, *cumulative_lengths = nullptr, *rejected = nullptr;
  const uint8_t* has_state = nullptr;
  void *y = nullptr, *pool = nullptr;
};

}  // namespace rrconv
