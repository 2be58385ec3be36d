// The one repair of sums that met a value that is not finite.
//
// Tensor cores cannot skip a product, so the families that use them multiply by zero instead. Zero
// times an infinity or a NaN is NaN. Each of their results is therefore either right or NaN, and a
// NaN is either *true*, if the products that count make it, or *spurious*.
//
// A family's kernel that stores a NaN calls `ReportNan`. After it comes one more kernel, which ends
// at once if there is no report. Otherwise the whole GPU looks for the NaNs, in two steps:
//
//   screen   A thread adds a few of a sum's products, those most likely to be NaN. If they make
//            one, it is true and stays. This keeps an array that is full of them cheap. A short
//            sum is finished here.
//   sum      Several threads share out all the products of any other, in a fixed order.
//
// Both work on a *run*: neighbouring channels of the result that one instruction loads. results.cu
// repairs the forward pass and the input gradient, and weights.cu the kernel gradient.
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv::repair {

constexpr int kWarps = 16, kThreads = 32 * kWarps;  // a multiprocessor gets one block
constexpr int kAtOnce = 4;                          // a thread's loads in flight

// How the taps of one axis lead from a destination to its sources, in either direction.
struct Reach {
  int dst_step, tap_step, offset, size;
  FastDivisor spread;  // transposed, only every so many positions have a source
  int taps, own_tap;

  Reach() = default;
  Reach(const Axis& a, bool transposed)
      : dst_step(transposed ? 1 : a.stride),
        tap_step(transposed ? -a.dilation : a.dilation),
        offset(transposed ? a.pad : -a.pad),
        size(transposed ? a.out : a.in),
        spread(transposed ? a.stride : 1),
        taps(a.taps),
        own_tap(std::clamp(a.pad / a.dilation, 0, a.taps - 1)) {}

  // `tap` counts back from the one at the destination's own position, which is the likeliest to
  // count and to be NaN. It becomes the place in the window. Clears `exists` if there is no source.
  RR_HOST_DEVICE int Source(int dst, int& tap, bool& exists) const {
    tap = tap <= own_tap ? own_tap - tap : tap;
    int source = dst * dst_step + tap * tap_step + offset;
    exists &= source >= 0;
    if (spread > 1) exists &= spread.DivMod(source) == 0;
    exists &= source < size;
    return source;
  }
};

struct Plan {
  Problem p;
  Buffers b;
  Gather g;

  int run;  // channels; they lie in one group, unless the call is depthwise
  FastDivisor width, height, depth, images;  // of the sums
  FastDivisor taps, taps_across, taps_down, src_per_group, dst_per_group;
  // A *term* of a sum of y or dx has one tap, and this many neighbouring source channels of a
  // group.
  int members;
  FastDivisor terms_per_tap;
  int terms;
  Reach reach[3];  // depth, height and width
  int multiprocessors;
  size_t scratch_bytes;  // the family's, which it has finished with

  RR_HOST_DEVICE int64_t weight_runs() const { return p.sets * p.kernel_size() / run; }
  // A kernel gradient's scratch memory starts with a list that can hold them all.
  RR_HOST_DEVICE size_t list_bytes() const { return RoundUp(weight_runs() * sizeof(int), 16); }
};

// Finds the current device's slots for `Buffers::nan_reports`.
cudaError_t FindReports(unsigned long long*& reports);

cudaError_t LaunchResults(const Plan& plan, cudaStream_t stream);
cudaError_t LaunchWeights(const Plan& plan, cudaStream_t stream);

}  // namespace rrconv::repair
