#include <cmath>

#include "cuda/common/gpu.h"
#include "cuda/regions/regions.h"

namespace rrconv::regions {
namespace {

// About what the L2 cache keeps of an array until the next kernel reads it.
constexpr int64_t kCachedBytes = 32 << 20;
// The positions that a thread of a reduction takes: enough to pay for the sort, if there are so
// many.
constexpr int kFewestSteps = 8, kAmpleSteps = 128;

int Wave(const Plan& p) { return BlocksAtOnce(p.step) * kH100.multiprocessors; }
int64_t ArrayBytes(const Plan& p) { return p.rows * p.row_pitch() * SizeOf(p.type); }

int PowerOfTwoFrom(int64_t least, int most) {
  int power = 1;
  while (power < least && power < most) power *= 2;
  return power;
}

// The lanes of a slice that leave the fewest threads of a warp idle. Each slice costs a sort, and
// more if it splits a line or a sector of memory.
int ReductionLanes(int vectors, int vector_bytes) {
  const auto worth = [&](int lanes) {
    const int slices = CeilDiv(vectors, lanes), bytes = lanes * vector_bytes;
    const int starts = bytes | vectors * vector_bytes;  // has the low bits of any slice's start
    const int waste = slices == 1 || starts % 128 == 0 ? 16 : starts % 32 == 0 ? 40 : 80;
    return 1. * vectors / slices * (32 / lanes) * bytes / (bytes + waste);
  };
  int best = 1;
  for (int lanes = 2; lanes <= std::min(vectors, 32); ++lanes) {
    if (worth(lanes) >= worth(best)) best = lanes;
  }
  return best;
}

// Channels-first, a warp that takes many positions of one slice reads whole lines of memory. But it
// merges their tallies for each region, so with small regions it takes several channels instead.
int PlanarLanes(const Plan& p, int vectors) {
  const int together = PowerOfTwoFrom(std::ceil(1.5 * std::cbrt(1 + p.positions / p.regions)), 32);
  return std::min({32 / together, vectors, INT_MAX / p.positions});
}

void PlanReduction(Plan& p, int vectors) {
  p.lanes =
      p.channels_first ? PlanarLanes(p, vectors) : ReductionLanes(vectors, kWidth * SizeOf(p.type));
  const int slices = CeilDiv(vectors, p.lanes), together = 32 / p.lanes;
  // Where a chunk has too few parts of this many steps, warps take other slices of it.
  const int64_t all_steps = int64_t{p.rows} * slices * CeilDiv(p.positions, together);
  const int steps = std::clamp<int64_t>(all_steps / (Wave(p) * kWarps), kFewestSteps, kAmpleSteps);
  const int parts = PowerOfTwoFrom(std::min(p.positions, kLongestChunk) / together / steps, kWarps);
  p.block_slices = PowerOfTwoFrom(slices, kWarps / parts);
  p.slice_blocks = CeilDiv(slices, p.block_slices);

  // Chunks fill whole waves, as far as they stay long enough and their pieces have room.
  const int64_t lines = int64_t{p.rows} * p.slice_blocks;
  const int64_t fewest = CeilDiv(p.positions, kLongestChunk);
  const int64_t filling = RoundUp(lines * fewest, Wave(p)) / lines;
  const int64_t shortest = kFewestSteps * together * kWarps / p.block_slices;
  const int64_t piece_bytes = std::max<size_t>(SizeOf(p.type), 4) * TallySize(p.step) * p.channels;
  const size_t room = std::min<size_t>(p.scratch_bytes, ArrayBytes(p) + (32 << 20));
  for (int64_t wanted = std::min(filling, p.positions / shortest);; wanted -= 1 + wanted / 8) {
    p.chunk = CeilDiv(p.positions, std::max(wanted, fewest));
    p.chunks = CeilDiv(p.positions, p.chunk);
    p.row_pieces = p.order ? p.regions + p.chunks : int64_t{p.regions} * p.chunks;
    p.pieces_offset = RoundUp(p.Entry(p.rows, 0, p.region_sizes()) * sizeof(int), 128);
    p.needed_bytes = p.pieces_offset + p.rows * p.row_pieces * piece_bytes;
    if (p.needed_bytes <= room || wanted <= fewest) break;
  }
}

// A thread takes about four pieces, or more if the teams would not all run at once.
void PlanFinish(Plan& p) {
  const int64_t room = kH100.threads() / 2 / p.Entry(p.rows, 0, p.groups);
  const int pieces = p.order ? p.chunks / p.regions : int{p.chunks};
  const int narrowest = PowerOfTwoFrom(p.group_channels, std::clamp<int64_t>(room, 4, 32));
  p.team_chunks =
      PowerOfTwoFrom(std::min<int64_t>(pieces / 4, room / narrowest), kLargestTeam / narrowest);
  const int widest = std::clamp<int64_t>(room, narrowest * p.team_chunks, kLargestTeam);
  p.team_channels = PowerOfTwoFrom(p.group_channels, widest / p.team_chunks);
  const int team = p.team_channels * p.team_chunks;
  p.has_wide_teams = room == 0 && team == 1;
  p.region_teams = p.has_wide_teams ? CeilDiv(p.groups, kWidth) : p.groups;
  p.block_teams = std::max(kThreads / team, 1), p.row_regions = p.regions;
}

void PlanMap(Plan& p, int vectors) {
  // A slice that is not the whole position is whole cache lines.
  const int even = CeilDiv(vectors, CeilDiv(vectors, kThreads / 2));
  p.lanes = p.channels_first ? 1 : even == vectors ? even : RoundUp(even, 16);
  p.slice_blocks = CeilDiv(vectors, p.lanes);
  // Several waves end evenly, but a norm's thread must also pay for its first coefficients.
  const int together = kThreads / p.lanes, most_steps = p.step == Step::kBroadcast ? 8 : 32;
  const int64_t steps = int64_t{p.rows} * p.slice_blocks * CeilDiv(p.positions, together);
  p.chunk = together * PowerOfTwoFrom(std::max<int64_t>(steps / (8 * Wave(p)), 4), most_steps);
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
  const bool has_vectors = !s.channels_first && s.channels % kWidth == 0 && SizeOf(s.type) < 8;
  const bool is_single = s.channels == 1 && !IsOfNorm(s.step);
  p.access = has_vectors ? Access::kVector : is_single ? Access::kSingle : Access::kScalars;
  p.streams = ArrayBytes(p) > kCachedBytes;
  p.group_channels = s.channels / s.groups;
  (s.reduces() ? PlanReduction : PlanMap)(p, CeilDiv(s.channels, kWidth));
  if (s.reduces()) PlanFinish(p);
  p.position_bytes = s.position_pitch() * SizeOf(s.type);
  p.scalar_pitch = s.channel_pitch() * p.lanes;
  const bool holds_neighbours = has_vectors || p.lanes == 1;
  p.shares_groups = s.groups == 1 || (holds_neighbours && p.group_channels % kWidth == 0);
  return p;
}

}  // namespace rrconv::regions
