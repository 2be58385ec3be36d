// What a kernel is asked to do for a language model's token mixer, on a CPU or a GPU:
//
//   y = skip + out_gate * activation(bias + causal depthwise convolution of in_gate * x)
#pragma once

#include "core/problem.h"

namespace rrconv {

// Some channels of a (tokens, width) array. `data` points to the first, or is null.
struct Columns {
  void* data = nullptr;
  int64_t width = 0;

  RR_HOST_DEVICE bool operator==(const Columns& other) const {
    return data == other.data && width == other.width;
  }
};

struct Mixer {
  ValueType type = ValueType::kF32;
  // Whether kernel and bias are float32 beside half values. They are rounded as they are read.
  bool wide_parameters = false;
  int tokens = 0, channels = 0, window = 0;
  Activation activation = Activation::kNone;

  Columns x, in_gate, out_gate, skip;
  const void *kernel = nullptr, *bias = nullptr;
  void* y = nullptr;
};

// The tokens are rows of packed documents. With `dy` this is a backward pass, and has no y.
struct PackedMixer : Mixer {
  int rows = 0, length = 0;
  // The window - 1 inputs before each row, already gated, as (rows, window - 1, channels).
  const void* past = nullptr;
  // (rows, length), after those of `past` if there is one. One row may stand for all.
  const void* regions = nullptr;
  LabelType labels = LabelType::kNone;
  int64_t label_pitch = 0;
  bool has_pad_label = false;
  int64_t pad_label = 0;

  const void* dy = nullptr;
  // Where an operand is a slice of x, its gradient is that slice of the same array as dx. No two
  // overlap, except that dskip may be dx, which then gets their sum.
  Columns dx, din_gate, dout_gate, dskip;
  // The rest of that array, which gets zeros.
  static constexpr int kMostGaps = 5;
  struct Gap {
    Columns columns;
    int channels = 0;
  } gaps[kMostGaps];
  void *dpast = nullptr, *dkernel = nullptr, *dbias = nullptr;
  void* scratch = nullptr;
  size_t scratch_bytes = 0;
};

// Each request has a slot of the pool, with its latest `history` inputs, and some new tokens.
struct Update : Mixer {
  ValueType pool_type = ValueType::kF32;  // which holds `type`
  int requests = 0, capacity = 0, history = 0;

  // The values of these are not checked: a kernel must bring them into range. All but the first may
  // be null.
  const int32_t *slots = nullptr, *cumulative_lengths = nullptr, *rejected = nullptr;
  const uint8_t* has_state = nullptr;
  void* pool = nullptr;
};

}  // namespace rrconv
