// Decides what the toeplitz family takes, and shares its tiles out.
#include "cuda/family.h"

#include "cuda/common/waves.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/mma/toeplitz/toeplitz.h"

namespace rrconv {
namespace toeplitz {
namespace {

constexpr int kSpareRows = 2;  // of a tile with labels, for its boundaries

Cut CutTiles(const Plan& plan, const Gpu& gpu) {
  const int resident = plan.kernel_grad() ? kKernelGradBlocksPerSm : kGatherBlocksPerSm;
  const int64_t wave = gpu.multiprocessors * gpu.Occupancy(resident, plan.shared_bytes());
  const int64_t blocks = int64_t{plan.p.sets} * plan.slices * plan.parts;
  // A block's start or end costs about as much as a tile.
  return CutIntoRuns(plan.tiles_per_set, INT_MAX, std::min(8 * wave / blocks, MostSplits(plan.p)),
                     1, [&](int64_t splits) { return CeilDiv(blocks * splits, wave); });
}

Plan MakePlan(const Problem& p) {
  Plan plan = {p};
  plan.before = plan.Before(p.width);
  const int reach = std::max<int>(CeilDiv(p.width.taps - 1, kSegmentTokens), 1);
  plan.reach = plan.kernel_grad() ? std::min(reach, kPartReach) : reach;
  plan.parts = CeilDiv(reach, plan.reach);
  plan.slices = CeilDiv(p.groups, 2 * kPairs);
  const int most_segments = p.labelled() ? kRows - kSpareRows : kRows;
  plan.tiles_per_row = CeilDiv(plan.g.dst.width, most_segments * kSegmentTokens);
  plan.tiles_per_set = p.images * plan.tiles_per_row;

  const int segments = CeilDiv(plan.g.dst.width, plan.tiles_per_row * kSegmentTokens);
  // A kernel gradient ends with its sums in the source's planes, which need their full size for
  // that.
  const auto pitch = [](int segments) {
    return static_cast<int>(RoundUp(segments * kSegmentPitch, 8));
  };
  plan.src = {2 * sizeof(Pass) / 4 + kSegmentPitch, segments + plan.reach,
              pitch(kRows + plan.reach + 1)};
  plan.dst = {plan.src.Plane(kPairs), segments, pitch(kRows)};
  plan.most_passes = p.labelled() ? CeilDiv(plan.dst.tokens(), kRows) : 1;
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  if (!p.depth.trivial() || !p.height.trivial()) return "needs one spatial axis";
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (SizeOf(p.type) != 2) return "takes only bfloat16 and float16";
  if (p.keeps_sums && p.has_pad_label && p.activation == Activation::kSigmoid) {
    return "keeps its sums under a pad label only for activations that leave 0 as it is";
  }
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (p.groups % 8 != 0 || p.groups > 1 << 24) return "needs a multiple of 8 channels, up to 2^24";
  if (p.width.stride != 1 || p.width.dilation != 1) return "has no strides or dilation";
  if (p.width.taps > kMaxTaps) return "takes at most 257 taps";
  if (std::abs(p.width.pad) > 1 << 29) return "has a padding too large for its 32-bit steps";
  return nullptr;
}

// A tile takes the same time whether it is full or not.
Work WorkOf(const Plan& plan, const Cut& cut) {
  const double values = 1. * plan.tiles() * plan.slices * 2 * kPairs * kRows * kSegmentTokens;
  return {{{"values", values},
           {"products", values * (plan.reach + 1)},
           {"steps", cut.steps * (plan.reach + 3)}}};
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  RR_RETURN_IF_ERROR(LaunchDeal(plan, stream));
  return plan.kernel_grad() ? LaunchKernelGrad(plan, stream) : LaunchGather(plan, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  Plan plan = MakePlan(p);
  if (plan.pass_bytes() > TableBudget(p)) {
    return Offer::Cannot("would need too much scratch memory for so few channels");
  }
  const Cut cut = CutTiles(plan, gpu);
  plan.splits = cut.count;
  const Offer offer = OfferToLaunch(plan, Launch, WorkOf(plan, cut), plan.pass_bytes());
  return WithRepair(p, gpu, WithPartialSums(p, plan.splits, offer));
}

}  // namespace
}  // namespace toeplitz

extern const Family kToeplitzFamily = {"toeplitz", toeplitz::MakeOffer,
                                       kInputGradEpilogue | kKeptSums};

}  // namespace rrconv
