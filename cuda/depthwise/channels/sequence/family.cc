// Plans the sequence family's launches.
#include "cuda/family.h"

#include "cuda/depthwise/channels/sequence/sequence.h"
#include "cuda/depthwise/limits.h"

namespace rrconv {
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

  const int64_t splits = CeilDiv(plan.runs_per_set, kWarps);
  plan.splits = CeilDiv(splits, CeilDiv(splits, MostSplits(p, p.groups)));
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

Work WorkOf(const Plan& plan) {
  const double tokens = plan.run_length + plan.window;
  const double values =
      tokens * plan.p.sets * plan.runs_per_set * plan.split.slices * 32 * plan.vector;
  return {{{"values", values}, {"products", values * plan.window}, {"steps", tokens}},
          {{"scalar", plan.vector == 1}, {"window", std::log2(plan.window / 4)}}};
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  const auto launch = p.direction == Direction::kForward ? LaunchForward : LaunchBackward;
  return WithPartialSums(p, plan.splits, OfferToLaunch(plan, launch, WorkOf(plan)), p.groups);
}

}  // namespace
}  // namespace sequence

extern const Family kSequenceFamily = {"sequence", sequence::MakeOffer, kKeptSums};

}  // namespace rrconv
