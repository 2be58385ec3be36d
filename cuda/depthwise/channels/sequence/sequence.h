// The sequence family: 1-D depthwise convolution at stride 1 with up to 32 taps, as in packed
// language-model batches.
//
// A warp slides along a *run* of consecutive outputs, kStep at a time. Its lanes hold neighbouring
// channels, and the inputs that a step needs stay in registers, so each is loaded once:
//
//              kept from the last step   loaded in this step
//   inputs     [ 0  1  2 ]               [ 3  4  5  6  7  8  9  10 ]      (a window of 4)
//   outputs                              [ 0  1  2  3  4  5  6  7  ]
//
// Output t meets tap k at input *slot* t + k. With dilation d, every d-th position forms a *phase*
// that meets no other, and a run stays in one. All lanes see the same labels, so each compares one
// (output, tap) pair and a ballot hands everyone the results. A run whose outputs all have the pad
// label loads no values.
//
// The backward pass is one kernel. It computes the sums before the activation again, and gives dx,
// dkernel and dbias while reading x and dy, and writing dx, once each.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::sequence {

constexpr int kStep = 8, kWarps = 4, kThreads = 32 * kWarps;
constexpr int kMaxTaps = 32;

// Windows up to this size leave registers for several channels a thread.
constexpr int kMaxVectorTaps = 8, kForwardVector = 4, kBackwardVector = 2;

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  int window;  // the compiled window: the taps, rounded up to a power of two
  int vector;
  ChannelSplit split;
  // A set's runs are numbered (image, block, phase). Block i starts at first + i * run_length.
  int first, run_length;
  FastDivisor phases, blocks;
  int runs_per_set;
  FastDivisor splits;  // thread blocks that share a set's runs
};

RR_HOST_DEVICE bool WantsInputGrad(const Plan& plan) { return plan.b.dx != nullptr; }
RR_HOST_DEVICE bool WantsSums(const Plan& plan) { return plan.b.dkernel || plan.b.dbias; }

// A split's partial sums: the kernel gradient, then the bias gradient.
RR_HOST_DEVICE int64_t SumsPerSplit(const Problem& p) { return (p.taps() + 1) * p.groups; }

cudaError_t LaunchForward(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::sequence
