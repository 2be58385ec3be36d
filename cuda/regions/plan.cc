#include "cuda/common/gpu.h"
#include "cuda/regions/regions.h"

namespace rrconv::regions {
#ifdef TRIAL
extern int kWaves, kMapSteps, kForcedLanes, kPartSteps;
#else
constexpr int kWaves = 1, kMapSteps = 16, kForcedLanes = 0, kPartSteps = 16;
#endif
namespace {

int Wave(const Plan& p) { return BlocksAtOnce(p.step) * kH100.multiprocessors; }

int PowerOfTwoFrom(int64_t least, int most) {
  int power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

// The lanes of a slice that leave the fewest threads of a warp idle. Short slices cost more, and so
// do those that split a sector of memory.
int ReductionLanes(int vectors, int vector_bytes) {
  if (kForcedLanes) return std::min(kForcedLanes, vectors);
  const auto worth = [&](int lanes) {
    const int slices = CeilDiv(vectors, lanes), bytes = lanes * vector_bytes;
    const int waste = slices == 1 || bytes % 128 == 0 ? 0 : bytes % 32 == 0 ? 16 : 48;
    return 1. * vectors / slices * (32 / lanes) * bytes / (bytes + waste);
  };
  int best = 1;
  for (int lanes = 2; lanes <= 32; ++lanes) best = worth(lanes) > worth(best) ? lanes : best;
  return best;
}

void PlanReduction(Plan& p, int vectors) {
  p.lanes = p.channels_first ? 1 : ReductionLanes(vectors, p.width * SizeOf(p.type));
  const int slices = CeilDiv(vectors, p.lanes), together = 32 / p.lanes;
  // Where a chunk is too short to give each warp a part of some length, they take other slices.
  const int64_t steps = std::min(p.positions, kLongestChunk) / together;
  const int parts = PowerOfTwoFrom(steps / kPartSteps, kWarps);
  p.block_slices = PowerOfTwoFrom(slices, kWarps / parts);
  p.slice_blocks = CeilDiv(slices, p.block_slices);

  const int64_t lines = int64_t{p.rows} * p.slice_blocks;
  const int64_t fewest = CeilDiv(p.positions, kLongestChunk);
  const int64_t filling = RoundUp(lines * fewest, kWaves * Wave(p)) / lines;
  const int64_t shortest = 8 * together * kWarps / p.block_slices;
  const int64_t piece_bytes = std::max<size_t>(SizeOf(p.type), 4) * TallySize(p.step) * p.channels;
  const size_t room = std::min(p.scratch_bytes, p.rows * p.row_pitch() * SizeOf(p.type) + (32 << 20));
  for (int64_t wanted = std::min(filling, p.positions / shortest);; wanted -= 1 + wanted / 8) {
    p.chunk = CeilDiv(p.positions, std::max(wanted, fewest));
    p.chunks = CeilDiv(p.positions, p.chunk);
    p.row_pieces = p.order ? p.regions + p.chunks : int64_t{p.regions} * p.chunks;
    p.pieces_offset = RoundUp(p.Entry(p.rows, 0, p.order ? 2 : int{p.chunks}) * sizeof(int), 128);
    p.needed_bytes = p.pieces_offset + p.rows * p.row_pieces * piece_bytes;
    if (p.needed_bytes <= room || wanted <= fewest) break;
  }

  const int pieces = p.order ? p.chunks / p.regions : int{p.chunks};
  p.team_chunks = PowerOfTwoFrom(pieces / 4, 1024 / PowerOfTwoFrom(p.group_channels, 32));
  p.team_channels = PowerOfTwoFrom(p.group_channels, 1024 / p.team_chunks);
  p.by_groups = p.groups, p.by_regions = p.regions;
}

void PlanMap(Plan& p, int vectors) {
  // A slice that is not the whole position is whole cache lines.
  const int whole = CeilDiv(vectors, CeilDiv(vectors, kThreads / 2));
  p.lanes = p.channels_first ? 1 : whole == vectors ? whole : RoundUp(whole, 16);
  p.slice_blocks = CeilDiv(vectors, p.lanes);
  const int together = kThreads / p.lanes;
  const int64_t steps = int64_t{p.rows} * p.slice_blocks * CeilDiv(p.positions, together);
  p.chunk = together * PowerOfTwoFrom(std::max<int64_t>(steps / (4 * Wave(p)), 4), kMapSteps);
  p.chunks = CeilDiv(p.positions, p.chunk);
}

}  // namespace

const char* Limits(const Statistic& s) {
  if (s.type == ValueType::kF64 && IsOfNorm(s.step)) return "has no norm in float64";
  if (s.Entry(s.rows, 0, 1) > INT_MAX / s.groups) return "takes fewer than 2^31 statistics";
  if (s.channels >= 1 << 28) return "takes fewer than 2^28 channels";
  if (s.reduces() && s.regions > kFewRegions && !s.order) return "needs so many regions sorted";
  return nullptr;
}

Plan MakePlan(const Statistic& s) {
  Plan p = {s};
  const int width = VectorWidth(s.step, SizeOf(s.type));
  p.has_vectors = !s.channels_first && s.channels % width == 0 && s.type != ValueType::kF64;
  p.width = p.has_vectors ? width : kScalarWidth;
  p.group_channels = s.channels / s.groups;
  (s.reduces() ? PlanReduction : PlanMap)(p, CeilDiv(s.channels, p.width));
  p.position_bytes = s.position_pitch() * SizeOf(s.type);
  p.scalar_pitch = s.channel_pitch() * p.lanes;
  return p;
}

}  // namespace rrconv::regions
