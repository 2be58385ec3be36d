// Plans the stencil family's launches.
#include "cuda/family.h"

#include <cstdlib>
#include <numeric>

#include "cuda/common/reduce.h"
#include "cuda/depthwise/stencil/stencil.h"

namespace rrconv {
namespace stencil {
namespace {

int Env(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

void LayOutSharedMemory(Plan& plan) {
  const Problem& p = plan.p;
  const int columns = kTileColumns + 2 * plan.shape.reach(), sums_bytes = SumsBytes(p.groups);
  plan.ahead = plan.warps() > 1 && Env("AHEAD", 1);
  plan.slots = plan.warps() + plan.ahead;
  plan.halo_rows = kTileRows + p.height.taps - 1;
  plan.halo_labels = plan.halo_rows * Pitch(columns * p.groups);
  plan.halo_bytes = plan.halo_labels + plan.halo_rows * Pitch(columns);
  plan.own_labels = plan.slots * plan.halo_bytes;
  plan.own_values = plan.own_labels + SumsBytes(1);
  plan.own_bytes = SumsBytes(1) + plan.sums_taps() * sums_bytes;
  int end = plan.own_labels + (1 + plan.ahead) * plan.own_bytes;
  const auto take = [&](int bytes) { return (end += bytes) - bytes; };
  plan.ones = take(kTileColumns * p.groups * sizeof(float));
  const int used_up = plan.sums_taps() ? plan.own_values : 0;
  plan.sums = plan.warps() == 1 ? used_up : take(plan.warps() * sums_bytes);
  plan.divisors = take(p.normalize == Normalize::kNone ? 0 : plan.warps() * sums_bytes);
  plan.weights = take(plan.warps() * (p.height.taps + 1) * plan.shape.row_weights() * sizeof(float));
  plan.flags = take(plan.slots);
  plan.shared_bytes = end;
}

// Without their data, which `Launch` adds.
void ListArrays(Plan& plan) {
  const Problem& p = plan.p;
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const bool is_half = SizeOf(p.type) == 2, is_centred = (p.width.pad - p.width.taps / 2) % kQuad == 0;
  const auto describe = [&](bool is_halo, BatchSteps steps, int channels, bool is_half, int offset) {
    const int elements = (kTileColumns + is_halo * 2 * plan.shape.reach()) * channels;
    const bool has_quads = is_halo ? is_centred && src.width % kQuad == 0 : dst.width % kQuad == 0;
    return Array{nullptr, steps, is_halo, is_half, has_quads, false, channels, elements / kQuad,
                 offset, Pitch(elements)};
  };
  plan.arrays[kValues] = describe(true, src.value_steps, p.groups, is_half, 0);
  plan.arrays[kLabels] = describe(true, src.label_steps, 1, false, plan.halo_labels);
  plan.arrays[kOwnLabels] = describe(false, dst.label_steps, 1, false, plan.own_labels);
  plan.arrays[kOwnValues] = describe(false, dst.value_steps, p.groups, is_half, plan.own_values);
  for (int i = 0; i < kArrays; ++i) plan.arrays[i].warp = i % plan.warps();
  plan.quotients = describe(true, p.steps.quotients, p.groups, is_half, 0);
  plan.factors = describe(true, p.steps.factors, p.groups, false, 0);
  plan.factors.by_pixel = p.factors == Factors::kByPixel && p.groups > 1;
  plan.factors.has_quads &= !plan.factors.by_pixel;
}

// Each band of planes adds those that its window reaches beyond it. More bands fill the GPU more
// evenly.
void CutTracks(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  plan.tiles_across = CeilDiv(dst.width, kTileColumns);
  plan.tiles_down = CeilDiv(dst.height, kTileRows);
  const int resident = gpu.Occupancy(plan.shape.resident_warps() / plan.warps(), plan.shared_bytes);
  const int64_t wave = std::max<int64_t>(gpu.multiprocessors * resident / p.sets, 1);
  const int64_t tiles = int64_t{p.images} * plan.tiles_down * plan.tiles_across;
  const auto cost = [&](int planes) {
    constexpr double kTailWaves = 1;  // lost because some tracks compare labels, and others none
    const double waves = CeilDiv(tiles * CeilDiv(dst.depth, planes), wave) + kTailWaves;
    return waves * (planes + 0.5 * plan.warps());
  };
  plan.band_planes = 1;
  for (int planes = 2; plan.warps() > 1 && planes <= std::min(dst.depth, 64); ++planes) {
    if (cost(planes) < cost(plan.band_planes)) plan.band_planes = planes;
  }
  plan.band_planes = Env("BAND", plan.band_planes);
  plan.bands = CeilDiv(dst.depth, plan.band_planes);
  plan.tracks_per_set = tiles * plan.bands;

  // A block loads the weights once for its tracks. Several waves of blocks finish together.
  const int64_t fitting = kPartialSumBytes / (p.sets * p.kernel_size() * sizeof(float));
  const int64_t waves = Env("WAVES", plan.warps() > 1 ? 16 : 4);
  const int64_t wanted = plan.sums_taps() ? std::min(waves * wave, fitting) : waves * wave;
  plan.splits = std::clamp<int64_t>(wanted, 1, plan.tracks_per_set);
  // Otherwise some blocks would get all the tiles at the image's edge, which are slower.
  while (plan.splits < plan.tracks_per_set && std::gcd(plan.splits, int{plan.tiles_across}) > 1)
    --plan.splits;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, GathersToInputs(p)), {p.groups, p.width.taps}};
  plan.has_epilogue = !plan.sums_taps() && HasEpilogue(p);
  plan.stores_quads = !plan.has_epilogue && p.normalize == Normalize::kNone &&
                      p.type == ValueType::kF32 && plan.g.dst.width % kQuad == 0;
  plan.sets = p.sets;
  plan.window_height = p.height.taps;
  plan.row_groups = kTileRows / p.height.taps;
  LayOutSharedMemory(plan);
  ListArrays(plan);
  CutTracks(plan, gpu);
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = ElementwiseLimits(p)) return limit;
  if (p.type == ValueType::kF64) return "has no float64 kernels";
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (p.groups != 1 && p.groups != 3) return "needs one channel or three";
  const auto widths = p.groups == 1 ? std::vector{RR_STENCIL_GREY_WIDTHS}
                                    : std::vector{RR_STENCIL_COLOUR_WIDTHS};
  if (std::count(widths.begin(), widths.end(), p.width.taps) == 0 || p.height.taps > kMostHeight ||
      p.depth.taps > kMostDepth) {
    return "needs a window of at most 7x16x15, or 7x16x9 for three channels, whose width is odd";
  }
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (axis.stride > 1 || axis.dilation > 1) return "has no strides or dilation";
    if (std::max({std::abs(axis.pad), axis.in, axis.out}) > 1 << 28) return "has an axis or a padding too large for its 32-bit positions";
  }
  if (p.has_quotients && p.depth.taps > 1) return "takes quotients only in images";
  return nullptr;
}

const char* Slower(const Plan& plan) {
  const Side& dst = plan.g.dst;
  const double filled = 1. * dst.height * dst.width / plan.tiles_down / plan.tiles_across /
                        (kTileRows * kTileColumns);
  return filled < 0.4 ? "is slower on images this small" : nullptr;
}

cudaError_t Launch(Plan plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  plan.arrays[kValues].data = plan.g.src.values;
  plan.arrays[kLabels].data = plan.g.src.labels;
  plan.arrays[kOwnLabels].data = plan.g.dst.labels;
  if (plan.sums_taps()) {
    plan.arrays[kOwnValues].data = plan.g.dst.values;
    plan.factors.data = plan.b.factors;
    plan.quotients.data = plan.b.quotients;
  }
  RR_RETURN_IF_ERROR((p.groups == 1 ? LaunchGrey : LaunchColour)(plan, stream));
  if (plan.b.dkernel == nullptr) return cudaSuccess;
  return ReducePartials({p.gradient_type(), plan.b.scratch, p.sets, plan.splits, p.kernel_size()},
                        plan.b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  if (plan.shared_bytes > kPortableSharedBytes) {
    return Offer::Cannot("has no room in shared memory for this window");
  }
  const size_t sums = plan.sums_taps() ? p.sets * p.kernel_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return {sums * sizeof(float), launch, Slower(plan)};
}

}  // namespace
}  // namespace stencil

extern const Family kStencilFamily = {"stencil", stencil::MakeOffer, kElementwiseOptions};

}  // namespace rrconv
