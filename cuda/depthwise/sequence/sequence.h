// The sequence family: 1-D depthwise convolution at stride 1 with up to 32 taps, as in packed
// language-model batches. Its backward pass is one kernel that recomputes the pre-activation and
// gives dx, dkernel and dbias, in three passes over memory.
//
// Dilation splits a sequence into phases that never meet. Within a phase, output t and tap k meet
// at input slot t + k. A warp walks a *run* of one phase in batches of kBatch outputs, with its
// lanes across channels and the window in registers. All lanes share the labels, so each compares
// one (output, tap) pair and a ballot hands everyone the results. A run whose outputs all have
// the pad label loads no values.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"

namespace rrconv::sequence {

constexpr int kBatch = 8, kWarps = 4, kThreads = 32 * kWarps;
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
  Divisor phases, blocks;
  int runs_per_set;
  Divisor splits;  // thread blocks that share a set's runs
};

RR_HOST_DEVICE bool WantsInputGrad(const Plan& plan) { return plan.b.dx != nullptr; }
RR_HOST_DEVICE bool WantsSums(const Plan& plan) { return plan.b.dkernel || plan.b.dbias; }

// A split's partial sums: the kernel gradient, then the bias gradient.
RR_HOST_DEVICE int64_t SumsPerSplit(const Problem& p) { return (p.taps() + 1) * p.groups; }

cudaError_t LaunchForward(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::sequence
