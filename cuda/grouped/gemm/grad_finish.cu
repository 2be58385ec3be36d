// Turns the partial sums of a wave of blocks into kernel gradients.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/element.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kMaxFinishWarps = 16;

// A *team* of warps adds up one fragment of one warp of a work item, sharing out its splits. It
// keeps the sums whose input and output channels are in the same group. A NaN is computed again,
// without the products that do not count.
template <typename T>
__global__ void __launch_bounds__(32 * kMaxFinishWarps)
    FinishKernel(const __grid_constant__ GradArgs args, int first_block, int team_warps) {
  __shared__ float4 shares[32 * kMaxFinishWarps];
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  const GradShape shape = plan.shape;
  // A block has one team, or several of one warp.
  const int team = team_warps == 1 ? blockIdx.x * kWarps + threadIdx.x / 32 : blockIdx.x;
  const int thread = team_warps == 1 ? threadIdx.x % 32 : threadIdx.x;
  const int fragments = shape.m * shape.n, fragment = team / kWarps % fragments;
  const int block = team / kWarps / fragments * plan.splits, warp = team % kWarps;
  const WorkItem item(plan, first_block + block, warp);
  if (item.warp_supergroup >= plan.block_supergroups) return;

  float sums[4] = {};
  const auto add = [&](float4 v) {
    sums[0] += v.x, sums[1] += v.y, sums[2] += v.z, sums[3] += v.w;
  };
  const float4* partials = args.partials + fragment * kThreads + 32 * warp + threadIdx.x % 32;
#pragma unroll 8
  for (int split = thread / 32; split < plan.splits; split += team_warps) {
    add(partials[(block + split) * fragments * kThreads]);
  }
  if (team_warps > 1) {
    shares[thread] = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (thread >= 32) return;
    for (int i = thread + 32; i < blockDim.x; i += 32) add(shares[i]);
  }

  const int supergroup = item.first_supergroup + item.warp_supergroup;
  const int first_out =
      supergroup * plan.merge.dst + threadIdx.x % 4 * 2 +
      8 * ((item.slice * plan.n_warps + item.n_warp) * shape.n + fragment % shape.n);
#pragma unroll 1
  for (int h = 0; h < 2; ++h) {
    int chunk_tap = 2 * (item.m_warp * shape.m + fragment / shape.n) + GradFragment<T>::TapOctet(h);
    const int octet = item.part * plan.octets + plan.octets.DivMod(chunk_tap);
    const int tap = Chunk(plan.tiling, item.chunk).KernelTap(p, plan.tiling, chunk_tap);
    const int in_supergroup = 8 * octet + GradFragment<T>::Channel(h);
    const int in = supergroup * plan.merge.src + in_supergroup, group = in / p.in_per_group;
    if (tap < 0 || in_supergroup >= plan.merge.src || group >= p.groups) continue;
#pragma unroll 1
    for (int e = 0; e < 2; ++e) {
      if (!InRange(first_out + e - group * p.out_per_group, p.out_per_group)) continue;
      const int weight = ((tap - group) * p.in_per_group + in) * p.out_channels() + first_out + e;
      float sum = h ? (e ? sums[3] : sums[2]) : (e ? sums[1] : sums[0]);
      if (isnan(sum)) {
        sum = WeightGradient<T>(p, args.b, args.g, item.set, weight, 0, p.images * p.out_pixels());
      }
      StoreGradient<T>(args.b.dkernel, item.set * p.kernel_size() + weight, sum, p.wide_gradients);
    }
  }
}

}  // namespace

cudaError_t LaunchFinish(const GradArgs& args, int first_block, int blocks, cudaStream_t stream) {
  const GradPlan& plan = args.plan;
  const GradShape shape = plan.shape;
  const int teams = blocks / plan.splits * shape.m * shape.n * kWarps;
  const int team_warps = Min(CeilDiv(plan.splits, 9), kMaxFinishWarps);
  const int block_teams = team_warps == 1 ? kWarps : 1;
  return WithTunedType(args.p.type, [&](auto zero) {
    return Enqueue(FinishKernel<decltype(zero)>, teams / block_teams, 32 * team_warps * block_teams,
                   0, stream, args, first_block, team_warps);
  });
}

}  // namespace rrconv::gemm
