// Tries each chunk and patch against an estimate of the cycles that they take.
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {
namespace {

constexpr int kValueBytes = 2;  // in a kernel gradient
// Of 64 rows by 128 columns by two vectors of channels.
constexpr double kProductCycles = 64;

// Loads run beside the products, and compete with them for shared memory.
double StageCycles(double products, double bytes) {
  return std::max(products * kProductCycles, bytes / 24) + bytes / 48 + 100;
}

PipelineLayout TakeBarriers(Arena<int>& arena) {
  return {arena.Take(2 * kMaxBuffers * kBarrierBytes)};
}

// Takes as many buffers as there is room for, up to `most`, leaving `spare` bytes.
void TakeBuffers(Arena<int>& arena, int bytes, int most, int spare, PipelineLayout& pipeline) {
  pipeline.bytes = RoundUp(bytes, kPlaneAlignment);
  const int room = kSharedBytes - RoundUp(arena.size, kPlaneAlignment) - spare;
  pipeline.count = std::clamp(room / pipeline.bytes, 0, most);
  pipeline.first = arena.Take(pipeline.count * pipeline.bytes, kPlaneAlignment);
}

std::optional<WideGather> Complete(const Problem& p, const Gpu& gpu, GatherPlan plan,
                                   const Tiling& t) {
  plan.tiling = t;
  plan.tiles = t.tiles();
  GatherLayout layout;
  Arena<int> arena = {kZeroBytes}, box;
  box.Take(t.box_bytes());
  layout.bits = box.Take(kGatherRows * sizeof(uint32_t));
  layout.rows = box.Take(kGatherRows * kPixelRefBytes);
  layout.boxes = TakeBarriers(arena);
  layout.weights = TakeBarriers(arena);
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(t.slots() * kPixelRefBytes);
  // Short stages need more of them under way.
  TakeBuffers(arena, box.size, t.chunk_taps < 5 ? 4 : 2, 4 * kWeightTileBytes, layout.boxes);
  TakeBuffers(arena, kWeightTileBytes, kMaxBuffers, 0, layout.weights);
  layout.size = arena.size;
  if (layout.boxes.count < 2) return {};

  const double stage = StageCycles(t.chunk_taps * kGatherRows / 64 * kPlaneVectors / 2,
                                   t.slots() * plan.src.pitch + plan.weight_bytes);
  const int64_t rounds = CeilDiv(int64_t{p.sets} * plan.tiles * plan.slices, gpu.multiprocessors);
  return WideGather{plan, layout, rounds * (plan.stages() * stage + 1500)};
}

GradPlan DraftGrad(const Problem& p, const GroupMerge& merge, int taps) {
  GradPlan plan = {};
  plan.merge = merge;
  plan.shape = kGradShape;
  plan.block_supergroups = 1;
  plan.m_warps = kWarps;
  plan.parts = CeilDiv(merge.src, 8 * (2 * kGradShape.m * kWarps / taps));
  plan.octets = CeilDiv(merge.src, 8 * plan.parts);
  plan.slices = CeilDiv(merge.dst, kColumns);
  plan.supergroup_runs = merge.supergroups;
  plan.x = VectorLayout(1, kPlaneVectors, merge.src * kValueBytes, p.in_channels() * kValueBytes);
  plan.dy = VectorLayout(1, kPlaneVectors, merge.dst * kValueBytes, p.out_channels() * kValueBytes);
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
  layout.x_planes = CeilDiv(plan.octets, kPlaneVectors);
  layout.x_plane_bytes = RoundUp(t.box_bytes(), kPlaneAlignment);
  stage.Take(layout.x_planes * layout.x_plane_bytes);
  layout.dy = stage.Take(plan.rows * kColumns * kValueBytes);
  layout.bits = stage.Take(plan.rows * sizeof(uint32_t));
  layout.stages = TakeBarriers(arena);
  layout.slot_coords = arena.Take(t.slots() * kCoordBytes);
  layout.row_coords = arena.Take(plan.rows * kCoordBytes);
  layout.offsets = arena.Take(plan.rows * sizeof(int));
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(t.slots() * kPixelRefBytes);
  layout.rows = arena.Take(plan.rows * kPixelRefBytes);
  TakeBuffers(arena, stage.size, 4, 0, layout.stages);
  layout.size = arena.size;
  if (layout.stages.count < 3) return {};

  const double bytes = t.slots() * plan.octets * kVectorBytes + plan.rows * kColumns * kValueBytes;
  // The producers take this long to find a tile and start its copies, however small it is.
  constexpr double kProducerCycles = 4400;
  const double tile =
      std::max(StageCycles(plan.rows / 16 * kGradShape.m, bytes) + 200, kProducerCycles);
  const int64_t waves = CeilDiv(p.sets * plan.items() * plan.splits, plan.wave);
  return WideGrad{plan, layout, waves * (CeilDiv(t.tiles(), plan.splits) * tile + 20000)};
}

template <typename Wide>
void KeepBetter(const Problem& p, const std::optional<Wide>& other, std::optional<Wide>& best) {
  const auto cost = [&](const Wide& w) { return w.cycles * MaskOverhead(p, w.plan.tiling); };
  if (other && (!best || cost(*other) < cost(*best))) best = other;
}

}  // namespace

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const GroupMerge merge =
      MergeGroups(p, p.direction == Direction::kInputGrad, kVectorBytes / SizeOf(p.type));
  std::optional<WideGather> best;
  for (const Extents& chunk : ChunkShapes(maps)) {
    const GatherPlan plan = DraftGather(p, maps, merge, kGatherShape, kPlaneVectors, chunk);
    const TileLimits limits = {kGatherRows, 2, kPixelRefBytes, kSharedBytes - 5 * kWeightTileBytes};
    for (const Tiling& tiling : Tilings(p, maps, chunk, plan.src, limits)) {
      KeepBetter(p, Complete(p, gpu, plan, tiling), best);
    }
  }
  return best;
}

std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const GroupMerge merge = MergeGroups(p, false, 8);
  std::optional<WideGrad> best;
  for (int most_taps : {12, 6, 3, 2, 1}) {
    const Extents chunk = ChunkShape(maps, most_taps);
    const GradPlan plan = DraftGrad(p, merge, chunk[0] * chunk[1] * chunk[2]);
    for (int rows : {128, 112, 96, 64, 32}) {
      for (const Tiling& tiling : Tilings(p, maps, chunk, plan.x, {rows, 1, 0, kSharedBytes})) {
        KeepBetter(p, Complete(p, gpu, plan, tiling), best);
      }
    }
  }
  return best;
}

}  // namespace rrconv::wide
