// Decides what the stem family takes, and cuts it into tiles.
#include "cuda/family.h"

#include "cuda/common/waves.h"
#include "cuda/grouped/stem/gradients.h"

namespace rrconv {
namespace stem {
namespace {

constexpr int kMaxStride = 4, kMaxSpan = 16, kMaxTileWidth = 16;
constexpr int kMaxWeightBytes = 52 << 10, kMaxBoxBytes = 48 << 10;

// The input positions that this many quads read.
int BoxSize(const Axis& axis, int quads) {
  return (2 * quads - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

ForwardPlan PlanForward(const Problem& p, const Gpu& gpu) {
  ForwardPlan plan = {p};
  plan.quads_down = p.pooled() ? p.pooling.height.out : CeilDiv(p.height.out, 2);
  plan.quads_across = p.pooled() ? p.pooling.width.out : CeilDiv(p.width.out, 2);
  plan.images = p.images;
  plan.window_width = p.width.taps;
  plan.steps = CeilDiv(p.taps(), kStepTaps);
  plan.slices = CeilDiv(p.out_channels(), kSliceChannels);
  plan.tiles_across = CeilDiv(plan.quads_across, kMaxTileWidth);
  plan.tile_width = CeilDiv(plan.quads_across, plan.tiles_across);
  plan.box_width = BoxSize(p.width, plan.tile_width);
  // The tallest tile that fits and leaves enough blocks to fill the GPU.
  for (int rows = 16; rows >= 2; rows /= 2) {
    plan.tiles_down = CeilDiv(plan.quads_down, rows);
    plan.half_height = CeilDiv(plan.quads_down, 2 * plan.tiles_down);
    plan.slots = BoxSize(p.height, plan.half_height) * plan.box_width;
    if (plan.box_bytes() <= kMaxBoxBytes && plan.blocks() >= gpu.multiprocessors * kBlocksPerSm) {
      break;
    }
  }
  return plan;
}

KernelGradPlan PlanKernelGrad(const Problem& p, const Gpu& gpu) {
  constexpr int kSide = KernelGradPlan::kSide;
  KernelGradPlan plan = {p, {}, Gather(p, {}, false)};
  plan.tiles_across = CeilDiv(p.width.out, kSide);
  plan.tiles_down = CeilDiv(p.height.out, kSide);
  plan.tiles_per_set = p.images * plan.tiles_down * plan.tiles_across;
  plan.box_width = BoxSize(p.width, kSide / 2);
  plan.box_pixels = BoxSize(p.height, kSide / 2) * plan.box_width;
  plan.window_width = p.width.taps;
  plan.slices = CeilDiv(p.out_per_group, kGradChannels);
  const int warps = CeilDiv(p.taps(), KernelGradPlan::kWarpGroups * kGroupTaps);
  plan.tap_warps = warps > 2 ? kWarps : warps;
  plan.tap_parts = CeilDiv(warps, plan.tap_warps);
  const int most = p.in_per_group < 4 ? KernelGradPlan::kBlocksPerSm : 2;
  const int64_t wave = gpu.multiprocessors * gpu.Occupancy(most, plan.shared_bytes());
  plan.splits = std::clamp<int64_t>(
      std::min(wave / plan.slices / plan.tap_parts / p.sets, MostSplits(p) / plan.row_warps()), 1,
      plan.tiles_per_set);
  return plan;
}

// The outputs that reach the inputs of one stride: the first, and how many follow it.
std::pair<int, int> Reach(const Axis& axis) {
  const auto divide_up = [&](int n) { return n > 0 ? CeilDiv(n, axis.stride) : n / axis.stride; };
  const int first = divide_up(axis.pad - (axis.taps - 1) * axis.dilation);
  return {first, divide_up(axis.pad) - first};
}

// The tile that needs the fewest blocks. The smallest always fits.
InputGradPlan PlanInputGrad(const Problem& p) {
  constexpr int kInputs = InputGradPlan::kInputs;
  InputGradPlan plan = {p};
  const auto [top, more_rows] = Reach(p.height);
  const auto [left, more_columns] = Reach(p.width);
  int64_t fewest = INT64_MAX;
  for (int columns = 1; columns <= 32; ++columns) {
    for (int groups = 1; groups * columns * plan.phases() <= InputGradPlan::kThreads; ++groups) {
      if ((groups * kInputs + more_rows) * (columns + more_columns) > InputGradPlan::kOutputs)
        break;
      const int64_t across = CeilDiv(p.width.in, columns * p.width.stride);
      const int64_t down = CeilDiv(p.height.in, groups * kInputs * p.height.stride);
      if (across * down > fewest) continue;
      fewest = across * down;
      plan.tiles_across = across, plan.tiles_down = down;
      plan.columns = columns, plan.row_groups = groups;
    }
  }
  plan.images = p.images;
  plan.phases_down = p.height.stride;
  plan.phases_across = p.width.stride;
  plan.window_width = p.width.taps;
  plan.halo_width = plan.columns + more_columns;
  plan.halo_height = plan.row_groups * kInputs + more_rows;
  plan.top = top, plan.left = left;
  return plan;
}

const PoolWindow* FindPoolWindow(const Problem& p) {
  for (const PoolWindow& window : kPoolWindows) {
    const bool has_side = p.height.taps == window.side && p.width.taps == window.side;
    if (has_side && p.in_per_group <= window.channels) return &window;
  }
  return nullptr;
}

PoolBackwardPlan PlanPoolBackward(const Problem& p, const Gpu& gpu) {
  PoolBackwardPlan plan = {p, *FindPoolWindow(p)};
  // The tracks cover the outputs, and the inputs at their places after padding.
  const auto quads = [](const Axis& a) { return CeilDiv(std::max(a.in + a.pad, a.out), 2); };
  plan.quads_down = quads(p.height);
  plan.strips = CeilDiv(quads(p.width), PoolBackwardPlan::kQuads - plan.window.halo());
  const int64_t wave =
      std::clamp<int64_t>(gpu.multiprocessors * PoolBackwardPlan::kBlocksPerSm / p.sets, 1,
                          MostSplits(p, p.out_per_group));
  const int64_t strips = int64_t{p.images} * plan.strips;
  constexpr int kStepsForSetUp = 2;
  const Cut cut = CutIntoRuns(plan.quads_down, 256, INT_MAX, kStepsForSetUp,
                              [&](int64_t bands) { return CeilDiv(strips * bands, wave); });
  plan.bands = cut.count, plan.band_rows = cut.length;
  plan.tracks_per_set = strips * cut.count;
  plan.splits = std::min<int64_t>(wave, plan.tracks_per_set);
  return plan;
}

const char* BackwardLimits(const Problem& p) {
  if (!p.pooling.has_winners || p.gives_dz)
    return "has a fused backward pass only through a maximum";
  const auto is_plain = [](const Axis& a) {
    return a.stride == 1 && a.dilation == 1 && InRange(a.pad, kMaxSpan);
  };
  if (!FindPoolWindow(p) || !is_plain(p.height) || !is_plain(p.width) ||
      p.out_per_group > kGradChannels) {
    return "has a fused backward pass only at stride 1, to at most 64 channels, for 3x3 or from "
           "one channel 5x5";
  }
  return nullptr;
}

bool PoolsQuads(const Pooling& pooling) {
  const auto halves = [](const Axis& a) {
    return a.taps == 2 && a.stride == 2 && a.pad == 0 && a.out <= a.in / 2;
  };
  return pooling.depth.trivial() && halves(pooling.height) && halves(pooling.width);
}

// Whether the maximum of a quad's sums is all that the result depends on.
bool PoolsSums(const Problem& p) {
  const bool commutes = p.activation == Activation::kNone || p.activation == Activation::kRelu;
  return p.pooling.kind == Pool::kMax && !p.pooling.has_winners && commutes && !p.labelled() &&
         !p.given_factors();
}

const char* Limits(const Problem& p) {
  if (p.groups != 1 || p.in_per_group > kPixelChannels) {
    return "needs one group of at most 4 input channels";
  }
  if (SizeOf(p.type) != 2) return "takes only bfloat16 and float16";
  if (p.has_residual) return "has no residual";
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (p.out_per_group % kThreadChannels != 0) return "needs a multiple of 8 output channels";
  if (!p.depth.trivial()) return "needs at most two spatial axes";
  for (const Axis& axis : {p.height, p.width}) {
    if (axis.stride > kMaxStride || int64_t{axis.taps - 1} * axis.dilation >= kMaxSpan) {
      return "needs strides of at most 4 and a window that spans at most 16x16";
    }
  }
  if (p.pooled() && !PoolsQuads(p.pooling)) return "fuses only 2x2 pools without padding";
  if (CeilDiv(p.taps(), kStepTaps) * CeilDiv(p.out_per_group, kSliceChannels) * kStepBytes >
      kMaxWeightBytes) {
    return "cannot keep this many weights in shared memory";
  }
  if (std::max(p.in_pixels(), p.out_pixels()) > (1 << 30) / p.batch()) {
    return "takes at most 2^30 pixels in a batch";
  }
  return p.direction == Direction::kBackward ? BackwardLimits(p) : nullptr;
}

// `pixels` counts the outputs of whole tiles.
template <typename Plan, typename Launch>
Offer OfferPlan(const Plan& plan, Launch launch, double pixels, int slice) {
  const Problem& p = plan.p;
  if (plan.shared_bytes() > kPortableSharedBytes) {
    return Offer::Cannot("has no room in shared memory for these weights and labels");
  }
  const double values = pixels * RoundUp(p.out_per_group, slice);
  const double taps = RoundUp(p.taps(), kStepTaps);
  // An input gradient adds up a share for each tap and input channel.
  const bool has_shares = p.direction == Direction::kInputGrad;
  // A kernel gradient copies its inputs to shared memory once for each slice.
  const int copies = p.direction == Direction::kKernelGrad ? CeilDiv(p.out_per_group, slice) : 1;
  const Work work = {
      {{"values", values},
       {"pixels", has_shares ? 0 : pixels * p.height.stride * p.width.stride * copies},
       {has_shares ? "shares" : "loads", pixels * taps},
       {"products", values * taps},
       {"steps", taps}},
      {{"channels", std::log2(p.in_per_group)}}};
  return OfferToLaunch(plan, launch, work);
}

Offer OfferProducts(const Problem& p, const Gpu& gpu) {
  if (p.direction == Direction::kForward) {
    const ForwardPlan plan = PlanForward(p, gpu);
    const double pixels = 8. * plan.blocks() * RoundUp(plan.half_quads(), kItemQuads);
    return OfferPlan(plan, PoolsSums(p) ? LaunchMaxima : LaunchForward, pixels, kSliceChannels);
  }
  if (p.direction == Direction::kBackward) {
    const PoolBackwardPlan plan = PlanPoolBackward(p, gpu);
    const double pixels = 4. * p.sets * plan.tracks_per_set * plan.band_rows * plan.kQuads;
    return WithPartialSums(p, plan.splits,
                           OfferPlan(plan, LaunchPoolBackward, pixels, kGradChannels),
                           p.out_per_group);
  }
  const KernelGradPlan plan = PlanKernelGrad(p, gpu);
  const double pixels = 1. * p.sets * plan.tiles_per_set * plan.kSide * plan.kSide;
  return WithPartialSums(p, plan.splits * plan.row_warps(),
                         OfferPlan(plan, LaunchKernelGrad, pixels, kGradChannels));
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  if (p.direction != Direction::kInputGrad) return WithRepair(p, gpu, OfferProducts(p, gpu));
  const InputGradPlan plan = PlanInputGrad(p);
  return OfferPlan(plan, LaunchInputGrad, 1. * plan.blocks() * plan.kOutputs, kGradChannels);
}

}  // namespace
}  // namespace stem

extern const Family kStemFamily = {"stem", stem::MakeOffer, kPixelFactors | kFromRelu};

}  // namespace rrconv
