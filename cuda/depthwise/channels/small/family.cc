// Plans the small family's launches.
#include "cuda/family.h"

#include "cuda/depthwise/channels/small/small.h"
#include "cuda/depthwise/limits.h"

namespace rrconv {
namespace small {
namespace {

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, p.direction != Direction::kForward)};
  // A larger window, transposed, has the least arithmetic for its indices and labels. So its slices
  // are narrow.
  const bool is_narrow = p.width.taps > 3 && p.direction == Direction::kInputGrad;
  plan.split = ChannelSplit(p.groups / kVector, is_narrow ? 8 : 32, kThreads);
  if (plan.g.transposed && p.width.stride == 2) {
    plan.top = -(p.height.pad & 1);
    plan.left = -(p.width.pad & 1);
  }
  plan.tiles_across = CeilDiv(plan.g.dst.width - plan.left, kTileWidth);
  plan.tiles_down = CeilDiv(plan.g.dst.height - plan.top, kTileHeight);
  plan.images = p.images;
  plan.tiles_per_set = p.images * plan.tiles_down * plan.tiles_across;
  const int64_t threads = int64_t{p.sets} * plan.tiles_per_set * plan.split.vectors;
  const int64_t most =
      SeveralSlices(SizeOf(p.type), p.width.taps, p.width.stride, plan.g.transposed)
          ? std::clamp<int64_t>(threads / gpu.threads(), 1, 4)
          : 1;
  plan.slice_groups = CeilDiv(plan.split.slices, most);
  plan.slices_per_block = CeilDiv(plan.split.slices, plan.slice_groups);
  // The backward blocks loop over tiles, and exactly one wave of them is fastest.
  const int64_t blocks = int64_t{p.sets} * plan.split.slices;
  plan.splits = std::max<int64_t>(
      std::min({gpu.multiprocessors *
                    BackwardBlocksPerSm(SizeOf(p.type), p.width.taps, p.width.stride) / blocks,
                MostSplits(p), CeilDiv(plan.tiles_per_set, plan.split.rows)}),
      1);
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  const int taps = p.width.taps, most = p.direction == Direction::kInputGrad ? 5 : 4;
  const bool may_be_larger = p.width.stride == 2 && SizeOf(p.type) == 2;
  if (!p.depth.trivial() || p.height.taps != taps || taps < 3 ||
      taps > (may_be_larger ? most : 3)) {
    return "needs a 3x3 window, or in a half type at stride 2 a 4x4 one or the input gradient of "
           "5x5";
  }
  if (taps > 3 && p.direction == Direction::kBackward) return "has no fused backward pass for 4x4";
  if (p.height.dilation != 1 || p.width.dilation != 1) return "has no dilation";
  if (p.height.stride != p.width.stride || p.width.stride > 2) {
    return "needs both strides 1 or both 2";
  }
  if (p.groups % kVector != 0) return "needs a multiple of 4 channels";
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (int64_t{std::max(p.width.in, p.width.out)} * p.groups > 1 << 26) {
    return "takes at most 2^26 elements in an image row";
  }
  if (p.direction == Direction::kBackward && (p.has_bias || p.activation != Activation::kNone)) {
    return "has no fused backward pass through a bias or an activation";
  }
  return nullptr;
}

Work WorkOf(const Plan& plan) {
  const ChannelSplit& split = plan.split;
  const double threads = 1. * plan.p.sets * plan.tiles_per_set * split.slices * split.lanes;
  const int64_t tiles = CeilDiv(plan.tiles_per_set, plan.splits * split.rows);
  return {{{"values", threads * kTilePixels * kVector},
           {"steps", plan.p.sums_over_batch() ? tiles : plan.slices_per_block}},
          {{"narrow", std::log2(32. / split.lanes)},
           {"4x4", plan.p.width.taps == 4},
           {"5x5", plan.p.width.taps == 5}}};
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  const auto launch = p.sums_over_batch() ? LaunchBackward : LaunchGather;
  return WithPartialSums(p, plan.splits, OfferToLaunch(plan, launch, WorkOf(plan)));
}

}  // namespace
}  // namespace small

extern const Family kSmallFamily = {"small", small::MakeOffer, kInputGradEpilogue | kKeptSums};

}  // namespace rrconv
