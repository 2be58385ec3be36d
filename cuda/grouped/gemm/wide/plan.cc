// Tries each chunk and patch against an estimate of the cycles that they take.
#include <numeric>
#include <utility>

#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {
namespace {

// How many times over ldmatrix reads the left operand. Eight rows that go on in the next line of a
// patch meet in the same banks, unless a multiple of eight slots lies between the lines.
double BankConflicts(const Tiling& t) {
  for (int i = 2, rows = 1; i >= 0; --i) {
    rows *= t.axes[i].patch;
    const int slots = t.axes[i].slot_bytes / kSlotBytes * t.axes[i].box;
    if ((slots - rows) % 8 != 0) return 1 + std::min(1., (8. - std::gcd(rows, 8)) / rows);
  }
  return 1;
}

// A product is of 64 rows by two vectors of channels. Copies run beside the products, and compete
// with them for shared memory, which is what limits those of 64 columns. While one buffer is in
// use, the others must hide the latency of memory. The figures are fitted to times on an H100.
double StageCycles(const Tiling& t, int columns, double products, double bytes, double copies,
                   int buffers) {
  const double shared = products * (columns / 4 + 20 * BankConflicts(t)) + bytes / 128;
  const double loading = std::max({bytes / 40, copies * 48, (2400 + bytes / 40) / (buffers - 1)});
  return std::max({products * columns / 2, shared, loading}) + bytes / 140 + 200;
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
  const int columns = plan.shape.columns(), weight_bytes = WeightTileBytes(columns);
  GatherLayout layout;
  Arena<int> arena = {kZeroBytes}, box;
  box.Take(box_bytes);
  layout.rows = box.Take(kGatherRows * kPixelRefBytes);
  layout.header = box.Take(kStageHeaderBytes);
  layout.boxes = TakeBarriers(arena);
  layout.weights = TakeBarriers(arena);
  layout.offsets = arena.Take(kGatherRows * sizeof(int));
  layout.sources = arena.Take(kGatherRows * kPixelRefBytes);
  layout.share = arena.Take(kShareBytes);
  layout.cleared = arena.Take(sizeof(int));
  // Short stages need more of them under way.
  TakeBuffers(arena, box.size, taps < 5 || columns == 64 ? 4 : 2, 64 << 10, layout.boxes);
  TakeBuffers(arena, weight_bytes, kMaxBuffers, 0, layout.weights);
  layout.size = arena.size;
  return layout;
}

// Sets the most splits of an item, and the cycles of all. Each split writes its sums, and the last
// one reads those of all.
void SplitLastWave(const Problem& p, const Gpu& gpu, double part_cycles, GatherPlan& plan) {
  const int columns = plan.shape.columns(), blocks = gpu.multiprocessors;
  const int64_t items = plan.pieces(p), full_waves = (items - 1) / blocks;
  const auto cycles = [&](int splits) {
    const double sums = (full_waves * plan.parts + CeilDiv(plan.parts, splits)) * part_cycles;
    const double whole = sums + (full_waves + 1) * (3000 + 25 * columns);
    return splits == 1 ? whole : 1.03 * whole + 2000 + (40 + 22 * splits) * columns;
  };
  const int room = columns == kSplitColumns ? blocks / (items - full_waves * blocks) : 1;
  int best = 1;
  for (int splits = 2; splits <= Min(plan.parts, room); ++splits) {
    if (cycles(splits) < cycles(best)) best = splits;
  }
  plan.split_blocks = best > 1 ? std::min<int64_t>(items * best, blocks) : 0;
  if (ScratchBytes(p, plan) > p.scratch_limit) best = 1, plan.split_blocks = 0;
  plan.splits = best;
  plan.cycles = cycles(best);
}

std::optional<WideGather> Complete(const Problem& p, const Gpu& gpu, GatherPlan plan, Tiling t,
                                   const Boxes& boxes) {
  // A lane finds one patch, and a thread copies one piece.
  t.tile_patches = std::min({t.tile_patches, 32, kThreads / boxes.pieces});
  const int copies = t.tile_patches * boxes.pieces, columns = plan.shape.columns();
  plan.tiling = t;
  plan.tiles = t.tiles();
  const GatherLayouts layouts = {{LayOut(plan, t.box_bytes(), t.chunk_taps / boxes.run_count),
                                  LayOut(plan, kGatherRows * kSlotBytes, 1)}};
  if (layouts.of[0].boxes.count < 2) return {};

  // Only the taps that exist are multiplied.
  double taps = 1;
  const Axis axes[] = {p.depth, p.height, p.width};
  for (int i = 0; i < 3; ++i) {
    const AxisMap& map = t.axes[i].map;
    taps *= std::min<double>(map.taps, 1. * axes[i].taps / map.stride_phases);
  }
  const double stages = std::clamp<double>(taps, 1, t.chunks * boxes.run_count);
  // Half a plane takes three quarters of the time, since its products overlap less.
  const double steps =
      kPlaneSteps - (StepsOfPart(plan, plan.parts - 1) < kPlaneSteps) * 1. / plan.parts;
  const double stage = StageCycles(t, columns, taps / stages * kGatherRows / 64 * steps,
                                   t.box_bytes() + taps / stages * WeightTileBytes(columns), copies,
                                   layouts.of[0].boxes.count);
  SplitLastWave(p, gpu, stages * stage, plan);
  const int blocks = std::min<int64_t>(plan.pieces(p) * plan.splits, gpu.multiprocessors);
  return WideGather{plan, boxes, layouts, blocks};
}

// The slots of both operands are planes.
GradPlan DraftWideGrad(const Problem& p, const GroupMerge& merge, GradShape shape, int taps) {
  const int size = SizeOf(p.type);
  GradPlan plan = DraftGrad(p, merge, shape, {1, kWarps, 1}, 2 * shape.m * kWarps / taps);
  plan.x = VectorLayout(1, kPlaneVectors, merge.src * size, p.in_channels() * size);
  plan.dy = VectorLayout(1, kPlaneVectors, merge.dst * size, p.out_channels() * size);
  plan.x.PreferSwizzle();
  plan.dy.PreferSwizzle();
  return plan;
}

std::optional<WideGrad> Complete(const Problem& p, const Gpu& gpu, GradPlan plan, const Tiling& t,
                                 const Boxes& boxes) {
  plan.tiling = t;
  plan.rows = RoundUp(t.tile_patches * t.patch_rows, 16);
  plan.chunks = t.chunks;
  // A stage holds the boxes of all runs, in the order of their first taps.
  for (int tap = 0, run = 0; tap < t.chunk_taps; ++tap) {
    const uint32_t taps = boxes.runs[tap].taps;
    if (taps % (1u << tap) != 0) continue;
    for (int other = tap; other < t.chunk_taps; ++other) {
      if (taps >> other & 1) plan.tiling.tap_offsets[other] += run * t.box_bytes();
    }
    ++run;
  }
  const int columns = 8 * plan.shape.n, size = SizeOf(p.type);
  GradLayout layout;
  Arena<int> arena = {kZeroBytes}, stage;
  layout.x_planes = CeilDiv(plan.octets * 8 * size, kSlotBytes);
  const auto listed_bytes = [&](int rows) { return rows * t.chunk_taps * kSlotBytes; };
  layout.x_plane_bytes = RoundUp(
      Max(boxes.run_count * t.box_bytes(), t.may_list_rows * listed_bytes(16)), kPlaneAlignment);
  layout.listed_rows = kThreads;
  while (layout.listed_rows > 16 && (layout.listed_rows > plan.rows ||
                                     listed_bytes(layout.listed_rows) > layout.x_plane_bytes)) {
    layout.listed_rows /= 2;
  }
  stage.Take(layout.x_planes * layout.x_plane_bytes);
  layout.dy = stage.Take(plan.rows * columns * size);
  layout.bits = stage.Take(plan.rows * sizeof(uint32_t));
  layout.stages = TakeBarriers(arena);
  layout.landings = arena.Take(kWarps * kBarrierBytes);
  layout.row_coords = arena.Take(kThreads * kCoordBytes);
  layout.offsets = arena.Take(kThreads * sizeof(int));
  layout.sources = arena.Take(kThreads * kPixelRefBytes);
  layout.pixels = arena.Take(kWarps * kMostTf32Rows * sizeof(int));
  TakeBuffers(arena, stage.size, kWarps, 0, layout.stages);
  layout.size = arena.size;
  // A lane copies one piece.
  if (t.tile_patches * boxes.pieces > 32 || layout.stages.count < 3) return {};

  const int boxes_in_stage = layout.x_planes * boxes.run_count;
  const double bytes = boxes_in_stage * t.box_bytes() + plan.rows * columns * size;
  const double copies = t.tile_patches * (boxes_in_stage * boxes.pieces + columns / 64);
  const double tile = StageCycles(t, columns, plan.rows * size / 32 * plan.shape.m, bytes, copies,
                                  layout.stages.count);
  // One more split than fits a wave leaves a few work items to a second one.
  const int64_t items = p.sets * plan.items();
  std::optional<WideGrad> best;
  for (const int64_t splits : {int64_t{1}, CeilDiv(gpu.multiprocessors, items)}) {
    plan.Split(p.sets, gpu.multiprocessors, splits);
    // The items of the last wave are split as far as they fill it.
    const int64_t in_wave = plan.wave / plan.splits, full_waves = (items - 1) / in_wave;
    plan.last_splits = Min(plan.wave / (items - full_waves * in_wave), t.tiles());
    const double adding_up = 25000 + 40 * plan.shape.m * columns;
    const auto wave = [&](int splits) { return CeilDiv(t.tiles(), splits) * tile + adding_up; };
    plan.cycles = full_waves * wave(plan.splits) + wave(plan.last_splits);
    if (!best || plan.cycles < best->cycles) best = WideGrad{plan, boxes, layout};
  }
  return best;
}

template <typename Plan, typename Wide>
void KeepBetter(const Problem& p, const Gpu& gpu, const Plan& draft, Tiling t,
                std::optional<Wide>& best) {
  const std::optional<Boxes> boxes = LayBoxes(t);
  if (!boxes || boxes->pieces > kThreads) return;
  const auto cost = [&](const Wide& w) {
    return w.cycles * MaskOverhead(p, w.tiling) * ScratchPenalty(p, ScratchBytes(p, w));
  };
  // The list costs scratch memory and nothing else, so it wins the tie.
  for (int lists = p.has_pad_label && t.set_rows() <= 1 << 30; lists >= 0; --lists) {
    t.may_list_rows = lists;
    const std::optional<Wide> other = Complete(p, gpu, draft, t, *boxes);
    if (other && (!best || cost(*other) < cost(*best))) best = other;
  }
}

// Before `LayBoxes`, a box holds all runs.
constexpr int kMostBoxBytes = 8 * kSharedBytes;

}  // namespace

std::optional<WideGather> PlanWideGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const int vector = kVectorBytes / SizeOf(p.type);
  const GroupMerge merge =
      MergeGroups(p, p.direction == Direction::kInputGrad, vector, std::max(vector, 8));
  std::optional<WideGather> best;
  for (const int columns : kColumnCounts) {
    for (const Extents& chunk : ChunkShapes(maps)) {
      const GatherPlan plan =
          DraftGather(p, maps, merge, GatherShapeOf(columns), kPlaneVectors, chunk);
      for (const Tiling& tiling :
           Tilings(p, maps, chunk, plan.src, {kGatherRows, 1, 0, kMostBoxBytes})) {
        KeepBetter(p, gpu, plan, tiling, best);
      }
    }
  }
  return best;
}

std::optional<WideGrad> PlanWideGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const GroupMerge merge = MergeGroups(p, false, 8);
  std::optional<WideGrad> best;
  for (const GradShape shape : kWideGradShapes) {
    Extents previous = {};
    for (int most_taps : {12, 6, 4, 3, 2, 1}) {
      const Extents chunk = ChunkShape(maps, most_taps);
      if (std::exchange(previous, chunk) == chunk) continue;
      const GradPlan plan = DraftWideGrad(p, merge, shape, chunk[0] * chunk[1] * chunk[2]);
      for (int rows : {128, 112, 96, 64, 32}) {
        if (p.tf32 && (shape.n > 8 || rows > kMostTf32Rows)) continue;
        for (const Tiling& tiling : Tilings(p, maps, chunk, plan.x, {rows, 1, 0, kSharedBytes})) {
          KeepBetter(p, gpu, plan, tiling, best);
        }
      }
    }
  }
  return best;
}

}  // namespace rrconv::wide
