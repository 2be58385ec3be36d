#include "cuda/common/gpu.h"
#include "cuda/regions/regions.h"

namespace rrconv::regions {
#ifdef TRIAL
extern int kWaves, kMapSteps, kForcedLanes, kPartSteps;
#else
constexpr int kWaves = 1, kMapSteps = 32, kForcedLanes = 0, kPartSteps = 128;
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
  for (int lanes = 2; lanes <= 32; ++lanes) best = worth(lanes) >= worth(best) ? lanes : best;
  return best;
}

void PlanReduction(Plan& p, int vectors) {
  p.lanes = p.channels_first ? 1 : ReductionLanes(vectors, kWidth * SizeOf(p.type));
  const int slices = CeilDiv(vectors, p.lanes), together = 32 / p.lanes;
  // A warp's part should be long, as far as all warps then still have work. Where a chunk has too
  // few such parts, warps take other slices of it.
  const int64_t all_steps = int64_t{p.rows} * slices * CeilDiv(p.positions, together);
  const int64_t steps = std::clamp<int64_t>(all_steps / (Wave(p) * kWarps), 8, kPartSteps);
  const int parts = PowerOfTwoFrom(std::min(p.positions, kLongestChunk) / together / steps, kWarps);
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
}

void PlanFinish(Plan& p) {
  // A thread takes about four pieces, or as many groups.
  const int pieces = p.order ? p.chunks / p.regions : int{p.chunks};
  p.team_chunks = PowerOfTwoFrom(pieces / 4, kLargestTeam / PowerOfTwoFrom(p.group_channels, 32));
  p.team_channels = PowerOfTwoFrom(p.group_channels, kLargestTeam / p.team_chunks);
  const int team = p.team_channels * p.team_chunks;
  p.has_wide_teams = p.groups >= kWidth && team <= kThreads && p.Entry(p.rows, 0, p.groups) * team > kH100.threads();
  p.region_teams = p.has_wide_teams ? CeilDiv(p.groups, kWidth) : p.groups;
  p.block_teams = std::max(kThreads / team, 1), p.row_regions = p.regions;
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
  const bool has_vectors = !s.channels_first && s.channels % kWidth == 0 && s.type != ValueType::kF64;
  p.access = has_vectors ? Access::kVector : s.channels == 1 && !IsOfNorm(s.step) ? Access::kSingle : Access::kScalars;
  p.group_channels = s.channels / s.groups;
  (s.reduces() ? PlanReduction : PlanMap)(p, CeilDiv(s.channels, kWidth));
  if (s.reduces()) PlanFinish(p);
  p.position_bytes = s.position_pitch() * SizeOf(s.type);
  p.shares_groups = s.groups == 1 || ((has_vectors || p.lanes == 1) && p.group_channels % kWidth == 0);
  p.scalar_pitch = s.channel_pitch() * p.lanes;
  return p;
}

}  // namespace rrconv::regions
