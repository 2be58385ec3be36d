// Plans the forward pass and the input gradient: tries each shape, chunk, part and patch against an
// estimate of the cycles that they take.
#include "cuda/grouped/gemm/gather_plan.h"

namespace rrconv::gemm {
namespace {

void Complete(const Problem& p, const Tiling& tiling, GatherPlan& plan) {
  plan.tiling = tiling;
  plan.tiles = tiling.tiles();
  plan.pool_windows = p.pooled() ? tiling.pool_windows() : 0;
  plan.pool_is_padded = false;
  for (const Axis& pool : {p.pooling.depth, p.pooling.height, p.pooling.width}) {
    plan.pool_is_padded |= pool.pad > 0 || (pool.out - 1) * pool.stride + pool.taps > pool.in;
  }
  for (int position = 0; position < p.pooling.taps(); ++position) {
    const int line = position / p.pooling.width.taps, height = p.pooling.height.taps;
    plan.pool_rows[position] =
        (line / height * tiling.axes[1].patch + line % height) * tiling.axes[2].patch +
        position % p.pooling.width.taps;
  }
  Arena<int> arena = {kZeroBytes};
  auto& shared = plan.shared;
  shared.k_offsets = arena.Take(2 * plan.steps * kKOffsetBytes);
  shared.patches = arena.Take(tiling.tile_patches * kPatchBytes);
  shared.rows = arena.Take(kGatherRows * kPixelRefBytes);
  shared.pool_windows = arena.Take(plan.pool_windows * kPixelRefBytes);
  shared.bits = arena.Take(p.labelled() ? 2 * kGatherRows * sizeof(uint32_t) : 0);
  // The epilogue reuses the slots' table for the residual, and the stages for the results.
  shared.slots = arena.Take(std::max(tiling.slots(), kGatherRows) * kPixelRefBytes);
  shared.stage_bytes = plan.weight_bytes + RoundUp(tiling.box_bytes(), 128);
  shared.stages = arena.Take(std::max(std::min(plan.stages(), 2) * shared.stage_bytes,
                                      kGatherRows * Pitch(plan.dst.per_slot)));
  shared.size = arena.size;
}

int BlocksPerSm(const Problem& p, const Gpu& gpu, GatherShape shape) {
  return shape.BlocksPerSm(SizeOf(p.type), UsesTensorCores(p), gpu.architecture == 90);
}

double Cycles(const Problem& p, const Gpu& gpu, const GatherPlan& plan) {
  const GatherShape shape = plan.shape;
  const Tiling& t = plan.tiling;
  const int fragments = shape.supergroups * shape.fragments;
  const double products = 4 * fragments * ProductCycles(p, gpu, shape.fragments == 8);
  const double shared_reads = kWarps * (16 * shape.supergroups + 2 * fragments);
  // Memory moves in sectors of 32 bytes.
  const double bytes = t.slots() * RoundUp(plan.src.per_slot, 2) * kVectorBytes + plan.weight_bytes;
  const double stage = plan.steps * std::max(products, shared_reads) + bytes / 64 + 150;
  const double start = t.chunks * t.slots() / 2. / plan.splits + 300 + 40 * fragments;
  const double exchange = plan.splits > 1 ? 16 * shape.columns() : 0;  // of one split's sums
  const double block = plan.split_stages * stage + start + 2 * exchange;
  const double blocks = 1. * plan.pieces(p) * plan.splits / gpu.multiprocessors;
  const double crowding = OccupancyPenalty(gpu, BlocksPerSm(p, gpu, shape), plan.shared.size);
  // With few blocks, nothing hides the latency of memory: for each stage, for the last split to
  // find the others' sums, and for the labels of each chunk.
  constexpr double kLatency = 800;
  const double joining = plan.splits > 1 ? 3 * kLatency + plan.splits * (exchange + 150) : 0;
  const double comparing = p.labelled() ? t.chunks * kLatency : 0;
  const double alone = block + plan.split_stages * kLatency;
  return (std::max(blocks * block * crowding, alone) + joining + comparing) * MaskOverhead(p, t) *
         ScratchPenalty(p, ScratchBytes(p, plan)) *
         (plan.merge.dst * SizeOf(p.type) % kVectorBytes ? 1.5 : 1);
}

// Tries splits that make at most one wave of blocks.
void TrySplits(const Problem& p, const Gpu& gpu, GatherPlan& plan,
               std::optional<GatherPlan>& best) {
  const int wave =
      gpu.multiprocessors * gpu.Occupancy(BlocksPerSm(p, gpu, plan.shape), plan.shared.size);
  const bool may_split = plan.shape.Splits() && p.normalize != Normalize::kWeight;
  const int most = may_split ? std::clamp<int64_t>(wave / plan.pieces(p), 1, plan.stages()) : 1;
  for (int splits = 1; splits <= most; splits += CeilDiv(splits, 3)) {
    plan.split_stages = CeilDiv(plan.stages(), splits);
    plan.splits = CeilDiv(plan.stages(), plan.split_stages);
    plan.split_blocks = plan.splits > 1 ? plan.pieces(p) * plan.splits : 0;
    if (plan.partial_bytes() > kPartialSumBytes) return;
    plan.cycles = Cycles(p, gpu, plan);
    if (!best || plan.cycles < best->cycles) best = plan;
  }
}

void TryShapes(const Problem& p, const Gpu& gpu, const AxisMaps& maps, const GroupMerge& merge,
               std::optional<GatherPlan>& best) {
  const int size = SizeOf(p.type);
  const int supergroup_vectors = CeilDiv(merge.src * size, kVectorBytes);
  const bool divides = p.normalize == Normalize::kWeight;
  for (const GatherShape shape : kGatherShapes) {
    // A block's columns must be neighbouring channels.
    if (!shape.Suits(size, UsesTensorCores(p)) || (divides && !shape.Divides()) ||
        (shape.supergroups > 1 && merge.dst != 8 * shape.fragments))
      continue;
    for (const Extents& chunk : ChunkShapes(maps)) {
      for (int vectors = 1; vectors <= std::min(supergroup_vectors, 8 / shape.supergroups);
           ++vectors) {
        // The kernel finds a later supergroup's vectors by flipping bits of the first one's offset.
        const bool power_of_two = (vectors & (vectors - 1)) == 0;
        if (!power_of_two &&
            (shape.supergroups > 1 ||
             vectors != CeilDiv(supergroup_vectors, CeilDiv(supergroup_vectors, vectors))))
          continue;
        GatherPlan plan = DraftGather(p, maps, merge, shape, vectors, chunk);
        const bool one_stage = plan.parts == 1 && chunk[0] == maps[0].taps &&
                               chunk[1] == maps[1].taps && chunk[2] == maps[2].taps;
        const int copies = one_stage ? 1 : 2;
        constexpr int kTableBytes = 8 << 10;
        const int bytes = kPortableSharedBytes - kTableBytes - copies * plan.weight_bytes;
        for (const Tiling& tiling :
             Tilings(p, maps, chunk, plan.src, {kGatherRows, copies, kPixelRefBytes, bytes})) {
          Complete(p, tiling, plan);
          if (plan.shared.size <= kPortableSharedBytes) TrySplits(p, gpu, plan, best);
        }
      }
    }
  }
}

}  // namespace

GatherPlan DraftGather(const Problem& p, const AxisMaps& maps, const GroupMerge& merge,
                       GatherShape shape, int vectors, const Extents& chunk) {
  const bool transposed = p.direction == Direction::kInputGrad;
  const int size = SizeOf(p.type);
  GatherPlan plan = {};
  plan.merge = merge;
  plan.shape = shape;
  plan.supergroup_slices = CeilDiv(merge.dst, 8 * shape.fragments);
  plan.slices =
      CeilDiv(merge.supergroups, shape.supergroups) * StridePhases(maps) * plan.supergroup_slices;
  plan.parts = CeilDiv(merge.src * size, vectors * kVectorBytes);
  plan.src = VectorLayout(shape.supergroups, vectors, merge.src * size,
                          (transposed ? p.out_channels() : p.in_channels()) * size);
  plan.src.PreferSwizzle();
  plan.channels = transposed ? p.in_channels() : p.out_channels();
  plan.dst = VectorLayout(1, shape.columns() * size / kVectorBytes,
                          shape.supergroups * merge.dst * size, plan.channels * size);
  plan.steps = CeilDiv(chunk[0] * chunk[1] * chunk[2] * vectors, 2);
  plan.weight_bytes = 2 * plan.steps * shape.columns() * kVectorBytes;
  return plan;
}

std::optional<GatherPlan> PlanGather(const Problem& p, const Gpu& gpu, const AxisMaps& maps) {
  const bool transposed = p.direction == Direction::kInputGrad;
  const int vector = kVectorBytes / SizeOf(p.type);
  std::optional<GatherPlan> best;
  // A fragment of int8 results is only half a vector.
  for (int multiple = 8; multiple <= std::max(vector, 8); multiple *= 2) {
    TryShapes(p, gpu, maps, MergeGroups(p, transposed, vector, multiple), best);
  }
  return best;
}

}  // namespace rrconv::gemm
