// Plans the pixel family's launches.
#include "cuda/family.h"

#include <numeric>

#include "cuda/depthwise/pixels/elementwise.h"
#include "cuda/depthwise/pixels/pixel/pixel.h"

namespace rrconv {
namespace pixel {
namespace {

AxisPlan PlanAxis(const Axis& axis, bool transposed, int tile_size) {
  const int common = std::gcd(axis.stride, axis.dilation);
  const int out_step = axis.dilation / common, in_step = out_step * axis.stride;
  const int dst_size = transposed ? axis.in : axis.out;
  AxisPlan plan = {transposed ? in_step : out_step, transposed ? out_step : in_step};
  plan.tap_step = axis.stride / common;
  plan.phases = std::min(plan.dst_step, dst_size);
  plan.tiles = CeilDiv(CeilDiv(dst_size, plan.dst_step), tile_size);
  plan.passes = std::min<int>(plan.tap_step, axis.taps);
  plan.most_taps = CeilDiv(axis.taps, plan.tap_step);
  return plan;
}

Planes LayOutPlanes(const Plan& plan, int height, int width, int AxisPlan::* step) {
  // With an odd number of quads in a row, the runs of four rows lie in different banks. The planes
  // start in different banks, as a warp that copies writes to all of them.
  const int pitch = width | kQuad;
  const int size = RoundUp(height * pitch, 32) + RoundUp(CeilDiv(32, plan.channels), kQuad) % 32;
  const int row_step =
      plan.folded ? plan.warps_across * kWarpWidth * plan.across.*step : plan.down.*step;
  return {height, width, pitch, size, plan.across.*step, row_step};
}

// The bands with which the last thread finishes soonest.
Deal DealOut(const Plan& plan, int height, int width, int planes) {
  constexpr int kRowsForSetUp = 16;
  const int columns = width * planes;
  const auto tasks = [&](int rows) { return columns * CeilDiv(height, rows); };
  const auto cost = [&](int rows) {
    return CeilDiv(tasks(rows), 32 * plan.warps) * (rows + kRowsForSetUp);
  };
  int best = height;
  for (int rows = best - 1; rows > 0; --rows) best = cost(rows) < cost(best) ? rows : best;
  return {planes, columns, best, static_cast<int>(tasks(best))};
}

void LayOutSharedMemory(Plan& plan) {
  const Problem& p = plan.p;
  const Gather& g = plan.g;
  int size = 0;
  const auto take = [&](int bytes) { return (size += bytes) - bytes; };
  // The array has `channels`, and the block `count` planes of it.
  const auto copy = [&](const Side& side, const Planes& planes, BatchSteps steps, int element_bytes,
                        int channels, int count) -> Copy {
    const bool by_quads = channels == 1 && element_bytes > 2 && HasQuads(p.width, side.width);
    const int columns = by_quads ? 16 / element_bytes : 1, pixel_bytes = channels * element_bytes;
    return {nullptr,
            steps,
            side.pixels() * pixel_bytes,
            element_bytes,
            pixel_bytes,
            channels > 1 ? element_bytes : 0,
            columns,
            take(count * planes.size * std::max(element_bytes, 4)),
            DealOut(plan, planes.height, planes.width / columns, count)};
  };
  const int channels = plan.channels, value_bytes = SizeOf(p.type);
  plan.values = copy(g.src, plan.halo, g.src.value_steps, value_bytes, p.groups, channels);
  if (SumsTaps(plan.mode) && p.given_factors()) {
    plan.factors = copy(g.src, plan.halo, p.steps.factors, SumBytes(p),
                        p.factors == Factors::kByChannel ? p.groups : 1, channels);
  }
  if (p.has_quotients) {
    plan.quotients = copy(g.src, plan.halo, p.steps.quotients, value_bytes, p.groups, channels);
  }
  plan.labels = copy(g.src, plan.halo, g.src.label_steps, LabelBytes(p), 1, 1);
  const int weight_bytes = plan.passes * plan.pass_weights * SumBytes(p);
  if (SumsTaps(plan.mode)) {
    plan.own = copy(g.dst, plan.tile, g.dst.value_steps, value_bytes, p.groups, channels);
    plan.results_offset = plan.own.offset;
    plan.totals_offset = take(plan.warps * weight_bytes);
  }
  const int results = plan.mode == Mode::kNormalizedGather ? 2 : 1;
  size = std::max(size, results * channels * plan.tile.size * SumBytes(p));
  plan.weights_offset = take(channels * weight_bytes);
  plan.shared_bytes = size;
  plan.stores_sums = !plan.has_epilogue && p.normalize == Normalize::kNone && value_bytes > 2 &&
                     p.groups == 1 && plan.across.dst_step == 1 && g.dst.width % kQuad == 0;
  plan.results = {channels, channels * plan.tile.width, kRun, 32 * plan.warps};
}

Plan MakePlan(const Problem& p, const Gpu& gpu, int channels, int warps_down, int warps_across) {
  Plan plan = {p, {}, Gather(p, {}, GathersToInputs(p)), ModeOf(p), HasEpilogue(p)};
  const int height = warps_down * kWarpHeight, width = warps_across * kWarpWidth;
  plan.folded = p.height.trivial();
  plan.down = PlanAxis(p.height, plan.g.transposed, height);
  plan.across = PlanAxis(p.width, plan.g.transposed, width * (plan.folded ? height : 1));
  plan.depth = plan.g.dst.depth;
  plan.images = p.images;
  plan.passes = p.depth.taps * plan.down.passes * plan.across.passes;
  plan.tiles_per_set = p.images * plan.depth * plan.down.phases * plan.down.tiles *
                       plan.across.phases * plan.across.tiles;
  plan.slices = p.groups / channels;
  plan.sets = p.sets;
  plan.channels = channels;
  plan.warps_across = warps_across;
  plan.warps = channels * warps_down * warps_across;

  if (HasQuads(p.width, plan.g.src.width)) {
    plan.shift = (plan.g.transposed ? p.width.pad + 1 - p.width.taps : -p.width.pad) & (kQuad - 1);
  }
  plan.weight_pitch = RoundUp(plan.shift + plan.across.most_taps, kQuad);
  plan.pass_weights = plan.down.most_taps * plan.weight_pitch;
  const int halo_width =
      width + (plan.mode == Mode::kKernelGrad
                   ? int{plan.weight_pitch}
                   : RoundUp(Max(plan.shift + plan.across.most_taps - 1, 1), kQuad));
  plan.tile = LayOutPlanes(plan, height, width, &AxisPlan::dst_step);
  plan.halo = LayOutPlanes(plan, height + plan.down.most_taps - 1, halo_width, &AxisPlan::src_step);
  LayOutSharedMemory(plan);

  // A block loads its weights once for all its tiles. More blocks even out the cost of labels.
  const int most = ResidentWarps(plan.mode, SumBytes(p) == 8 || LabelBytes(p) == 8) / plan.warps;
  const int64_t wave = int64_t{gpu.multiprocessors} * gpu.Occupancy(most, plan.shared_bytes);
  const int64_t splits = wave * (p.sums_over_batch() ? 2 : 8) / p.sets / plan.slices;
  plan.splits = std::clamp<int64_t>(std::min(splits, MostSplits(p)), 1, plan.tiles_per_set);
  // No block should get only tiles of the image's edge.
  while (plan.splits < plan.tiles_per_set && std::gcd(plan.splits, plan.tiles_per_set) > 1)
    --plan.splits;
  return plan;
}

// The share of the tiles' pixels that lie in the image.
double Filled(const Plan& plan) {
  return 1. * plan.p.images * plan.g.dst.pixels() / plan.tiles_per_set /
         (plan.tile.height * plan.tile.width);
}

// A block takes as many channels as fit, since it then reads whole sectors. With few it takes a
// larger tile, whose halo is smaller for its size.
Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {};
  for (int channels = std::min(p.groups, kMostWarps); channels >= 1; --channels) {
    if (p.groups % channels != 0) continue;
    plan = MakePlan(p, gpu, channels, 1, 1);
    for (const int across : {1, 2}) {
      if (2 * across * channels > (across == 1 ? kMostWarps : 4)) break;
      const Plan larger = MakePlan(p, gpu, channels, 2, across);
      const bool fills_gpu =
          int64_t{p.sets} * larger.slices * larger.tiles_per_set >= 2 * gpu.multiprocessors;
      if (larger.shared_bytes <= kPortableSharedBytes && fills_gpu &&
          Filled(larger) > 0.85 * Filled(plan))
        plan = larger;
    }
    if (plan.shared_bytes <= kPortableSharedBytes) break;
  }
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = ElementwiseLimits(p)) return limit;
  if (std::max({p.depth.taps, p.height.taps, p.width.taps}) > 512 || p.taps() > 1 << 14) {
    return "takes at most 512 taps along an axis, and 2^14 in all";
  }
  // Positions are 32 bits wide, also where a tile hangs over the edge.
  for (const Axis& axis : {p.height, p.width}) {
    if (int64_t{axis.stride} * axis.dilation > 1 << 12 || std::abs(axis.pad) > 1 << 28 ||
        int64_t{std::max(axis.in, axis.out)} * axis.stride > 1 << 30) {
      return "has strides, dilations or padding too large for its 32-bit positions";
    }
  }
  return nullptr;
}

Work WorkOf(const Plan& plan) {
  const double tiles = 1. * plan.sets * plan.slices * plan.tiles_per_set * plan.channels;
  const double values = tiles * plan.tile.height * plan.tile.width;
  const double taps = 1. * plan.passes * plan.pass_weights;
  return {{{"values", values},
           {"loads", tiles * plan.passes * plan.halo.height * plan.halo.width},
           {"products", values * taps},
           {"steps", CeilDiv(plan.tiles_per_set, plan.splits) * (taps + 16 * plan.passes)}},
          {{"quads", plan.values.columns > 1},
           {"sliced", plan.slices > 1},
           {"channels", std::log2(int{plan.channels})}}};
}

cudaError_t Launch(Plan plan, cudaStream_t stream) {
  plan.values.data = plan.g.src.values;
  plan.factors.data = plan.b.factors;
  plan.quotients.data = plan.b.quotients;
  plan.labels.data = plan.g.src.labels;
  plan.own.data = plan.g.dst.values;
  return plan.p.sums_over_batch() ? LaunchBackward(plan, stream) : LaunchGather(plan, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  if (plan.shared_bytes > kPortableSharedBytes) {
    return Offer::Cannot("has no room in shared memory for this window");
  }
  if (int64_t{plan.splits} * p.sets * plan.slices > INT32_MAX) {
    return Offer::Cannot("takes fewer than 2^31 tiles");
  }
  return WithPartialSums(p, plan.splits, OfferToLaunch(plan, Launch, WorkOf(plan)));
}

}  // namespace
}  // namespace pixel

extern const Family kPixelFamily = {"pixel", pixel::MakeOffer, kElementwiseOptions};

}  // namespace rrconv
