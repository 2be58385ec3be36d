// Turns the partial sums of a wave of blocks into kernel gradients.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kMaxFinishWarps = 16, kSplitsOfAWarp = 9, kLongRun = 4;

// Where row h of a lane's sums goes, from the first of a run of fragments on.
template <typename T>
struct WeightRow {
  int weight;  // in its set
  int out;     // in the group of the row's input channel; far outside if the row does not exist

  __device__ __forceinline__ WeightRow(const GradArgs& args, const WorkItem& item, int fragment,
                                       int h) {
    const Problem& p = args.p;
    const GradPlan& plan = args.plan;
    const GradShape shape = plan.shape;
    const int supergroup = item.first_supergroup + item.warp_supergroup;
    const int first_out =
        supergroup * plan.merge.dst + threadIdx.x % 4 * 2 +
        8 * ((item.slice * plan.n_warps + item.n_warp) * shape.n + fragment % shape.n);
    int chunk_tap = 2 * (item.m_warp * shape.m + fragment / shape.n) + GradFragment<T>::TapOctet(h);
    const int octet = item.part * plan.octets + plan.octets.DivMod(chunk_tap);
    const int tap = Chunk(plan.tiling, item.chunk).KernelTap(p, plan.tiling, chunk_tap);
    const int in_supergroup = 8 * octet + GradFragment<T>::Channel(h);
    const int in = supergroup * plan.merge.src + in_supergroup, group = in / p.in_per_group;
    const bool exists = tap >= 0 && in_supergroup < plan.merge.src && group < p.groups;
    weight = exists ? ((tap - group) * p.in_per_group + in) * p.out_channels() + first_out : 0;
    out = exists ? first_out - group * p.out_per_group : kNowhere;
  }
};

// A *team* of warps adds up a run of fragments of one warp of a work item, sharing out its splits.
// It keeps the sums whose input and output channels are in the same group.
template <typename T, int kRun>
__global__ void __launch_bounds__(32 * (kRun == 1 ? kMaxFinishWarps : kWarps))
    FinishKernel(const __grid_constant__ GradArgs args, int first_block, int team_warps) {
  __shared__ float4 shares[kRun == 1 ? 32 * kMaxFinishWarps : 1];
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  // A block has one team, or several of one warp.
  const int team = team_warps == 1 ? blockIdx.x * kWarps + threadIdx.x / 32 : blockIdx.x;
  const int thread = team_warps == 1 ? threadIdx.x % 32 : threadIdx.x;
  const int fragments = plan.shape.m * plan.shape.n, fragment = team / kWarps * kRun % fragments;
  const int block = team / kWarps * kRun / fragments * plan.splits, warp = team % kWarps;
  const WorkItem item(plan, first_block + block, warp);
  if (item.warp_supergroup >= plan.block_supergroups) return;

  float sums[kRun][4] = {};
  const auto add = [&](int f, float4 v) {
    sums[f][0] += v.x, sums[f][1] += v.y, sums[f][2] += v.z, sums[f][3] += v.w;
  };
  const float4* partials = args.partials + fragment * kThreads + 32 * warp + threadIdx.x % 32;
  constexpr int kAtOnce = kSplitsOfAWarp / kRun;
#pragma unroll 1
  for (int first = thread / 32; first < plan.splits; first += kAtOnce * team_warps) {
    float4 values[kAtOnce * kRun];
#pragma unroll
    for (int i = 0; i < kAtOnce * kRun; ++i) {
      const int split = first + i / kRun * team_warps;
      values[i] = split < plan.splits
                      ? partials[((block + split) * fragments + i % kRun) * kThreads]
                      : float4{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce * kRun; ++i) add(i % kRun, values[i]);
  }
  if (kRun == 1 && team_warps > 1) {
    shares[thread] = {sums[0][0], sums[0][1], sums[0][2], sums[0][3]};
    __syncthreads();
    if (thread >= 32) return;
    for (int i = thread + 32; i < blockDim.x; i += 32) add(0, shares[i]);
  }

  const WeightRow<T> rows[2] = {{args, item, fragment, 0}, {args, item, fragment, 1}};
  void* dkernel = args.b.dkernel;
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < 2 * kRun; ++i) {
    const WeightRow<T>& row = rows[i % 2];
    const int out = row.out + i / 2 * 8;
    const int64_t index = item.set * p.kernel_size() + row.weight + i / 2 * 8;
    const float* pair = sums[i / 2] + i % 2 * 2;
    if (p.out_per_group % 2 == 0) {
      if (!InRange(out, p.out_per_group)) continue;
      has_nan |= isnan(pair[0]) || isnan(pair[1]);
      p.wide_gradients ? Packed<float, 2>::Round(pair).Store(static_cast<float*>(dkernel) + index)
                       : Packed<T, 2>::Round(pair).Store(static_cast<T*>(dkernel) + index);
      continue;
    }
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if (!InRange(out + c, p.out_per_group)) continue;
      has_nan |= isnan(pair[c]);
      StoreGradient<T>(dkernel, index + c, pair[c], p.wide_gradients);
    }
  }
  if (has_nan) ReportNan(args.b);
}

}  // namespace

cudaError_t LaunchFinish(const GradArgs& args, int first_block, int blocks, cudaStream_t stream) {
  const GradPlan& plan = args.plan;
  const GradShape shape = plan.shape;
  const int fragments = blocks / plan.splits * shape.m * shape.n * kWarps;
  const int team_warps = Min(CeilDiv(plan.splits, kSplitsOfAWarp), kMaxFinishWarps);
  const int block_teams = team_warps == 1 ? kWarps : 1;
  // Runs save arithmetic on indices, so long as enough warps are left.
  const bool in_runs = team_warps == 1 && shape.n % kLongRun == 0 && fragments >= 1000 * kLongRun;
  return WithTunedType(args.p.type, [&](auto zero) {
    using T = decltype(zero);
    return Enqueue(in_runs ? FinishKernel<T, kLongRun> : FinishKernel<T, 1>,
                   fragments / (in_runs ? kLongRun : 1) / block_teams,
                   32 * team_warps * block_teams, 0, stream, args, first_block, team_warps);
  });
}

}  // namespace rrconv::gemm
