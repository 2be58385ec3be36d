// Decides what the tiny family takes, and launches it.
#include "cuda/family.h"

#include "cuda/common/gather.h"
#include "cuda/depthwise/channels/tiny/tiny.h"
#include "cuda/depthwise/limits.h"

namespace rrconv {
namespace tiny {
namespace {

Work WorkOf(const Problem& p) {
  const double pixels = p.direction == Direction::kInputGrad ? p.in_pixels() : p.out_pixels();
  const double values = pixels * p.batch() * p.groups, taps = Span(p) * Span(p);
  return {{{"values", values},
           {"products", values * taps},
           {"steps", p.sums_over_batch() ? pixels * p.images : taps}}};
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (!p.depth.trivial() || Span(p) > kMaxSpan) return "needs a window of at most 7x7";
  if (p.groups % kVector != 0) return "needs a multiple of 4 channels";
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  const int64_t rows =
      std::max({p.batch() * p.in_pixels(), p.batch() * p.out_pixels(), p.sets * p.taps()});
  if (rows > (1 << 28) / p.groups) return "takes at most 2^28 elements in an array";
  return nullptr;
}

cudaError_t Launch(const Problem& p, const Buffers& b, cudaStream_t stream) {
  const Gather g(p, b, p.direction == Direction::kInputGrad);
  const auto line = [](const Axis& axis, int dst_size, int src_size) {
    return AxisArgs{dst_size, axis.stride, src_size, axis.taps, axis.dilation, axis.pad};
  };
  const Args args = {{g.src.values, g.src.value_steps},
                     {b.kernel, p.steps.kernel},
                     p.sums_over_batch() ? b.dkernel : g.result,
                     p.groups / kVector,
                     p.images,
                     line(p.height, g.dst.height, g.src.height),
                     line(p.width, g.dst.width, g.src.width),
                     static_cast<int>(p.batch() * g.dst.pixels() * p.groups / kVector),
                     Epilogue::Of(p, b),
                     {g.src.labels, g.src.label_steps},
                     {g.dst.labels, g.dst.label_steps},
                     {b.dy, p.steps.dy},
                     p.has_pad_label ? p.pad_label : INT64_MAX,
                     p.wide_gradients};
  return p.sums_over_batch() ? LaunchKernelGrad(p, args, stream) : LaunchGather(p, args, stream);
}

Offer MakeOffer(const Problem& p, const Gpu&) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const auto launch = [p](const Buffers& b, cudaStream_t stream) { return Launch(p, b, stream); };
  return {0, launch, WorkOf(p)};
}

}  // namespace
}  // namespace tiny

extern const Family kTinyFamily = {"tiny", tiny::MakeOffer};

}  // namespace rrconv
