// Plans the rolling family's launches.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/depthwise/pixels/rolling/rolling.h"

namespace rrconv {

extern const Family kSmallFamily;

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
void CutBands(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int resident =
      gpu.Occupancy(plan.window.ResidentWarps(plan.mode, IsWide(p)), plan.shared_bytes);
  const int64_t wave = std::max<int64_t>(gpu.multiprocessors * resident / p.sets, 1);
  const int64_t strips = int64_t{p.images} * plan.depth * plan.strips;
  const int rows = plan.g.dst.height;
  const auto cost = [&](int band_rows) {
    constexpr int kStepsForSetUp = 3;
    constexpr double kTailWaves = 0.3;  // lost while the last warps finish
    const double waves = CeilDiv(strips * CeilDiv(rows, band_rows), wave) + kTailWaves;
    return waves * (band_rows + plan.window.side - 1 + kStepsForSetUp);
  };
  plan.band_rows = std::min(rows, 512);
  for (int band_rows = plan.band_rows - 1; band_rows > 0; --band_rows) {
    if (cost(band_rows) < cost(plan.band_rows)) plan.band_rows = band_rows;
  }
  plan.bands = CeilDiv(rows, plan.band_rows);
  plan.splits = plan.tracks_per_set = strips * plan.bands;
  if (!SumsTaps(plan.mode)) return;
  const int64_t fitting = kPartialSumBytes / (p.sets * p.kernel_size() * SumBytes(p));
  plan.splits = std::clamp<int64_t>(std::min(fitting, wave), 1, plan.splits);
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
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
  CutBands(plan, gpu);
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

const char* Slower(const Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const double filled = 1. * plan.g.dst.width / (plan.strips * plan.quads * kQuad);
  if (filled < 0.4) return "is slower on rows this short";
  const bool weighs = p.normalize == Normalize::kWeight || p.has_quotients;
  if (p.type == ValueType::kF64 || weighs) return nullptr;
  if (!kSmallFamily.offer(p, gpu).cannot) return "is slower with this many channels";
  return nullptr;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (!p.sums_over_batch()) return LaunchGather(plan, stream);
  RR_RETURN_IF_ERROR(LaunchBackward(plan, stream));
  if (plan.b.dkernel == nullptr) return cudaSuccess;
  return ReducePartials({p.gradient_type(), plan.b.scratch, p.sets, plan.splits, p.kernel_size()},
                        plan.b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  if (plan.shared_bytes > 48 << 10)
    return Offer::Cannot("has no room in shared memory for its rows");
  const size_t sums = p.sums_over_batch() ? p.sets * p.kernel_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return {sums * SumBytes(p), launch, Slower(plan, gpu)};
}

}  // namespace
}  // namespace rolling

extern const Family kRollingFamily = {"rolling", rolling::MakeOffer, kElementwiseOptions};

}  // namespace rrconv
