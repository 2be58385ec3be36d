// Plans the rolling family's launches.
#include "cuda/family.h"

#include "cuda/common/waves.h"
#include "cuda/depthwise/pixels/rolling/rolling.h"

namespace rrconv {
namespace rolling {
namespace {

bool IsWide(const Problem& p) { return SumBytes(p) == 8 || LabelBytes(p) == 8; }

void LayOutSharedMemory(Plan& plan) {
  const Problem& p = plan.p;
  const int columns = (plan.quads + 2) * kQuad;
  // With this many more quads than a multiple of 8, the lines of neighbouring lanes lie in
  // different banks.
  const int apart = CeilDiv(8, plan.channels);
  plan.line_bytes =
      (columns + (plan.channels > 1 ? (apart - columns / kQuad) & 7 : 0) * kQuad) * SumBytes(p);
  const int value_bytes = plan.channels * plan.line_bytes;
  plan.factors = value_bytes;
  plan.factor_line_bytes = p.factors == Factors::kByChannel ? plan.line_bytes : 0;
  plan.quotients = plan.factors + (SumsTaps(plan.mode) && p.given_factors() ? value_bytes : 0);
  plan.labels = plan.quotients + (p.has_quotients ? value_bytes : 0);
  plan.row_bytes = plan.labels + (p.labelled() ? columns * LabelBytes(p) : 0);
  plan.own_values = p.labelled() ? plan.quads * kQuad * LabelBytes(p) : 0;
  plan.first_row = plan.own_values + (SumsTaps(plan.mode) ? value_bytes : 0);
  plan.stage_bytes = plan.first_row + plan.window.depth * plan.row_bytes;
  plan.results = (plan.window.steps_ahead() + 1) * plan.stage_bytes;
  const bool divides = plan.mode == Mode::kNormalizedGather;
  plan.weights = plan.results + (divides ? 2 : 1) * value_bytes;
  plan.terms = plan.channels * plan.window.depth * plan.window.plane_weights();
  plan.shared_bytes = plan.weights + (divides ? 3 : 1) * plan.terms * SumBytes(p);
}

// Each band adds the rows that its window reaches beyond it. More bands fill the GPU more evenly.
Cut CutBands(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int resident =
      gpu.Occupancy(plan.window.ResidentWarps(plan.mode, IsWide(p)), plan.shared_bytes);
  const int64_t wave = std::max<int64_t>(gpu.multiprocessors * resident / p.sets, 1);
  const int64_t strips = int64_t{p.images} * plan.depth * plan.strips;
  constexpr int kStepsForSetUp = 3;
  constexpr double kTailWaves = 0.3;  // lost while the last warps finish
  const Cut cut =
      CutIntoRuns(plan.g.dst.height, 512, INT_MAX, plan.window.side - 1 + kStepsForSetUp,
                  [&](int64_t bands) { return CeilDiv(strips * bands, wave) + kTailWaves; });
  plan.bands = cut.count, plan.band_rows = cut.length;
  plan.splits = plan.tracks_per_set = strips * plan.bands;
  if (SumsTaps(plan.mode)) plan.splits = std::min({MostSplits(p), wave, int64_t{plan.splits}});
  return cut;
}

Plan MakePlan(const Problem& p) {
  Plan plan = {p,
               {},
               Gather(p, {}, GathersToInputs(p)),
               ModeOf(p),
               HasEpilogue(p),
               {p.depth.taps, p.width.taps}};
  const Side &src = plan.g.src, &dst = plan.g.dst;
  plan.channels = p.groups;
  plan.quads = 32 / p.groups;
  plan.sets = p.sets;

  const bool is_centred = (p.width.pad - p.width.taps / 2) % kQuad == 0;
  plan.copies_quads = p.groups == 1 && SizeOf(p.type) > 2 && is_centred &&
                      p.width.mode == Padding::kZeros && src.width % kQuad == 0 &&
                      dst.width % kQuad == 0;
  plan.stores_sums = StoresSums(p) && dst.width % kQuad == 0;
  plan.strips = CeilDiv(dst.width, plan.quads * kQuad);
  plan.depth = dst.depth;
  LayOutSharedMemory(plan);
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = ElementwiseLimits(p)) return limit;
  const Window window = {p.depth.taps, p.width.taps};
  if (p.height.taps != p.width.taps || std::count(kWindows, std::end(kWindows), window) == 0) {
    return "needs a 3x3, 5x5, 3x3x3 or 5x5x5 window";
  }
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (axis.stride > 1 || axis.dilation > 1) return "has no strides or dilation";
  }
  if (IsWide(p) && !(window == kWindows[0])) return "has float64 and 64-bit labels only for 3x3";
  if (p.groups > kMostChannels) return "takes at most 8 channels";
  return nullptr;
}

Work WorkOf(const Plan& plan, const Cut& cut) {
  const double rows = 1. * plan.sets * plan.tracks_per_set * (cut.length + plan.window.side - 1);
  return {{{"values", rows * plan.window.depth * 32 * kQuad},
           {"products", rows * plan.window.taps() * 32 * kQuad},
           {"steps", cut.steps * (plan.window.taps() + 16)}},
          {{"quads", plan.copies_quads}, {"channels", std::log2(int{plan.channels})}}};
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  Plan plan = MakePlan(p);
  if (plan.shared_bytes > 48 << 10)
    return Offer::Cannot("has no room in shared memory for its rows");
  const Work work = WorkOf(plan, CutBands(plan, gpu));
  const auto launch = p.sums_over_batch() ? LaunchBackward : LaunchGather;
  return WithPartialSums(p, plan.splits, OfferToLaunch(plan, launch, work));
}

}  // namespace
}  // namespace rolling

extern const Family kRollingFamily = {"rolling", rolling::MakeOffer, kElementwiseOptions};

}  // namespace rrconv
