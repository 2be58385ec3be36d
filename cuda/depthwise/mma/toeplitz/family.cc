// Decides what the toeplitz family takes, and shares its tiles out.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/mma/toeplitz/toeplitz.h"

namespace rrconv {
namespace toeplitz {
namespace {

constexpr int kSpareRows = 2;  // of a tile with labels, for its boundaries

// The fewest waves that keep the GPU full. A block's start or end costs about as much as a tile.
int Splits(const Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int most = plan.kernel_grad() ? kKernelGradBlocksPerSm : kGatherBlocksPerSm;
  const int64_t wave = gpu.multiprocessors * gpu.Occupancy(most, plan.shared_bytes());
  const int64_t blocks = int64_t{p.sets} * plan.slices * plan.parts, tiles = plan.tiles_per_set;
  const int64_t fitting =
      plan.kernel_grad() ? kPartialSumBytes / (p.sets * p.kernel_size() * sizeof(float)) : tiles;
  const auto cost = [&](int64_t splits) {
    return CeilDiv(blocks * splits, wave) * (CeilDiv(tiles, splits) + 1);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= 8; ++waves) {
    const int64_t splits = std::max<int64_t>(std::min({waves * wave / blocks, fitting, tiles}), 1);
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, p.direction == Direction::kInputGrad)};
  const Axis& axis = p.width;
  plan.before = plan.g.transposed ? axis.taps - 1 - axis.pad : axis.pad;
  const int reach = std::max<int>(CeilDiv(axis.taps - 1, kSegmentTokens), 1);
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

  plan.splits = Splits(plan, gpu);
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
  const double filled = 1. * plan.g.dst.width /
                        (plan.tiles_per_row * int64_t{kRows * kSegmentTokens}) * p.groups /
                        (plan.slices * 2 * kPairs);
  return p.width.taps <= 16 || filled * p.width.taps < 9 + 5 * plan.reach
             ? "is slower on short windows, and on rows that leave its tiles this empty"
             : nullptr;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  RR_RETURN_IF_ERROR(LaunchDeal(plan, stream));
  if (!plan.kernel_grad()) return LaunchGather(plan, stream);
  RR_RETURN_IF_ERROR(LaunchKernelGrad(plan, stream));
  return ReducePartials({p.gradient_type(), plan.partials(), p.sets, plan.splits, p.kernel_size()},
                        plan.b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  if (plan.pass_bytes() > TableBudget(p)) {
    return Offer::Cannot("would need too much scratch memory for so few channels");
  }
  const size_t sums = plan.kernel_grad() ? p.sets * p.kernel_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return WithRepair(p, gpu, {plan.pass_bytes() + sums * sizeof(float), launch, Slower(plan)});
}

}  // namespace
}  // namespace toeplitz

extern const Family kToeplitzFamily = {"toeplitz", toeplitz::MakeOffer, kInputGradEpilogue};

}  // namespace rrconv
