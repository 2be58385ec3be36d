// The forward pass and the input gradient are one computation seen from two sides: each element of
// a destination gathers from a source through the kernel. This file names the sides.
#pragma once

#include "cuda/common/index.h"

namespace rrconv {

struct Side {
  const void* values;
  const void* labels;
  BatchSteps value_steps, label_steps;
  int depth, height, width;

  RR_HOST_DEVICE int64_t pixels() const { return int64_t{depth} * height * width; }
  RR_HOST_DEVICE int64_t first_value(int set, int image) const {
    return value_steps(set, image) * pixels();
  }
  RR_HOST_DEVICE int64_t first_label(int set, int image) const {
    return label_steps(set, image) * pixels();
  }
};

struct Gather {
  bool transposed;  // whether the source is the convolution's output side
  Side src, dst;    // dst.values is the other operand of a kernel gradient
  void* result;     // y or dx, laid out like dst and never shared

  Gather() = default;
  Gather(const Problem& p, const Buffers& b, bool transposed) : transposed(transposed) {
    const Side in = {b.x,        b.regions,   p.steps.x, p.steps.regions,
                     p.depth.in, p.height.in, p.width.in};
    const Side out = {b.dy,        b.out_regions, p.steps.dy, p.steps.out_regions,
                      p.depth.out, p.height.out,  p.width.out};
    src = transposed ? out : in;
    dst = transposed ? in : out;
    result = transposed ? b.dx : b.y;
  }
};

// What the plan of a launch starts with. The sources are on the output's side in an input gradient.
struct BasicPlan {
  Problem p;
  Buffers b;
  Gather g;

  BasicPlan() = default;
  BasicPlan(const Problem& p, const Buffers& b = {})
      : p(p), b(b), g(p, b, p.direction == Direction::kInputGrad) {}

  // At stride 1, how far before a destination its window starts. Transposed, it runs backwards.
  RR_HOST_DEVICE int Before(const Axis& axis) const {
    return g.transposed ? axis.taps - 1 - axis.pad : axis.pad;
  }
};

// Points a plan, which is made without buffers, at those of a launch.
template <typename Plan>
Plan WithBuffers(Plan plan, const Buffers& b) {
  plan.b = b;
  plan.g = Gather(plan.p, b, plan.g.transposed);
  return plan;
}

#ifdef __CUDACC__
__device__ __forceinline__ int64_t LoadLabel(LabelType type, const void* labels, int64_t index) {
  if (type == LabelType::kInt64) return __ldg(static_cast<const int64_t*>(labels) + index);
  return __ldg(static_cast<const int32_t*>(labels) + index);
}

__device__ __forceinline__ bool IsPad(const Problem& p, int64_t label) {
  return p.has_pad_label && label == p.pad_label;
}
#endif

}  // namespace rrconv
