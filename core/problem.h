// What a kernel family is asked to compute, on a CPU or a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define RR_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define RR_HOST_DEVICE inline
#endif

namespace rrconv {

enum class Direction {
  kForward,     // y from x and kernel
  kInputGrad,   // dx from dy and kernel
  kKernelGrad,  // dkernel from x and dy
  kBackward,    // dx, dkernel and dbias in one pass, through the activation
};
enum class ValueType { kF16, kBF16, kF32, kF64, kI8 };
enum class LabelType { kNone, kInt32, kInt64 };
enum class Activation { kNone, kRelu, kSigmoid, kHardSwish, kSilu, kGelu, kGeluExact, kRelu6 };
enum class Pool { kNone, kMax, kAvg };
// What lies in the padding: nothing, or the copies that NumPy's pad makes in the mode of that name.
enum class Padding { kZeros, kWrap, kReflect, kSymmetric, kEdge };
// Sums are multiplied by the window's taps over those that counted, or divided by the latter's
// weights.
enum class Normalize { kNone, kCount, kWeight };
enum class Factors { kNone, kByPixel, kByChannel };

constexpr size_t SizeOf(ValueType type) {
  if (type == ValueType::kI8) return 1;
  return type == ValueType::kF64 ? 8 : type == ValueType::kF32 ? 4 : 2;
}

// One spatial axis. Tap k of output o reads input o * stride + k * dilation - pad.
struct Axis {
  int in = 1, out = 1, taps = 1, stride = 1, dilation = 1, pad = 0;
  Padding mode = Padding::kZeros;

  bool trivial() const { return in == 1 && out == 1 && taps == 1 && pad == 0; }
};

// Pooling of a forward call's activated and rounded results. An axis has the convolution's output
// as its `in`, the window as its `taps`, and no dilation. A maximum skips the padding and is NaN if
// any of its values is; an average counts the padding as zeros.
struct Pooling {
  Pool kind = Pool::kNone;
  Axis depth, height, width;
  // Whether to record, in a byte for each result, the first position in the window that holds the
  // maximum. Positions count in row-major order, padding included.
  bool has_winners = false;

  RR_HOST_DEVICE int64_t taps() const { return int64_t{depth.taps} * height.taps * width.taps; }
  RR_HOST_DEVICE int64_t pixels() const { return int64_t{depth.out} * height.out * width.out; }
};

// The batch is `sets` x `images`, and the images of a set share one kernel. An operand may be
// shared along either level, which gives it a zero step there.
struct BatchSteps {
  int per_set = 0, per_image = 0;

  RR_HOST_DEVICE int64_t operator()(int set, int image) const {
    return set * per_set + image * per_image;
  }
};

// Values are (sets, images, depth, height, width, groups, channels of a group), kernels are
// (sets, depth, height, width, in_per_group, groups, out_per_group) and labels are
// (sets, images, depth, height, width). Missing spatial axes are the leading ones, and trivial.
struct Problem {
  Direction direction = Direction::kForward;
  // int8 runs forward only, without labels, residual or pooling. Its bias is int32.
  ValueType type = ValueType::kF32;
  bool tf32 = false;  // whether float32 operands may be rounded to TF32
  int sets = 1, images = 1;
  Axis depth, height, width;
  int groups = 1, in_per_group = 1, out_per_group = 1;

  LabelType labels = LabelType::kNone;
  bool has_pad_label = false;
  int64_t pad_label = 0;

  bool has_bias = false, has_residual = false;
  Activation activation = Activation::kNone;
  Pooling pooling;  // never together with labels
  // Whether a backward pass is given what the forward pass wrote: the output of a ReLU, the winners
  // of a pool, or both; or for another activation the sums before it, in the output's place.
  bool has_output = false;
  bool keeps_sums = false;  // whether a forward pass writes those, with the bias and the residual

  Normalize normalize = Normalize::kNone;  // forward only
  bool has_empty_value = false;
  // What multiplies the sums, in the accumulator's type; 0 marks an empty window. A call that
  // normalises may write these, and any other is given them. A backward pass multiplies dy by them.
  Factors factors = Factors::kNone;
  // Whether a backward pass is given the results of Normalize::kWeight before the bias. The divisor
  // depends on the kernel too, so dkernel then sums dy * factor * (x - quotient).
  bool has_quotients = false;
  // Whether a backward pass gives dz, the cotangent of the sums, in place of dx.
  bool gives_dz = false;
  bool stops_at_dz = false;  // whether dbias is then its only other result

  // Whether the maximum of the taps takes the place of their weighted sum, and the kernel is only a
  // shape. The forward pass may write winners, and the input gradient is given them.
  bool maximum = false;

  // Whether dkernel and dbias are float32 although the values have a half type.
  bool wide_gradients = false;
  // Whether the batch lies in memory as (images, sets). Channels-first images are such a batch, of
  // one channel, with a set for each of theirs.
  bool images_first = false;

  // Operands only: results are never shared.
  struct Steps {
    BatchSteps x, kernel, dy, regions, out_regions, bias, residual, scale, out_scale, output,
        winners, factors, quotients, empty_value;
  } steps;

  // The most scratch memory that a family may ask for.
  size_t scratch_limit = SIZE_MAX;
  // What other kernels of the same call have taken, which leaves that much less for tables.
  int64_t scratch_taken = 0;
  // Whether the family was asked for by name. It then hands none of the work to a faster one, and
  // takes no shortcut for being small.
  bool forced = false;

  RR_HOST_DEVICE bool labelled() const { return labels != LabelType::kNone; }
  RR_HOST_DEVICE bool pooled() const { return pooling.kind != Pool::kNone; }
  RR_HOST_DEVICE bool depthwise() const { return in_per_group == 1 && out_per_group == 1; }
  RR_HOST_DEVICE int in_channels() const { return groups * in_per_group; }
  RR_HOST_DEVICE int out_channels() const { return groups * out_per_group; }
  RR_HOST_DEVICE int64_t batch() const { return int64_t{sets} * images; }
  RR_HOST_DEVICE int64_t in_pixels() const { return int64_t{depth.in} * height.in * width.in; }
  RR_HOST_DEVICE int64_t out_pixels() const { return int64_t{depth.out} * height.out * width.out; }
  RR_HOST_DEVICE int64_t taps() const { return int64_t{depth.taps} * height.taps * width.taps; }
  RR_HOST_DEVICE int64_t kernel_size() const { return taps() * in_per_group * out_channels(); }
  // A transposed convolution is an input gradient with a bias and an activation on its result.
  bool finishes_input_grad() const {
    return direction == Direction::kInputGrad && (has_bias || activation != Activation::kNone);
  }
  RR_HOST_DEVICE int result_channels() const {
    return direction == Direction::kInputGrad ? in_channels() : out_channels();
  }
  bool sums_over_batch() const {
    return direction == Direction::kKernelGrad || direction == Direction::kBackward;
  }
  RR_HOST_DEVICE BatchSteps dense_steps() const {
    return images_first ? BatchSteps{1, sets} : BatchSteps{images, 1};
  }
  // Whether an operand with these steps is shared along neither level of the batch.
  bool HasEveryImage(BatchSteps of) const { return of(sets - 1, images - 1) == batch() - 1; }
  RR_HOST_DEVICE bool pads_with_copies() const {
    return depth.mode != Padding::kZeros || height.mode != Padding::kZeros ||
           width.mode != Padding::kZeros;
  }
  RR_HOST_DEVICE bool given_factors() const {
    return factors != Factors::kNone && normalize == Normalize::kNone;
  }
  ValueType gradient_type() const { return wide_gradients ? ValueType::kF32 : type; }
};

// Those that a call does not use are null. On a GPU they are device pointers, aligned to 16 bytes.
struct Buffers {
  const void *x = nullptr, *kernel = nullptr, *dy = nullptr;
  const void *regions = nullptr, *out_regions = nullptr;
  const void *bias = nullptr, *residual = nullptr;
  void *y = nullptr, *dx = nullptr, *dkernel = nullptr, *dbias = nullptr;
  void* scratch = nullptr;
  // For int8, laid out like the bias: the real value of one unit of a sum, and of a result.
  const float *scale = nullptr, *out_scale = nullptr;
  uint8_t* winners = nullptr;  // laid out like y
  const void* output = nullptr;
  void *dz = nullptr, *sums = nullptr;
  void* factors = nullptr;
  const void *quotients = nullptr, *empty_value = nullptr;
  // On a GPU, where the kernels say that they met a NaN. No caller sets this.
  unsigned long long* nan_reports = nullptr;
};

}  // namespace rrconv
