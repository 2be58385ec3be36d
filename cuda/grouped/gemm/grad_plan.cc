// Plans the kernel gradient: tries each shape, arrangement of warps, chunk and patch against an
// estimate of the cycles that they take.
#include "cuda/grouped/gemm/grad_plan.h"

namespace rrconv::gemm {
namespace {

constexpr Warps kArrangements[] = {{1, 1, 1}, {2, 1, 1}, {4, 1, 1}, {1, 2, 1}, {1, 1, 2},
                                   {2, 2, 1}, {2, 1, 2}, {1, 2, 2}, {1, 4, 1}, {1, 1, 4}};

void Complete(const Problem& p, const Gpu& gpu, const Tiling& tiling, GradPlan& plan) {
  plan.tiling = tiling;
  plan.rows = RoundUp(tiling.tile_patches * tiling.patch_rows, 16);
  plan.chunks = tiling.chunks;
  Arena<int> arena = {kZeroBytes}, stage;
  auto& shared = plan.shared;
  const int alignment = plan.dy.swizzle ? 8 * plan.dy.pitch : 128;
  stage.Take(tiling.box_bytes());
  shared.dy = stage.Take(plan.rows * plan.dy.pitch, alignment);
  shared.bits = stage.Take(p.labelled() ? plan.rows * sizeof(uint32_t) : 0);
  shared.stage_bytes = RoundUp(stage.size, alignment);
  shared.slot_coords = arena.Take(tiling.slots() * kCoordBytes);
  shared.row_coords = arena.Take(plan.rows * kCoordBytes);
  shared.offsets = arena.Take(plan.rows * sizeof(int));
  shared.patches = arena.Take(3 * tiling.tile_patches * kPatchBytes);
  shared.slots = arena.Take(2 * tiling.slots() * kPixelRefBytes);
  shared.rows = arena.Take(2 * plan.rows * kPixelRefBytes);
  plan.pool_windows = p.pooled() ? tiling.pool_windows() : 0;
  shared.pool_window_coords = arena.Take(plan.pool_windows * kCoordBytes);
  shared.pool_windows = arena.Take(2 * plan.pool_windows * kPixelRefBytes);
  shared.output =
      arena.Take(p.has_output ? (p.pooled() ? plan.pool_windows : plan.rows) * plan.dy.pitch : 0);
  shared.pooled_dy = arena.Take(plan.pool_windows * plan.dy.pitch);
  shared.winners = arena.Take(plan.pool_windows * plan.dy.pitch);
  // The bias gradient is added up in the stages' memory.
  shared.stages = arena.Take(Max(2 * shared.stage_bytes, kThreads * 8 * sizeof(float)), alignment);
  shared.size = arena.size;
  plan.Split(p.sets, gpu.multiprocessors * gpu.Occupancy(plan.shape.BlocksPerSm(), shared.size));
}

void ListPoolWindowRows(const Pooling& pool, GradPlan& plan) {
  for (int z = 0; z < pool.depth.stride; ++z) {
    for (int y = 0; y < pool.height.stride; ++y) {
      for (int x = 0; x < pool.width.stride; ++x) {
        const bool inside = z < pool.depth.taps && y < pool.height.taps && x < pool.width.taps;
        const int i = plan.pool_window_rows++;
        plan.pool_window_offsets[i] =
            (z * plan.tiling.axes[1].patch + y) * plan.tiling.axes[2].patch + x;
        plan.pool_window_positions[i] =
            inside ? (z * pool.height.taps + y) * pool.width.taps + x : kNoPosition;
      }
    }
  }
}

double Cycles(const Problem& p, const Gpu& gpu, const GradPlan& plan) {
  const GradShape shape = plan.shape;
  const Tiling& t = plan.tiling;
  const int warps = plan.block_supergroups * plan.m_warps * plan.n_warps;
  const double steps = plan.rows * SizeOf(p.type) / 32.;
  const double step = std::max(
      shape.m * shape.n * ProductCycles(p, gpu, shape.shares_columns() && SizeOf(p.type) == 2),
      std::max(warps, 2) * (4. * shape.m + 2 * shape.n + 2));
  const double vectors = t.slots() * RoundUp(plan.x.per_slot, 2) +  // in sectors of 32 bytes
                         plan.rows * RoundUp(plan.dy.per_slot, 2);
  const double tile =
      steps * step + vectors * kVectorBytes / 64 + (t.slots() + plan.rows) / 2. + 150;
  const double block = CeilDiv(t.tiles(), plan.splits) * tile + 100 * shape.m * shape.n;
  const double blocks = static_cast<double>(p.sets) * plan.items() * plan.splits;

  // A backward pass has no copies in flight while it applies the ReLU and the pool, so it suffers
  // twice from having few other blocks to run meanwhile.
  const double crowding = OccupancyPenalty(gpu, shape.BlocksPerSm(), plan.shared.size);
  return std::max<double>(blocks, 2 * gpu.multiprocessors) * block * crowding *
         (p.has_output ? crowding : 1) * MaskOverhead(p, t) *
         ScratchPenalty(p, ScratchBytes(p, plan));
}

}  // namespace

GradPlan DraftGrad(const Problem& p, const GroupMerge& merge, GradShape shape, const Warps& warps,
                   int most_octets) {
  const int size = SizeOf(p.type), octet_vectors = 8 * size / kVectorBytes;
  GradPlan plan = {};
  plan.merge = merge;
  plan.shape = shape;
  plan.block_supergroups = warps.supergroups;
  plan.m_warps = warps.m;
  plan.n_warps = warps.n;
  plan.parts = CeilDiv(merge.src, 8 * most_octets);
  plan.octets = CeilDiv(merge.src, 8 * plan.parts);
  plan.slices = CeilDiv(merge.dst, 8 * shape.n * warps.n);
  plan.supergroup_runs = CeilDiv(merge.supergroups, warps.supergroups);

  plan.x = VectorLayout(warps.supergroups, plan.octets * octet_vectors, merge.src * size,
                        p.in_channels() * size);
  plan.dy = VectorLayout(warps.supergroups, shape.n * warps.n * octet_vectors, merge.dst * size,
                         p.out_channels() * size);
  if (shape.shares_columns()) plan.dy.PreferSwizzle();
  return plan;
}

std::optional<GradPlan> PlanKernelGrad(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const GroupMerge merge = MergeGroups(p, false, 8);
  std::optional<GradPlan> best;
  for (const GradShape shape : kGradShapes) {
    for (const Warps& warps : kArrangements) {
      if (shape.shares_columns() && warps.m != kWarps) continue;
      for (const Extents& chunk : ChunkShapes(maps)) {
        const int taps = chunk[0] * chunk[1] * chunk[2];
        const int most_octets = std::min(2 * shape.m * warps.m / taps, 32 / warps.supergroups);
        if (most_octets == 0) continue;  // the warps cannot hold the chunk
        GradPlan plan = DraftGrad(p, merge, shape, warps, most_octets);
        for (int rows = kMaxTileRows; rows >= 32; rows /= 2) {
          const int bytes = kPortableSharedBytes - 4096 - 2 * rows * (plan.dy.pitch + 20);
          for (const Tiling& tiling : Tilings(p, maps, chunk, plan.x,
                                              {rows, 2, kCoordBytes + 2 * kPixelRefBytes, bytes})) {
            Complete(p, gpu, tiling, plan);
            plan.cycles = Cycles(p, gpu, plan);
            if (plan.shared.size > kPortableSharedBytes || (best && plan.cycles >= best->cycles))
              continue;
            best = plan;
          }
        }
      }
    }
  }
  if (best) ListPoolWindowRows(p.pooling, *best);
  return best;
}

}  // namespace rrconv::gemm
