// Decides what the toeplitz family takes, and shares its tiles out.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/toeplitz/toeplitz.h"

namespace rrconv {
namespace toeplitz {
namespace {

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, p.direction == Direction::kInputGrad)};
  const Axis& axis = p.width;
  plan.before = plan.g.transposed ? axis.taps - 1 - axis.pad : axis.pad;
  const int reach = std::max<int>(CeilDiv(axis.taps - 1, kSegmentTokens), 1);
  plan.reach = plan.kernel_grad() ? std::min(reach, kPartReach) : reach;
  plan.parts = CeilDiv(reach, plan.reach);
  plan.slices = CeilDiv(p.groups, 2 * kPairs);
  plan.tiles_per_row = CeilDiv(plan.g.dst.width, kTileTokens);
  plan.tiles_per_set = p.images * plan.tiles_per_row;

  plan.src.segments = kSegments + plan.reach;
  plan.dst.segments = kSegments;
  plan.src_labels = 0;
  plan.dst_labels = plan.src.pitch();
  plan.src.start = plan.dst_labels + plan.dst.pitch();
  plan.dst.start = plan.src.end();

  const int most = plan.kernel_grad() ? kKernelGradBlocksPerSm : kGatherBlocksPerSm;
  const int64_t wave = gpu.multiprocessors * gpu.Occupancy(most, plan.shared_bytes());
  const int64_t blocks_per_split = int64_t{p.sets} * plan.slices * plan.parts;
  int64_t splits = (plan.kernel_grad() ? 1 : 2) * wave / blocks_per_split;
  if (plan.kernel_grad()) splits = std::min<int64_t>(splits, kPartialSumBytes / (p.sets * p.kernel_size() * sizeof(float)));
  plan.splits = CeilDiv(plan.tiles_per_set, CeilDiv(plan.tiles_per_set, std::max<int64_t>(splits, 1)));
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  if (!p.depth.trivial() || !p.height.trivial()) return "needs one spatial axis";
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (SizeOf(p.type) != 2) return "takes only bfloat16 and float16";
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (p.groups % 8 != 0 || p.groups > 1 << 24) return "needs a multiple of 8 channels, up to 2^24";
  if (p.width.stride != 1 || p.width.dilation != 1) return "has no strides or dilation";
  if (p.width.taps > kMaxTaps) return "takes at most 257 taps";
  if (std::abs(p.width.pad) > 1 << 29) return "has a padding too large for its 32-bit steps";
  return nullptr;
}

// A tile takes the same time for any window up to 33 taps, and whether it is full or not. The strip
// family's time follows the products that count.
const char* Slower(const Plan& plan) {
  const Problem& p = plan.p;
  const double filled = 1. * plan.g.dst.width / (plan.tiles_per_row * int64_t{kTileTokens}) * p.groups / (plan.slices * 2 * kPairs);
  if (p.width.taps < 16) return "is slower on fewer than 16 taps";
  return filled * p.width.taps < 9 + 5 * plan.reach ? "is slower on rows that leave its tiles this empty" : nullptr;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (!plan.kernel_grad()) return LaunchGather(plan, stream);
  RR_RETURN_IF_ERROR(LaunchKernelGrad(plan, stream));
  return ReducePartials({p.gradient_type(), plan.b.scratch, p.sets, plan.splits, p.kernel_size()}, plan.b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  const size_t sums = plan.kernel_grad() ? p.sets * p.kernel_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return {sums * sizeof(float), launch, Slower(plan)};
}

}  // namespace
}  // namespace toeplitz

extern const Family kToeplitzFamily = {"toeplitz", toeplitz::MakeOffer, kInputGradEpilogue};

}  // namespace rrconv
