// Tries each chunk and patch against an estimate of the cycles that they take.
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {
namespace {

constexpr int kValueBytes = 2;
// Of 64 rows by 128 columns by 16 channels.
constexpr double kProductCycles = 64;

// Loads run beside the products, and compete with them for shared memory.
double StageCycles(double products, double bytes) {
  return std::max(products * kProductCycles, bytes / 24) + bytes / 48 + 100;
}

RingLayout TakeBarriers(Arena<int>& arena) { return {arena.Take(2 * kMaxBuffers * kBarrierBytes)}; }

// Takes as many buffers as there is room for, up to `most`, leaving `spare` bytes.
void TakeBuffers(Arena<int>& arena, int bytes, int most, int spare, RingLayout& ring) {
  ring.bytes = RoundUp(bytes, kPlaneAlignment);
  const int room = kSharedBytes - RoundUp(arena.size, kPlaneAlignment) - spare;
  ring.count = std::clamp(room / ring.bytes, 0, most);
  ring.first = arena.Take(ring.count * ring.bytes, kPlaneAlignment);
}

std::optional<WideGather> Complete(const Problem& p, const Gpu& gpu, GatherPlan plan,
                                   const Tiling& t) {
  plan.tiling = t;
  plan.tiles = t.tiles();
  GatherLayout layout;
  Arena<int> arena = {kZeroBytes}, box;
  box.Take(t.box_bytes());
  layout.bits = box.Take(kGatherRows * sizeof(uint32_t));
  layout.rows = box.Take(kGatherRows * kPlaceBytes);
  layout.boxes = TakeBarriers(arena);
  layout.weights = TakeBarriers(arena);
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(t.slots() * kPlaceBytes);
  // Short stages need more of them under way.
  TakeBuffers(arena, box.size, t.chunk_taps < 5 ? 4 : 2, 4 * kPieceBytes, layout.boxes);
  TakeBuffers(arena, kPieceBytes, kMaxBuffers, 0, layout.weights);
  layout.size = arena.size;
  if (layout.boxes.count < 2) return {};

  const double stage = StageCycles(t.chunk_taps * kGatherRows / 64 * kPlaneChannels / 16,
                                   t.slots() * plan.src.pitch + plan.weight_bytes);
  const int64_t rounds = CeilDiv(int64_t{p.sets} * plan.tiles * plan.slices, gpu.multiprocessors);
  return WideGather{plan, layout, rounds * (plan.stages() * stage + 1500)};
}

GradPlan OutlineGrad(const Problem& p, const Bundling& bundling, int taps) {
  GradPlan plan = {};
  plan.bundling = bundling;
  plan.shape = kGradShape;
  plan.block_bundles = 1;
  plan.m_warps = kWarps;
  plan.parts = CeilDiv(bundling.src, 8 * (2 * kGradShape.m * kWarps / taps));
  plan.octets = CeilDiv(bundling.src, 8 * plan.parts);
  plan.slices = CeilDiv(bundling.dst, kColumns);
  plan.bundle_runs = bundling.bundles;
  plan.x = Units(1, kPlaneUnits, bundling.src * kValueBytes, p.in_channels() * kValueBytes);
  plan.dy = Units(1, kPlaneUnits, bundling.dst * kValueBytes, p.out_channels() * kValueBytes);
  plan.x.PreferSwizzle();
  plan.dy.PreferSwizzle();
  return plan;
}

std::optional<WideGrad> Complete(const Problem& p, const Gpu& gpu, GradPlan plan, const Tiling& t) {
  plan.tiling = t;
  plan.rows = RoundUp(t.tile_patches * t.patch_rows, 16);
  plan.chunks = t.chunks;
  plan.Split(p.sets, gpu.multiprocessors);
  GradLayout layout;
  Arena<int> arena = {kZeroBytes}, stage;
  layout.x_planes = CeilDiv(plan.octets, kPlaneUnits);
  layout.x_plane_bytes = RoundUp(t.box_bytes(), kPlaneAlignment);
  stage.Take(layout.x_planes * layout.x_plane_bytes);
  layout.dy = stage.Take(plan.rows * kColumns * kValueBytes);
  layout.bits = stage.Take(plan.rows * sizeof(uint32_t));
  layout.stages = TakeBarriers(arena);
  layout.slot_chart = arena.Take(t.slots() * kChartBytes);
  layout.row_chart = arena.Take(plan.rows * kChartBytes);
  layout.offsets = arena.Take(plan.rows * sizeof(int));
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(t.slots() * kPlaceBytes);
  layout.rows = arena.Take(plan.rows * kPlaceBytes);
  TakeBuffers(arena, stage.size, 4, 0, layout.stages);
  layout.size = arena.size;
  if (layout.stages.count < 3) return {};

  const double bytes = t.slots() * plan.octets * kUnitBytes + plan.rows * kColumns * kValueBytes;
  // The loaders take this long to find a tile and start its copies, however small it is.
  constexpr double kLoaderCycles = 4400;
  const double tile =
      std::max(StageCycles(plan.rows / 16 * kGradShape.m, bytes) + 200, kLoaderCycles);
  const int64_t waves = CeilDiv(p.sets * plan.jobs() * plan.splits, plan.wave);
  return WideGrad{plan, layout, waves * (CeilDiv(t.tiles(), plan.splits) * tile + 20000)};
}

template <typename Wide>
void KeepBetter(const Problem& p, const std::optional<Wide>& other, std::optional<Wide>& best) {
  const auto cost = [&](const Wide& w) { return w.cycles * Coarseness(p, w.plan.tiling); };
  if (other && (!best || cost(*other) < cost(*best))) best = other;
}

}  // namespace

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const Walks& walks) {
  const Bundling bundling = Bundle(p, p.direction == Direction::kInputGrad, 8);
  std::optional<WideGather> best;
  for (const Extents& chunk : ChunkShapes(walks)) {
    const GatherPlan plan =
        OutlineGather(p, bundling, kGatherShape, kPlaneUnits, chunk[0] * chunk[1] * chunk[2]);
    const TileLimits limits = {kGatherRows, 2, kPlaceBytes, kSharedBytes - 5 * kPieceBytes};
    for (const Tiling& tiling : Tilings(p, walks, chunk, plan.src, limits)) {
      KeepBetter(p, Complete(p, gpu, plan, tiling), best);
    }
  }
  return best;
}

std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const Walks& walks) {
  const Bundling bundling = Bundle(p, false, 8);
  std::optional<WideGrad> best;
  for (int most_taps : {12, 6, 3, 2, 1}) {
    const Extents chunk = ChunkShape(walks, most_taps);
    const GradPlan plan = OutlineGrad(p, bundling, chunk[0] * chunk[1] * chunk[2]);
    for (int rows : {128, 112, 96, 64, 32}) {
      for (const Tiling& tiling : Tilings(p, walks, chunk, plan.x, {rows, 1, 0, kSharedBytes})) {
        KeepBetter(p, Complete(p, gpu, plan, tiling), best);
      }
    }
  }
  return best;
}

}  // namespace rrconv::wide
