// The second kernel of a reduction, which merges each region's pieces and then its groups'
// channels.
#pragma once

#include "cuda/regions/channels.cuh"

namespace rrconv::regions {

// Threads that lie `stride` apart merge by halves, into the one whose `index` is 0.
template <typename Tallies>
__device__ void MergeAcrossBlock(Tallies& own, int index, int count, int stride, Tallies* shared) {
  for (int half = count / 2; half > 0; half /= 2) {
    if (half <= index && index < 2 * half) shared[threadIdx.x] = own;
    __syncthreads();
    if (index < half) own.Merge(shared[threadIdx.x + half * stride]);
  }
  if (count > 1) __syncthreads();
}

// A team takes N groups. Threads run along its channels, then along teams, and then along chunks.
template <typename Tally, typename A, int N>
__global__ void __launch_bounds__(kLargestTeam / N, N) Finish(const __grid_constant__ Plan p) {
  constexpr int kBatch = kWidth / N;
  using OfRegion = Counted<Tally, int, N>;
  using OfGroup = Counted<Tally, A, N>;  // which may have seen more values than an int counts
  __shared__ alignas(OfGroup) char shared[kLargestTeam / N * sizeof(OfGroup)];

  int own_chunk = threadIdx.x;
  const int own_channel = p.team_channels.DivMod(own_chunk);
  const unsigned team = blockIdx.x * p.block_teams + p.block_teams.DivMod(own_chunk);
  const bool has_work = team < p.Entry(p.rows, 0, p.region_teams);
  int row = has_work ? team : 0;
  const int first_group = p.region_teams.DivMod(row), region = p.row_regions.DivMod(row);
  const auto for_each_group = [&](int channel, auto f) {
    RR_UNROLL
    for (int i = 0, group = first_group; i < N; ++i, group += p.region_teams) {
      if (i == 0 || group < p.groups)
        f(i, Place{row, region, group, group * p.group_channels + channel});
    }
  };

  const int* sizes = static_cast<const int*>(p.scratch);
  sizes += p.Entry(row, region, p.region_sizes());
  const Range bounds = p.order ? Range{sizes[0], sizes[1]} : Range{0, p.positions};
  int first_chunk = bounds.begin, end_chunk = bounds.end + p.chunk - 1;
  p.chunk.DivMod(first_chunk), p.chunk.DivMod(end_chunk);
  const auto piece_size = [&](int chunk) {
    if (chunk >= end_chunk) return 0;
    if (p.order == nullptr) return sizes[chunk];
    return Min(bounds.end, (chunk + 1) * p.chunk) - Max(bounds.begin, chunk * p.chunk);
  };

  OfGroup groups;
  for (int channel = own_channel; channel - own_channel < p.group_channels;
       channel += p.team_channels) {
    const bool is_active = has_work && channel < p.group_channels;
    OfRegion whole;
    for (int chunk = first_chunk + own_chunk; is_active && chunk < end_chunk;) {
      OfRegion batch[kBatch];
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) batch[b].count = piece_size(chunk + b * p.team_chunks);
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b, chunk += p.team_chunks) {
        if (batch[b].count == 0) continue;
        const Tally* piece = p.Piece<Tally>(row, chunk, region);
        for_each_group(channel, [&](int i, Place at) { batch[b].of[i] = piece[at.channel]; });
      }
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) whole.Merge(batch[b]);
    }
    MergeAcrossBlock(whole, own_chunk, p.team_chunks, p.team_channels * p.block_teams,
                     reinterpret_cast<OfRegion*>(shared));
    if (!is_active || own_chunk > 0) continue;
    OfGroup parts = {{}, A(whole.count)};
    for_each_group(channel, [&](int i, Place at) {
      parts.of[i] = whole.of[i].template FinishChannel<A>(p, at, whole.count);
    });
    groups.Merge(parts);
  }
  if constexpr (Tally::kHasGroups) {
    const int index = own_chunk == 0 ? own_channel : int{p.team_channels};
    MergeAcrossBlock(groups, index, p.team_channels, 1, reinterpret_cast<OfGroup*>(shared));
    if (!has_work || index > 0) return;
    for_each_group(
        0, [&](int i, Place at) { groups.of[i].template FinishGroup<A>(p, at, groups.count); });
  }
}

template <typename Tally, typename A>
cudaError_t LaunchFinish(const Plan& p, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(p.Entry(p.rows, 0, p.region_teams), p.block_teams);
  return Enqueue(p.has_wide_teams ? Finish<Tally, A, kWidth> : Finish<Tally, A, 1>, blocks,
                 p.block_teams * p.team_channels * p.team_chunks, 0, stream, p);
}

}  // namespace rrconv::regions
