// Tries each chunk and patch against an estimate of the cycles that they take.
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {
namespace {

// A product is of 64 rows by two vectors of channels. Loads run beside the products, and compete
// with them for shared memory, which is what limits those of 64 columns.
double StageCycles(int columns, double products, double bytes) {
  return std::max(products * (columns == 64 ? 38 : 64), bytes / 24) + bytes / 48 + 100;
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

// For stages of `taps` taps.
GatherLayout LayOut(const GatherPlan& plan, int box_bytes, int taps) {
  const Tiling& t = plan.tiling;
  const int columns = plan.shape.columns(), weight_bytes = WeightTileBytes(columns);
  GatherLayout layout;
  Arena<int> arena = {kZeroBytes}, box;
  box.Take(box_bytes);
  layout.bits = box.Take(kGatherRows * sizeof(uint32_t));
  layout.rows = box.Take(kGatherRows * kPixelRefBytes);
  layout.boxes = TakeBarriers(arena);
  layout.weights = TakeBarriers(arena);
  layout.offsets = arena.Take(kGatherRows * sizeof(int));
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(Max(t.slots(), kGatherRows) * kPixelRefBytes);
  // Short stages need more of them under way.
  TakeBuffers(arena, box.size, taps < 5 || columns == 64 ? 4 : 2, 64 << 10, layout.boxes);
  TakeBuffers(arena, weight_bytes, kMaxBuffers, 0, layout.weights);
  layout.size = arena.size;
  return layout;
}

std::optional<WideGather> Complete(const Problem& p, const Gpu& gpu, GatherPlan plan,
                                   const Tiling& t) {
  plan.tiling = t;
  plan.tiles = t.tiles();
  const int columns = plan.shape.columns();
  const GatherLayouts layouts = {
      {LayOut(plan, t.box_bytes(), t.chunk_taps), LayOut(plan, kGatherRows * kSlotBytes, 1)}};
  if (layouts.of[0].boxes.count < 2) return {};

  const double stage = StageCycles(columns, t.chunk_taps * kGatherRows / 64 * kPlaneVectors / 2,
                                   t.slots() * plan.src.pitch + plan.weight_bytes);
  const int64_t rounds = CeilDiv(int64_t{p.sets} * plan.tiles * plan.slices, gpu.multiprocessors);
  plan.cycles = rounds * (plan.stages() * stage + 1500);
  return WideGather{plan, layouts};
}

GradPlan DraftGrad(const Problem& p, const GroupMerge& merge, int columns, int taps) {
  const int size = SizeOf(p.type);
  GradPlan plan = {};
  plan.merge = merge;
  plan.shape = GradShapeOf(columns);
  plan.block_supergroups = 1;
  plan.m_warps = kWarps;
  plan.parts = CeilDiv(merge.src, 8 * (2 * plan.shape.m * kWarps / taps));
  plan.octets = CeilDiv(merge.src, 8 * plan.parts);
  plan.slices = CeilDiv(merge.dst, columns);
  plan.supergroup_runs = merge.supergroups;
  plan.x = VectorLayout(1, kPlaneVectors, merge.src * size, p.in_channels() * size);
  plan.dy = VectorLayout(1, kPlaneVectors, merge.dst * size, p.out_channels() * size);
  plan.x.PreferSwizzle();
  plan.dy.PreferSwizzle();
  return plan;
}

std::optional<WideGrad> Complete(const Problem& p, const Gpu& gpu, GradPlan plan, const Tiling& t) {
  plan.tiling = t;
  plan.rows = RoundUp(t.tile_patches * t.patch_rows, 16);
  plan.chunks = t.chunks;
  plan.Split(p.sets, gpu.multiprocessors);
  const int columns = 8 * plan.shape.n, size = SizeOf(p.type);
  GradLayout layout;
  Arena<int> arena = {kZeroBytes}, stage;
  layout.x_planes = CeilDiv(plan.octets * 8 * size, kSlotBytes);
  const auto listed_bytes = [&](int rows) { return rows * t.chunk_taps * kSlotBytes; };
  layout.x_plane_bytes =
      RoundUp(Max(t.box_bytes(), t.may_list_rows * listed_bytes(16)), kPlaneAlignment);
  layout.listed_rows = kThreads;
  while (layout.listed_rows > 16 && (layout.listed_rows > plan.rows ||
                                     listed_bytes(layout.listed_rows) > layout.x_plane_bytes)) {
    layout.listed_rows /= 2;
  }
  stage.Take(layout.x_planes * layout.x_plane_bytes);
  layout.dy = stage.Take(plan.rows * columns * size);
  layout.bits = stage.Take(plan.rows * sizeof(uint32_t));
  layout.stages = TakeBarriers(arena);
  layout.slot_coords = arena.Take(t.slots() * kCoordBytes);
  layout.row_coords = arena.Take(plan.rows * kCoordBytes);
  layout.offsets = arena.Take(plan.rows * sizeof(int));
  layout.patches = arena.Take(t.tile_patches * kPatchBytes);
  layout.slots = arena.Take(Max(t.slots(), kThreads) * kPixelRefBytes);
  layout.rows = arena.Take(kThreads * kPixelRefBytes);
  TakeBuffers(arena, stage.size, 4, 0, layout.stages);
  layout.size = arena.size;
  if (layout.stages.count < 3) return {};

  const double bytes = (t.slots() * plan.octets * 8 + plan.rows * columns) * size;
  // Unless it is flat, the producers take this long to find a tile and start its copies.
  const double finding = t.flat ? 0 : 5400;
  const double tile =
      std::max(StageCycles(columns, plan.rows * size / 32 * plan.shape.m, bytes) + 200, finding);
  const int64_t waves = CeilDiv(p.sets * plan.items() * plan.splits, plan.wave);
  plan.cycles = waves * (CeilDiv(t.tiles(), plan.splits) * tile + 20000);
  return WideGrad{plan, layout};
}

template <typename Plan, typename Wide>
void KeepBetter(const Problem& p, const Gpu& gpu, const Plan& draft, Tiling t,
                std::optional<Wide>& best) {
  const auto cost = [&](const Wide& w) {
    return w.cycles * MaskOverhead(p, w.tiling) * ScratchPenalty(p, ScratchBytes(p, w));
  };
  // The list costs scratch memory and nothing else, so it wins the tie.
  for (int lists = p.has_pad_label && t.set_rows() <= 1 << 30; lists >= 0; --lists) {
    t.may_list_rows = lists;
    const std::optional<Wide> other = Complete(p, gpu, draft, t);
    if (other && (!best || cost(*other) < cost(*best))) best = other;
  }
}

}  // namespace

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const int vector = kVectorBytes / SizeOf(p.type);
  const GroupMerge merge =
      MergeGroups(p, p.direction == Direction::kInputGrad, vector, std::max(vector, 8));
  std::optional<WideGather> best;
  for (const int columns : kColumnCounts) {
    const int room = kSharedBytes - 5 * WeightTileBytes(columns);
    for (const Extents& chunk : ChunkShapes(maps)) {
      const GatherPlan plan =
          DraftGather(p, maps, merge, GatherShapeOf(columns), kPlaneVectors, chunk);
      for (const Tiling& tiling :
           Tilings(p, maps, chunk, plan.src, {kGatherRows, 2, kPixelRefBytes, room})) {
        KeepBetter(p, gpu, plan, tiling, best);
      }
    }
  }
  return best;
}

std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const GroupMerge merge = MergeGroups(p, false, 8);
  std::optional<WideGrad> best;
  for (const int columns : kColumnCounts) {
    for (int most_taps : {12, 6, 3, 2, 1}) {
      const Extents chunk = ChunkShape(maps, most_taps);
      const GradPlan plan = DraftGrad(p, merge, columns, chunk[0] * chunk[1] * chunk[2]);
      for (int rows : {128, 112, 96, 64, 32}) {
        if (p.tf32 && (columns > 64 || rows > kMostTf32Rows)) continue;
        for (const Tiling& tiling : Tilings(p, maps, chunk, plan.x, {rows, 1, 0, kSharedBytes})) {
          KeepBetter(p, gpu, plan, tiling, best);
        }
      }
    }
  }
  return best;
}

}  // namespace rrconv::wide
