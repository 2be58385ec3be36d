// Decides what the diagonal family takes, and cuts it into tracks.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/mma/diagonal/diagonal.h"

namespace rrconv {
namespace diagonal {
namespace {

// Each band adds the steps that its window reaches beyond it. More bands fill the GPU more evenly.
void CutBands(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int most = plan.has_floats() ? plan.window.FloatBlocksPerSm()
                                     : plan.window.BlocksPerSm(plan.kernel_grad());
  const int resident = gpu.Occupancy(most, plan.shared_bytes());
  const int64_t wave =
      std::max<int64_t>(gpu.multiprocessors * resident / (int64_t{p.sets} * plan.slices), 1);
  const int64_t fitting = kPartialSumBytes / (p.sets * plan.partial_size() * sizeof(float));
  const int64_t at_once = plan.kernel_grad() ? std::clamp<int64_t>(fitting, 1, wave) : wave;
  const int64_t pairs = CeilDiv(plan.runs_per_set, 2);
  const int rows = plan.g.dst.height;
  const auto cost = [&](int band_rows) {
    constexpr int kStepsForSetUp = 4;
    const int64_t tracks = pairs * CeilDiv(rows, band_rows);
    // A last wave that is not full has more of each multiprocessor, and so runs faster.
    const double waves = (CeilDiv(tracks, at_once) + 1. * tracks / at_once) / 2;
    return waves * (band_rows + plan.window.side - 1 + kStepsForSetUp);
  };
  plan.band_rows = std::min(rows, 256);
  for (int band_rows = plan.band_rows - 1; band_rows > 0; --band_rows) {
    if (cost(band_rows) < cost(plan.band_rows)) plan.band_rows = band_rows;
  }
  plan.bands = CeilDiv(rows, plan.band_rows);
  plan.tracks_per_set = pairs * plan.bands;
  plan.splits =
      plan.kernel_grad() ? std::min<int64_t>(at_once, plan.tracks_per_set) : plan.tracks_per_set;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {
      p, {}, Gather(p, {}, p.direction == Direction::kInputGrad), {p.depth.taps, p.width.taps}};
  const Side& dst = plan.g.dst;
  const auto before = [&](const Axis& axis) {
    return plan.g.transposed ? axis.taps - 1 - axis.pad : axis.pad;
  };
  plan.before_depth = before(p.depth);
  plan.before_height = before(p.height);
  plan.before_width = before(p.width);
  // The regions of a small image are rarely as tall as a chunk's windows.
  plan.votes = p.has_pad_label || dst.height > 64;
  plan.runs_across = CeilDiv(dst.width, kRun);
  plan.depth = dst.depth;
  plan.runs_per_set = p.images * dst.depth * plan.runs_across;
  plan.steps = dst.height + plan.window.side - 1;
  plan.slices = CeilDiv(p.groups, kSliceChannels);
  CutBands(plan, gpu);
  return plan;
}

const char* BackwardLimits(const Problem& p) {
  if (!p.has_output || !p.gives_dz) return "has a fused backward pass only from the output to dz";
  if (p.has_pad_label) return "has no fused backward pass with a pad label";
  if (!p.HasEveryImage(p.steps.dy) || !p.HasEveryImage(p.steps.output)) {
    return "needs an output and a cotangent for each image in a fused backward pass";
  }
  return nullptr;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p)) return limit;
  const Window window = {p.depth.taps, p.width.taps};
  if (p.height.taps != p.width.taps || std::count(kWindows, std::end(kWindows), window) == 0) {
    return "needs a 5x5, 7x7 or 3x3x3 window";
  }
  if (p.groups % kWarpChannels != 0 || p.groups > 1 << 20)
    return "needs a multiple of 8 channels, up to 2^20";
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (axis.stride > 1 || axis.dilation > 1) return "has no strides or dilation";
    if (std::abs(axis.pad) > 1 << 28) return "has a padding too large for its 32-bit positions";
  }
  if (std::max(p.width.in, p.width.out) > (1 << 29) / p.groups)
    return "takes at most 2^29 values in a row";
  return p.direction == Direction::kBackward ? BackwardLimits(p) : nullptr;
}

// A step takes the same time whether its runs and its slice are full or not, and whether its pairs
// count or not. The strip family skips those that do not, which are many in a small image.
const char* Slower(const Plan& plan) {
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  const bool is_image = plan.window.depth == 1, is_labelled_image = is_image && p.labelled();
  const double filled =
      1. * dst.width / (plan.runs_across * kRun) * p.groups / (plan.slices * kSliceChannels);
  const bool gathers_floats = plan.has_floats() && !plan.kernel_grad();
  const bool has_close_rival = is_labelled_image || (is_image && plan.has_floats());
  if (filled < (!has_close_rival ? 0.4 : gathers_floats ? 0.8 : 0.7))
    return "is slower with so few channels or so short rows";
  if (!is_labelled_image) return nullptr;
  if (gathers_floats && plan.votes) return "is slower in float32 where much can be skipped";
  // Applying a smooth activation's slope here saves two passes over the cotangents.
  const bool saves_passes = p.has_output && p.activation != Activation::kRelu;
  const int least_height = !plan.kernel_grad() ? 24 : plan.has_floats() || saves_passes ? 0 : 48;
  return dst.height < least_height ? "is slower on small images with labels" : nullptr;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (p.labelled()) RR_RETURN_IF_ERROR(LaunchMasks(plan, stream));
  const auto launch = plan.has_floats()    ? LaunchFloats
                      : plan.kernel_grad() ? LaunchKernelGrad
                                           : LaunchGather;
  RR_RETURN_IF_ERROR(launch(plan, stream));
  if (!plan.kernel_grad()) return cudaSuccess;
  return ReducePartials({p.gradient_type(), plan.partials(), p.sets, plan.splits, p.kernel_size(),
                         plan.partial_size() - p.kernel_size()},
                        plan.b.dkernel, plan.b.dbias, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  const int64_t mask_bytes = plan.mask_count() * sizeof(uint64_t);
  if (plan.mask_count() > 1 << 30 || mask_bytes > TableBudget(p)) {
    return Offer::Cannot("would need too much scratch memory for its masks");
  }
  const size_t sums = plan.kernel_grad() ? p.sets * plan.partial_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  const Offer offer = {mask_bytes + sums * sizeof(float), launch, Slower(plan)};
  const bool skips = plan.has_floats() && p.labelled() && !plan.kernel_grad();
  return skips ? offer : WithRepair(p, gpu, offer);
}

}  // namespace
}  // namespace diagonal

extern const Family kDiagonalFamily = {
    "diagonal", diagonal::MakeOffer,
    kPixelFactors | kInputGradEpilogue | kKeptSums | kFromRelu | kFromSums};

}  // namespace rrconv
