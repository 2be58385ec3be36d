// What a kernel is asked to do for a language model's token mixer, on a CPU or a GPU:
//
//   y = skip + out_gate * activation(bias + causal depthwise convolution of in_gate * x)
//
// y is cut into parts, whose heads may then be scaled to unit length.
#pragma once

#include <algorithm>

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

// Some of y's channels, as an array of their own.
struct Part {
  void* data = nullptr;  // in a backward pass, its cotangent
  int first = 0, channels = 0;
  int head = 0;  // the channels that are scaled to unit length together, if any are

  // Addressed by the channels of the whole mixer.
  RR_HOST_DEVICE Columns columns(int value_bytes) const {
    return {static_cast<char*>(data) - int64_t{first} * value_bytes, channels};
  }
};

struct Mixer {
  static constexpr int kMostParts = 4, kMostDilation = 1 << 24;

  ValueType type = ValueType::kF32;
  // Whether kernel and bias are float32 beside half values. They are rounded as they are read.
  bool wide_parameters = false;
  int tokens = 0, channels = 0, window = 0, dilation = 1;
  Activation activation = Activation::kNone;

  Columns x, in_gate, out_gate, skip;
  const void *kernel = nullptr, *bias = nullptr;  // null stands for zeros
  // (tokens, window, token_heads). A token's taps add to the kernel's, for each channel of a head.
  const void* token_kernel = nullptr;
  int token_heads = 0;
  int part_count = 1;
  Part parts[kMostParts];
  double epsilon = 0;  // is added to a head's sum of squares

  // How many tokens before its own an output reads.
  RR_HOST_DEVICE int reach() const { return (window - 1) * dilation; }
  bool has_heads() const {
    return std::any_of(parts, parts + part_count, [](const Part& part) { return part.head; });
  }
  bool has_options() const { return dilation > 1 || token_heads || part_count > 1 || has_heads(); }
};

// Every dilation-th token of a row, which is a sequence of its own with no dilation. Its positions
// count from its first token, so those of the past are negative.
struct Strand {
  int first, step, length;
  int64_t first_label = 0, past_end = 0;

  RR_HOST_DEVICE int Token(int position) const { return first + position * step; }
  RR_HOST_DEVICE int64_t LabelIndex(int position) const { return first_label + position * step; }
  RR_HOST_DEVICE int64_t PastRow(int position) const { return past_end + position * step; }
};

// The tokens are rows of packed documents.
struct PackedMixer : Mixer {
  int rows = 0, length = 0;
  // The inputs before each row, already gated, as (rows, reach, channels).
  const void* past = nullptr;
  // (rows, length), after those of `past` if there is one. One row may stand for all.
  const void* regions = nullptr;
  LabelType labels = LabelType::kNone;
  int64_t label_pitch = 0;
  bool has_pad_label = false;
  int64_t pad_label = 0;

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
  // (tokens, window, pieces), in the type of the sums. No piece crosses a head or a part.
  void* dtoken_kernel = nullptr;
  int pieces = 0;
  void* scratch = nullptr;
  size_t scratch_bytes = 0;

  RR_HOST_DEVICE bool is_backward() const { return dkernel != nullptr; }
  // The positions of a strand that lie in `past`.
  RR_HOST_DEVICE int past_count() const { return past ? window - 1 : 0; }
  RR_HOST_DEVICE int longest_strand() const { return (length + dilation - 1) / dilation; }
  RR_HOST_DEVICE Strand StrandOf(int row, int phase) const {
    const int before = past_count() * dilation;
    return {row * length + phase, dilation, (length - phase + dilation - 1) / dilation,
            row * label_pitch + before + phase, int64_t{row + 1} * before + phase};
  }
};

// Each request has a slot of the pool, with its latest `history` inputs, and some new tokens.
struct Update : Mixer {
  ValueType pool_type = ValueType::kF32;  // which holds `type`
  int requests = 0, capacity = 0, history = 0;

  // The values of these are not checked: a kernel must bring them into range. All but the first may
  // be null.
  const int32_t *slots = nullptr, *cumulative_lengths = nullptr, *rejected = nullptr;
  const uint8_t* has_state = nullptr;
  // For each token, the one that it continues. With these, the pool is only read.
  const int32_t* parents = nullptr;
  void* pool = nullptr;

  // The position that lies so many steps before another, in the request whose first token is
  // `begin`. Its state's latest row is at -1.
  RR_HOST_DEVICE int Before(int begin, int position, int steps) const {
    for (; parents && steps > 0 && position >= 0; --steps) {
      const int parent = parents[begin + position];
      position = begin <= parent && parent < begin + position ? parent - begin : -1;
    }
    return position - steps;
  }
};

}  // namespace rrconv
