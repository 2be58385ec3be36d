// Deals the jobs of the toeplitz family's tiles into passes, once for all channels.
#include "cuda/depthwise/mma/toeplitz/tile.cuh"

namespace rrconv::toeplitz {
namespace {

struct Tables {
  int src_labels[kSourceSteps * kThreads], dst_labels[kResultSteps * kThreads];
  uint32_t leaders[kRows];  // for each segment, the first token of each job
};

// Whether a destination token is in any job. The pad label adds nothing to a kernel gradient.
__device__ __forceinline__ bool HasJob(const Plan& plan, const Tile& tile, int token, int label) {
  return token < Min(plan.dst.tokens(), plan.g.dst.width - tile.first) &&
         !(plan.kernel_grad() && IsPad(plan.p, label));
}

__device__ __forceinline__ void FillTables(const Plan& plan, int set, const Tile& tile,
                                           Tables& tables) {
  const auto load = [&](const Side& side, int token) {
    const int* row = static_cast<const int*>(side.labels) + side.first_label(set, tile.image);
    return plan.p.labelled() && InRange(token, side.width) ? __ldg(row + token) : 0;
  };
#pragma unroll
  for (int i = 0; i < kSourceSteps; ++i) {
    const int token = i * kThreads + threadIdx.x;
    tables.src_labels[token] = load(plan.g.src, tile.first_source + token);
  }
#pragma unroll
  for (int i = 0; i < kResultSteps; ++i) {
    const int token = i * kThreads + threadIdx.x;
    tables.dst_labels[token] = load(plan.g.dst, tile.first + token);
  }
#pragma unroll
  for (int i = 0; i < kResultSteps; ++i) {
    const int token = i * kThreads + threadIdx.x, lane = threadIdx.x % 32,
              label = tables.dst_labels[token];
    const bool leads = __ffs(__match_any_sync(kAllLanes, label)) - 1 == lane;
    const uint32_t leaders = __ballot_sync(kAllLanes, leads && HasJob(plan, tile, token, label));
    if (lane == 0) tables.leaders[token / kSegmentTokens] = leaders;
  }
}

// Writes pass `number` of the tile, whose jobs are in the order of their segments, and returns how
// many jobs the tile has.
__device__ __forceinline__ int DealPass(const Plan& plan, const Tile& tile, const Tables& tables,
                                        int number, Pass& pass) {
  const int lane = threadIdx.x % 32, r = threadIdx.x / 32;
  // Each half of the warp finds one job.
  const uint32_t leaders = tables.leaders[lane % kRows];
  int end = __popc(leaders);
#pragma unroll
  for (int step = 1; step < kRows; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, end, step, kRows);
    if (lane % kRows >= step) end += earlier;
  }
  const int from_last = end - 1 - (number * kRows + r + lane / kRows * 8);
  const bool holds = InRange(from_last, __popc(leaders));
  uint32_t earlier_leaders = leaders;
  for (int i = 0; holds && i < from_last; ++i)
    earlier_leaders ^= 1u << (31 - __clz(earlier_leaders));
  const int leader = lane % kRows * kSegmentTokens + 31 - __clz(earlier_leaders);
  const uint32_t holders = __ballot_sync(kAllLanes, holds);

  const int token = lane % kQuads * 4 + lane / kQuads;  // whose bit this lane gives to a ballot
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const uint32_t holder = holders & 0xffffu << kRows * h;
    const int first = holder != 0 ? __shfl_sync(kAllLanes, leader, __ffs(holder) - 1) : 0;
    const int label = tables.dst_labels[first],
              at = first / kSegmentTokens * kSegmentTokens + token;
    const bool is_live = holder != 0 && !IsPad(plan.p, label);
    const auto write = [&](uint8_t (&bytes)[4][8][2], bool bit) {
      const uint32_t bits = __ballot_sync(kAllLanes, bit);
      if (lane < 4) bytes[lane][r][h] = bits >> 8 * lane;
    };
    write(pass.results,
          holder != 0 && tables.dst_labels[at] == label && HasJob(plan, tile, at, label));
#pragma unroll 1
    for (int s = 0; s <= plan.reach; ++s)
      write(pass.sources[s], is_live && tables.src_labels[at + s * kSegmentTokens] == label);
    if (lane == 0) pass.segments[r][h] = first / kSegmentTokens, pass.is_live[r][h] = is_live;
  }
  return __shfl_sync(kAllLanes, end, kRows - 1);
}

// Blocks are numbered (set, part), and then by the tile.
__global__ void __launch_bounds__(kThreads) DealKernel(const __grid_constant__ Plan plan) {
  __shared__ Tables tables;
  __shared__ Pass pass;
  int set = blockIdx.x / plan.tiles_per_set;
  const int index = blockIdx.x % plan.tiles_per_set, part = plan.parts.DivMod(set);
  const Tile tile(plan, part, index);
  constexpr int kWords = sizeof(Pass) / sizeof(int);
  int* words = reinterpret_cast<int*>(&pass);
  if (threadIdx.x < kWords) words[threadIdx.x] = 0;
  FillTables(plan, set, tile, tables);
#pragma unroll 1
  for (int number = 0, jobs = 1; number * kRows < jobs; ++number) {
    __syncthreads();
    jobs = DealPass(plan, tile, tables, number, pass);
    if (threadIdx.x == 0) pass.jobs = jobs;
    __syncthreads();
    if (threadIdx.x < kWords)
      reinterpret_cast<int*>(Passes(plan, set, part, index) + number)[threadIdx.x] =
          words[threadIdx.x];
  }
}

}  // namespace

cudaError_t LaunchDeal(const Plan& plan, cudaStream_t stream) {
  return Enqueue(DealKernel, plan.tiles(), kThreads, 0, stream, plan);
}

}  // namespace rrconv::toeplitz
