// Decides what the diagonal family takes, and cuts it into tracks.
#include "cuda/family.h"

#include "cuda/common/waves.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/mma/diagonal/diagonal.h"

namespace rrconv {
namespace diagonal {
namespace {

// Each band adds the steps that its window reaches beyond it. More bands fill the GPU more evenly.
Cut CutBands(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int most = plan.has_floats() ? plan.window.FloatBlocksPerSm()
                                     : plan.window.BlocksPerSm(plan.kernel_grad());
  const int resident = gpu.Occupancy(most, plan.shared_bytes());
  const int64_t wave =
      std::max<int64_t>(gpu.multiprocessors * resident / (int64_t{p.sets} * plan.slices), 1);
  const int64_t at_once = std::min(wave, MostSplits(p, p.has_output * p.groups));
  const int64_t pairs = CeilDiv(plan.runs_per_set, 2);
  constexpr int kStepsForSetUp = 4;
  // A last wave that is not full has more of each multiprocessor, and so runs faster.
  const auto waves = [&](int64_t bands) {
    return (CeilDiv(pairs * bands, at_once) + 1. * pairs * bands / at_once) / 2;
  };
  const Cut cut =
      CutIntoRuns(plan.g.dst.height, 256, INT_MAX, plan.window.ages() - 1 + kStepsForSetUp, waves);
  plan.bands = cut.count, plan.band_rows = cut.length;
  plan.tracks_per_set = pairs * plan.bands;
  // A block loads its weights once, which for a short track is a sixth of the work. So without
  // labels, and in a half type, it takes several such tracks in turn.
  constexpr int kStepsOfABlock = 64;
  const bool takes_turns = !plan.has_floats() && !p.labelled();
  const int most_turns =
      takes_turns ? Max(kStepsOfABlock / (cut.length + plan.window.ages() - 1), 1) : 1;
  const int64_t rounds = CeilDiv(plan.tracks_per_set, wave);
  const int64_t turns = CeilDiv(rounds, CeilDiv(rounds, most_turns));
  plan.splits = plan.kernel_grad() ? std::min<int64_t>(at_once, plan.tracks_per_set)
                                   : CeilDiv(plan.tracks_per_set, turns);
  return cut;
}

Plan MakePlan(const Problem& p) {
  Plan plan = {p, {p.depth.taps, p.width.taps, p.width.stride}};
  const Side& dst = plan.g.dst;
  plan.before_depth = plan.Before(p.depth);
  plan.before_height = plan.Before(p.height);
  plan.before_width = plan.Before(p.width);
  // The regions of a small image are rarely as tall as a chunk's windows.
  plan.votes = p.has_pad_label || dst.height > 64;
  plan.runs_across = CeilDiv(dst.width, kRun);
  plan.depth = dst.depth;
  plan.runs_per_set = p.images * dst.depth * plan.runs_across;
  plan.steps = dst.height + plan.window.ages() - 1;
  plan.slices = CeilDiv(p.groups, kSliceChannels);
  return plan;
}

const char* BackwardLimits(const Problem& p) {
  if (!p.has_output || !p.gives_dz) return "has a fused backward pass only from the output to dz";
  if (!p.HasEveryImage(p.steps.dy) || !p.HasEveryImage(p.steps.output)) {
    return "needs an output and a cotangent for each image in a fused backward pass";
  }
  return nullptr;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  const Window window = {p.depth.taps, p.width.taps, p.width.stride};
  const bool is_square = p.height.taps == p.width.taps && p.height.stride == p.width.stride;
  if (!is_square || p.depth.stride > 1 || std::count(kWindows, std::end(kWindows), window) == 0) {
    return "needs a 3x3, 5x5, 7x7 or 3x3x3 window at stride 1, or 5x5 at stride 2";
  }
  const bool walks_outputs =
      p.direction == Direction::kForward || p.direction == Direction::kKernelGrad;
  if (window.stride > 1 && (SizeOf(p.type) != 2 || !walks_outputs)) {
    return "takes a stride only in half types, in the forward pass and the kernel gradient";
  }
  if (p.groups % kWarpChannels != 0 || p.groups > 1 << 20)
    return "needs a multiple of 8 channels, up to 2^20";
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (axis.dilation > 1) return "has no dilation";
    if (std::abs(axis.pad) > 1 << 28) return "has a padding too large for its 32-bit positions";
  }
  if (std::max(p.width.in, p.width.out) > (1 << 29) / p.groups / window.stride)
    return "takes at most 2^29 values in the rows of a step";
  return p.direction == Direction::kBackward ? BackwardLimits(p) : nullptr;
}

// A step takes the same time whether its runs and its slice are full or not.
Work WorkOf(const Plan& plan, const Cut& cut) {
  const double row =
      1. * plan.p.sets * plan.slices * plan.tracks_per_set * kPixels * kSliceChannels;
  const double products = row * cut.length * plan.p.taps();
  return {{{"table", plan.mask_count()},
           {"values", row * (cut.length + plan.window.ages() - 1) * plan.window.lines()},
           {plan.has_floats() ? "floats" : "products", products},
           {"steps", cut.steps * (plan.p.taps() + 16)}},
          {{"votes", plan.p.labelled() && plan.votes},
           {"predicated", plan.p.labelled() && plan.has_floats()}}};
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  if (plan.p.labelled()) RR_RETURN_IF_ERROR(LaunchMasks(plan, stream));
  if (plan.has_floats()) return LaunchFloats(plan, stream);
  return plan.kernel_grad() ? LaunchKernelGrad(plan, stream) : LaunchGather(plan, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  Plan plan = MakePlan(p);
  const int64_t mask_bytes = plan.mask_count() * sizeof(uint64_t);
  if (plan.mask_count() > 1 << 30 || mask_bytes > TableBudget(p)) {
    return Offer::Cannot("would need too much scratch memory for its masks");
  }
  const Work work = WorkOf(plan, CutBands(plan, gpu));
  const Offer offer = WithPartialSums(p, plan.splits, OfferToLaunch(plan, Launch, work, mask_bytes),
                                      p.has_output * p.groups);
  const bool skips = plan.has_floats() && p.labelled() && !plan.kernel_grad();
  return skips ? offer : WithRepair(p, gpu, offer);
}

}  // namespace
}  // namespace diagonal

extern const Family kDiagonalFamily = {
    "diagonal", diagonal::MakeOffer,
    kPixelFactors | kInputGradEpilogue | kKeptSums | kFromRelu | kFromSums};

}  // namespace rrconv
