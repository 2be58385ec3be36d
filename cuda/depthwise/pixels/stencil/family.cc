// Plans the stencil family's launches.
#include "cuda/family.h"

#include <numeric>

#include "cuda/depthwise/pixels/stencil/stencil.h"

namespace rrconv {
namespace stencil {
namespace {

void LayOutSharedMemory(Plan& plan) {
  const Problem& p = plan.p;
  const int words = plan.shape.words();
  const int pitch = Pitch(plan.shape.halo_columns() * words), tile_bytes = TileBytes(words);
  plan.halos = plan.warps + p.depth.taps - 1;
  plan.halo_rows = kTileRows + p.height.taps - 1;
  plan.halo_labels = plan.halo_rows * pitch;
  plan.halo_bytes = plan.halo_labels + plan.halo_rows * Pitch(plan.shape.halo_columns());
  // The kernel gradient's lanes read a row for each row of the window, through all its depths.
  // These then lie in different banks.
  plan.halo_bytes += (p.height.taps * pitch - plan.halo_bytes) & 127;

  Arena<int> arena = {plan.halos * plan.halo_bytes};
  const auto take = [&](int bytes) { return arena.Take(bytes, sizeof(float)); };
  const bool divides = p.normalize != Normalize::kNone, gathers = !p.sums_over_batch();
  plan.own_labels = take(TileBytes(1));
  // Without labels, the zeros that stand for them must stay.
  const bool reuses_halo = p.labelled() && plan.warps == 1 && arena.size >= 2 * tile_bytes;
  plan.divisors = reuses_halo ? tile_bytes : take(divides ? tile_bytes : 0);
  if (gathers && plan.warps == 1) {
    plan.own_values = 0;
  } else if (gathers && words == 1 && p.labelled() && !divides) {
    plan.own_values = plan.own_labels;
  } else {
    plan.own_values = take(tile_bytes);
  }
  plan.own_bytes = arena.size - plan.own_labels;
  take((plan.warps - 1) * plan.own_bytes);
  plan.summaries = take(RoundUp(plan.halos * 2 * sizeof(int), 16));
  plan.weights = take((plan.window_rows + 1) * plan.shape.row_weights() * SumBytes(p));
  plan.ones = take(divides * kTileColumns * p.groups * SumBytes(p));
  plan.shared_bytes = arena.size;
}

void ShareOutTiles(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const Side& dst = plan.g.dst;
  plan.tiles_across = CeilDiv(dst.width, kTileColumns);
  plan.tiles_down = CeilDiv(dst.height, kTileRows);
  plan.plane_groups = CeilDiv(dst.depth, plan.warps);
  plan.work_per_set = p.images * plan.plane_groups * plan.tiles_down * plan.tiles_across;

  // A block has its weights, or its partial sums, once for all its tiles. But tiles take different
  // times, and only several waves of blocks finish together.
  const int resident = gpu.Occupancy(plan.shape.resident_warps() / plan.warps, plan.shared_bytes);
  const int64_t blocks = (p.sums_over_batch() ? 4 : 8) * gpu.multiprocessors * resident;
  plan.sets = p.sets;
  plan.splits = std::clamp<int64_t>(std::min(blocks / p.sets, MostSplits(p) / plan.warps), 1,
                                    plan.work_per_set);
  // Otherwise some blocks would get all the tiles at the image's edge, which are slower.
  while (plan.splits < plan.work_per_set && std::gcd(plan.splits, int{plan.tiles_across}) > 1)
    --plan.splits;
}

Shape ShapeOf(const Problem& p) { return {p.groups, p.width.taps, SumBytes(p)}; }

Plan MakePlan(Problem p, Direction direction, const Gpu& gpu) {
  p.direction = direction;
  Plan plan = {p, ShapeOf(p), HasEpilogue(p)};
  plan.g = Gather(p, {}, GathersToInputs(p));
  const bool is_centred = (p.width.pad - p.width.taps / 2) % kQuad == 0;
  plan.halo_has_quads = is_centred && plan.g.src.width % kQuad == 0;
  plan.tile_has_quads = plan.g.dst.width % kQuad == 0;
  // Pixels with the pad label have sums of 0, so only what follows the sums has to know of them.
  p.has_pad_label &= p.normalize != Normalize::kNone;
  plan.stores_sums = !HasEpilogue(p) && p.normalize == Normalize::kNone && SizeOf(p.type) > 2;
  plan.stores_quads = !HasEpilogue(p) && plan.tile_has_quads && p.type != ValueType::kF64;
  plan.window_height = p.height.taps;
  plan.window_rows = p.depth.taps * p.height.taps;
  plan.run_groups = 32 / plan.window_rows;
  plan.warps = p.depth.taps == 1 ? 1 : std::min(kMostWarps, plan.g.dst.depth);
  for (LayOutSharedMemory(plan); plan.shared_bytes > kPortableSharedBytes && plan.warps > 1;) {
    --plan.warps;
    LayOutSharedMemory(plan);
  }
  ShareOutTiles(plan, gpu);
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = ElementwiseLimits(p)) return limit;
  if (p.labels == LabelType::kInt64) return "has no 64-bit labels";
  if (p.sums_over_batch() && p.given_factors()) return "normalises only the forward pass";
  if (std::count(kShapes, std::end(kShapes), ShapeOf(p)) == 0) {
    return "needs up to 4 channels and an odd width from 3 to 9, or one channel and a width up to "
           "15, which in float64 is 3 or 5";
  }
  if (p.height.taps > 16 || p.depth.taps > 32 / p.height.taps) {
    return "takes windows of at most 16 rows, and 32 through all their depths";
  }
  for (const Axis& axis : {p.depth, p.height, p.width}) {
    if (axis.stride > 1 || axis.dilation > 1) return "has no strides or dilation";
    if (std::max({std::abs(axis.pad), axis.in, axis.out}) > 1 << 24) {
      return "takes axes and paddings of at most 2^24";
    }
  }
  return nullptr;
}

Work WorkOf(const Plan& plan, int launches) {
  const double warps = 1. * plan.sets * plan.work_per_set * plan.warps;
  const double values = warps * kTileRows * kTileColumns * plan.p.groups;
  const double taps = plan.p.taps();
  return {{{"values", values},
           {"loads", launches * warps / plan.warps * plan.halos * plan.halo_bytes},
           {"products", values * taps},
           {"steps", CeilDiv(plan.work_per_set, plan.splits) * plan.p.groups * (taps + 16)}},
          {{"ragged", !plan.halo_has_quads || !plan.tile_has_quads},
           {"by-element", !plan.stores_sums && !plan.stores_quads},
           {"twice", launches > 1},
           {"channels", std::log2(plan.p.groups)}}};
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan gather =
      MakePlan(p, GathersToInputs(p) ? Direction::kInputGrad : Direction::kForward, gpu);
  const bool fuses = p.direction == Direction::kBackward && ShapeOf(p).has_fused_backward();
  const Plan grad = MakePlan(p, fuses ? p.direction : Direction::kKernelGrad, gpu);
  if (std::max(gather.shared_bytes, grad.shared_bytes) > kPortableSharedBytes) {
    return Offer::Cannot("has no room in shared memory for this window");
  }
  const auto launch = [=](const Buffers& b, cudaStream_t stream) {
    if (b.dkernel != nullptr) RR_RETURN_IF_ERROR(Launch(WithBuffers(grad, b), stream));
    const bool is_done = (b.y == nullptr && b.dx == nullptr) || (fuses && b.dkernel != nullptr);
    return is_done ? cudaSuccess : Launch(WithBuffers(gather, b), stream);
  };
  const int launches = p.direction == Direction::kBackward && !fuses ? 2 : 1;
  const Work work = WorkOf(p.sums_over_batch() ? grad : gather, launches);
  return WithPartialSums(p, grad.splits * grad.warps, {0, launch, work});
}

}  // namespace
}  // namespace stencil

extern const Family kStencilFamily = {"stencil", stencil::MakeOffer, kElementwiseOptions};

}  // namespace rrconv
