// The second kernel of a reduction, which merges each region's pieces and then its groups' channels.
#pragma once

#include "cuda/regions/channels.cuh"

namespace rrconv::regions {

constexpr int kLargestTeam = 1024;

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

// Threads run along a team's channels, then along teams, and then along chunks.
template <typename Tally, typename A>
__global__ void __launch_bounds__(kLargestTeam) Finish(const __grid_constant__ Plan p) {
  constexpr int kBatch = 4;
  using OfRegion = Counted<Tally, int>;
  using OfGroup = Counted<Tally, A>;  // which may have seen more values than an int counts
  __shared__ alignas(OfGroup) char shared[kLargestTeam * sizeof(OfGroup)];

  const int stride = blockDim.x / p.team_chunks, teams = stride / p.team_channels;
  const int own_channel = threadIdx.x & (p.team_channels - 1), own_chunk = threadIdx.x / stride;
  const unsigned team = blockIdx.x * teams + (threadIdx.x & (stride - 1)) / p.team_channels;
  const bool has_work = team < p.Entry(p.rows, 0, p.groups);
  Place at = {has_work ? int(team) : 0};
  at.group = p.by_groups.DivMod(at.row), at.region = p.by_regions.DivMod(at.row);

  const int* sizes = static_cast<const int*>(p.scratch);
  sizes += p.Entry(at.row, at.region, p.order ? 2 : int{p.chunks});
  const Range bounds = p.order ? Range{sizes[0], sizes[1]} : Range{0, p.positions};
  const int first_chunk = bounds.begin / p.chunk, end_chunk = (bounds.end + p.chunk - 1) / p.chunk;
  const auto piece_size = [&](int chunk) {
    if (chunk >= end_chunk) return 0;
    if (p.order == nullptr) return sizes[chunk];
    return Min(bounds.end, (chunk + 1) * p.chunk) - Max(bounds.begin, chunk * p.chunk);
  };
  const auto* pieces = reinterpret_cast<Tally*>(static_cast<char*>(p.scratch) + p.pieces_offset);

  OfGroup group;
  for (int first = 0; first < p.group_channels; first += p.team_channels) {
    const bool is_active = has_work && first + own_channel < p.group_channels;
    at.channel = at.group * p.group_channels + first + own_channel;
    OfRegion whole;
    for (int chunk = first_chunk + own_chunk; is_active && chunk < end_chunk;) {
      OfRegion batch[kBatch];
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) batch[b].count = piece_size(chunk + b * p.team_chunks);
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b, chunk += p.team_chunks) {
        if (batch[b].count) batch[b].of[0] = pieces[p.Piece(at.row, chunk, at.region) + at.channel];
      }
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) whole.Merge(batch[b]);
    }
    MergeAcrossBlock(whole, own_chunk, p.team_chunks, stride, reinterpret_cast<OfRegion*>(shared));
    if (is_active && own_chunk == 0) {
      group.Merge({{whole.of[0].template FinishChannel<A>(p, at, whole.count)}, A(whole.count)});
    }
  }
  const int index = own_chunk == 0 ? own_channel : p.team_channels;
  MergeAcrossBlock(group, index, p.team_channels, 1, reinterpret_cast<OfGroup*>(shared));
  if (has_work && index == 0) group.of[0].template FinishGroup<A>(p, at, group.count);
}

template <typename Tally, typename A>
cudaError_t LaunchFinish(const Plan& p, cudaStream_t stream) {
  const int team = p.team_channels * p.team_chunks, threads = Max(team, kThreads);
  const int64_t blocks = CeilDiv(p.Entry(p.rows, 0, p.groups), threads / team);
  return Enqueue(Finish<Tally, A>, blocks, threads, 0, stream, p);
}

}  // namespace rrconv::regions
