// The tiny family: depthwise problems so small that a launch's latency is most of their time.
//
// Each direction is one launch, with no table and no scratch memory. A thread holds four channels
// of one pixel, and starts all its loads before it uses any:
//
//   taps, weights, labels, bias, residual  --one round trip to memory-->  sums  -->  store
//
// Instructions and arguments come from a cold cache, so both are kept short: indices have 32 bits,
// and `Args` stands in for the whole problem.
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/common/index.h"

namespace rrconv::tiny {

constexpr int kVector = 4;

// A kernel visits a square of 3, 5 or 7 taps a side that covers the window.
constexpr int kMaxSpan = 7;
inline int Span(const Problem& p) { return std::max({p.height.taps, p.width.taps, 3}) | 1; }

struct AxisArgs {
  FastDivisor dst_size, stride;
  int src_size, taps, dilation, pad;
};

// What most calls leave unused comes last.
struct Args {
  Operand src, kernel;
  void* result;
  FastDivisor vectors, images;
  AxisArgs height, width;
  int threads;  // the destination's vectors
  Epilogue epilogue;
  Operand src_labels, dst_labels, dy;
  int64_t pad_label;  // outside the range of int if there is none
  bool wide_gradients;
};

cudaError_t LaunchGather(const Problem& p, const Args& args, cudaStream_t stream);
cudaError_t LaunchKernelGrad(const Problem& p, const Args& args, cudaStream_t stream);

}  // namespace rrconv::tiny
