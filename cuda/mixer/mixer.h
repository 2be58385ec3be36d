// A language model's token mixer in one pass over memory, for windows of up to 4 taps.
//
// A thread owns 16 bytes of channels and walks along a *run* of tokens, four at a time, with the
// window's inputs in registers. Its rows of x, the gates and the cotangent come through a ring in
// shared memory that no other thread reads, so loads run far ahead with no barrier and no
// registers:
//
//   ring    [ kept ] [ at work ] [ on its way ] [ on its way ]      groups of 4 tokens
//
// All lanes see the same labels, so each compares those of one token, and a ballot hands everyone
// the results for 32. A warp's *slice* of the channels has whole heads, so shuffles sum them. With
// a dilation, runs go along the strands of a row. Small calls do without a ring: see direct.cuh.
#pragma once

#include "core/mixer.h"
#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv::mixer {

constexpr int kTaps = 4, kGroup = 4, kVectorBytes = 16;
// A block is one warp, so that no warp idles at a width like 768.
constexpr int kThreads = 32;

// Why these kernels cannot run a call, or null. Of each pointer only the alignment counts.
const char* Limits(const PackedMixer& mixer);
const char* Limits(const Update& update);

// Any amount that holds one set of float32 gradients of the parameters will do.
size_t ScratchBytes(const PackedMixer& mixer);

// These need a call that `Limits` allows.
cudaError_t LaunchPacked(const PackedMixer& mixer, const Gpu& gpu, cudaStream_t stream);
cudaError_t LaunchUpdate(const Update& update, const Gpu& gpu, cudaStream_t stream);

// Any update, with a thread for each element.
cudaError_t LaunchGeneralUpdate(const Update& update, cudaStream_t stream);

// What a kernel is compiled for. Each takes more registers and instructions than the one before.
enum Options { kNoOptions, kSomeOptions, kTokenTaps };

inline Options OptionsOf(const Mixer& m) {
  return m.token_kernel ? kTokenTaps : m.has_options() ? kSomeOptions : kNoOptions;
}

// Where the arrays of tokens lie in a thread's ring, in bytes. At 0 is x.
struct RingLayout {
  int in_gate, out_gate, skip, dy;
  int bytes;  // of the block's

  RingLayout(const Mixer& mixer, bool is_backward);
};

// How warps share out the channels. Each part has slices of its own.
struct Slices {
  FastDivisor count, token_head;  // the latter in channels
  struct {
    int first_slice, lanes;  // that a slice uses
    FastDivisor head_lanes;
  } parts[Mixer::kMostParts];

  explicit Slices(const Mixer& mixer);
};

// How blocks share out channels and rows. They are numbered (row, run, phase, slice).
struct Runs {
  FastDivisor phases, per_strand;
  int length;
  Slices slices;
};

cudaError_t LaunchForward(const PackedMixer& mixer, const Runs& runs, cudaStream_t stream);
// Blocks are numbered (slice, split), and take every `splits`-th run. They write partial sums of
// shape (splits, taps + 1, channels).
cudaError_t LaunchBackward(const PackedMixer& mixer, const Runs& runs, int splits,
                           cudaStream_t stream);

constexpr int ForwardBlocksPerSm(Options options) { return options == kTokenTaps ? 12 : 16; }
constexpr int kLongestForwardRun = 16, kBackwardBlocksPerSm = 8;
constexpr int kForwardGroups = 3, kBackwardGroups = 4;  // of a ring

constexpr int kDirectChannels = 4;                       // of a thread
constexpr int kDirectWarps = 8, kDirectBlocksPerSm = 2;  // in a backward pass

// How the blocks of a direct backward pass share out channels, and the groups of all the rows. They
// are numbered (split, slice of the channels).
struct Rounds {
  FastDivisor slices, per_row;
  int count;

  RR_HOST_DEVICE int groups() const { return count * kDirectWarps - 1; }  // a block's own
};

cudaError_t LaunchDirectForward(const PackedMixer& mixer, cudaStream_t stream);
// Writes partial sums as `LaunchBackward` does.
cudaError_t LaunchDirectBackward(const PackedMixer& mixer, const Rounds& rounds, int splits,
                                 cudaStream_t stream);

}  // namespace rrconv::mixer
