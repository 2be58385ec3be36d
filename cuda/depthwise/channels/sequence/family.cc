// Plans the sequence family's launches.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/depthwise/channels/sequence/sequence.h"
#include "cuda/depthwise/limits.h"

namespace rrconv {

extern const Family kPixelFamily;

namespace sequence {
namespace {

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, false)};
  const Axis& axis = p.width;
  const bool forward = p.direction == Direction::kForward;
  for (plan.window = 4; plan.window < axis.taps;) plan.window *= 2;
  const int wide = forward ? kForwardVector : kBackwardVector;
  plan.vector = plan.window <= kMaxVectorTaps && p.groups % wide == 0 ? wide : 1;
  plan.split.vectors = p.groups / plan.vector;
  plan.split.lanes = 32;
  plan.split.slices = CeilDiv(plan.split.vectors, 32);
  plan.split.rows = kWarps;

  // Backward, the runs must cover every input slot as well as every output.
  const int64_t end = forward ? axis.out : std::max(axis.out, axis.in + axis.pad);
  plan.first = forward || axis.pad >= 0 ? 0 : -CeilDiv(-axis.pad, axis.dilation);
  const int64_t positions = end - int64_t{plan.first} * axis.dilation;
  plan.phases = std::min<int64_t>(axis.dilation, positions);
  const int64_t length = CeilDiv(positions, axis.dilation);

  // Long runs spread the cost of filling the window; short ones fill the device.
  const int64_t threads_per_block = p.batch() * plan.phases * plan.split.slices * 32;
  const int64_t wanted = CeilDiv(length, CeilDiv(gpu.threads() / 2, threads_per_block));
  const int64_t longest = (forward ? 16 : 32) * plan.window;
  plan.blocks = CeilDiv(length, std::clamp<int64_t>(wanted, 2 * plan.window, longest));
  plan.run_length = RoundUp(CeilDiv(length, plan.blocks), kStep);
  plan.blocks = CeilDiv(length, plan.run_length);
  plan.runs_per_set = p.images * plan.blocks * plan.phases;

  int64_t splits = CeilDiv(plan.runs_per_set, kWarps);
  if (p.sums_over_batch()) {
    const int64_t most = kPartialSumBytes / (p.sets * SumsPerSplit(p) * sizeof(float));
    splits = CeilDiv(splits, CeilDiv(splits, std::max<int64_t>(most, 1)));
  }
  plan.splits = splits;
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  if (!p.depth.trivial() || !p.height.trivial()) return "needs one spatial axis";
  if (p.width.taps > kMaxTaps) return "takes at most 32 taps";
  if (p.width.stride != 1) return "has no strides";
  if (p.width.dilation > 1 << 20 ||
      int64_t{p.width.dilation} * p.groups * SizeOf(p.type) > INT32_MAX ||
      p.batch() * (int64_t{p.width.in} + p.width.out + std::abs(p.width.pad)) > INT32_MAX) {
    return "has a dilation or padding too large for its 32-bit steps";
  }
  return nullptr;
}

const char* Slower(const Problem& p, const Gpu& gpu) {
  // The pixel family comes first, but has no backward pass through a bias or an activation.
  if (p.direction == Direction::kBackward) {
    Problem part = p;
    part.has_bias = false;
    part.activation = Activation::kNone;
    const Offer rival = kPixelFamily.offer(part, gpu);
    if (!rival.cannot && !rival.slower) return "is slower on a few channels than separate passes";
  }
  // With pairs of channels, the strip family does a long window's products in fewer instructions.
  const bool recomputes = p.direction == Direction::kBackward && p.activation != Activation::kNone;
  if (p.width.taps <= kMaxVectorTaps || p.groups % 2 != 0 || recomputes) return nullptr;
  return "is slower on more than 8 taps, except backward through an activation";
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (p.direction == Direction::kForward) return LaunchForward(plan, stream);
  RR_RETURN_IF_ERROR(LaunchBackward(plan, stream));
  if (!WantsSums(plan)) return cudaSuccess;
  return ReducePartials(
      {p.gradient_type(), plan.b.scratch, p.sets, plan.splits, p.kernel_size(), p.groups},
      plan.b.dkernel, plan.b.dbias, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  const size_t sums = p.sums_over_batch() ? p.sets * SumsPerSplit(p) * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return {sums * sizeof(float), launch, Slower(p, gpu)};
}

}  // namespace
}  // namespace sequence

extern const Family kSequenceFamily = {"sequence", sequence::MakeOffer};

}  // namespace rrconv
