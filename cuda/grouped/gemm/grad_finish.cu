// Turns the partial sums of a wave of blocks into kernel gradients.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::gemm {
namespace {

constexpr int kMaxFinishWarps = 16, kSplitsOfAWarp = 9, kLongRun = 4;

// Where row h of a lane's sums goes, from this column of the fragment on.
template <typename T>
struct WeightRow {
  int weight;  // in its set
  int out;     // in the group of the row's input channel; far outside if the row does not exist

  __device__ __forceinline__ WeightRow(const GradArgs& args, const WorkItem& item, int fragment,
                                       int column, int h) {
    const Problem& p = args.p;
    const GradPlan& plan = args.plan;
    const GradShape shape = plan.shape;
    const int supergroup = item.first_supergroup + item.warp_supergroup;
    const int first_out =
        supergroup * plan.merge.dst + column +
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

template <typename T, int N>
__device__ __forceinline__ void StoreVectors(const float (&values)[N], T* address) {
  constexpr int kWidth = Min(N, kVectorBytes / sizeof(T));
#pragma unroll
  for (int i = 0; i < N; i += kWidth) Packed<T, kWidth>::Round(values + i).Store(address + i);
}

// A *team* of warps adds up a run of fragments of one warp of a work item, sharing out its splits.
// It keeps the sums whose input and output channels are in the same group. In a long run each lane
// of a quad takes one fragment's whole rows, which it stores as vectors.
template <typename T, int kRun>
__global__ void __launch_bounds__(32 * (kRun == 1 ? kMaxFinishWarps : kWarps))
    FinishKernel(const __grid_constant__ GradArgs args, int first_block, int team_warps) {
  __shared__ float4 shares[kRun == 1 ? 32 * kMaxFinishWarps : 1];
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  // A block has one team, or several of one warp.
  const int team = team_warps == 1 ? blockIdx.x * kWarps + threadIdx.x / 32 : blockIdx.x;
  const int thread = team_warps == 1 ? threadIdx.x % 32 : threadIdx.x;
  const int fragments = plan.shape.m * plan.shape.n, lane = threadIdx.x % 32;
  const int fragment = team / kWarps * kRun % fragments + lane % kRun;
  const int block = team / kWarps * kRun / fragments * plan.splits, warp = team % kWarps;
  const WorkItem item(plan, first_block + block, warp);
  if (item.warp_supergroup >= plan.block_supergroups) return;

  float sums[kRun][4] = {};
  const auto add = [&](int f, float4 v) {
    sums[f][0] += v.x, sums[f][1] += v.y, sums[f][2] += v.z, sums[f][3] += v.w;
  };
  const float4* partials = args.partials + fragment * kThreads + 32 * warp + lane / kRun * kRun;
  constexpr int kAtOnce = kSplitsOfAWarp / kRun;
#pragma unroll 1
  for (int first = thread / 32; first < plan.splits; first += kAtOnce * team_warps) {
    float4 values[kAtOnce * kRun];
#pragma unroll
    for (int i = 0; i < kAtOnce * kRun; ++i) {
      const int split = first + i / kRun * team_warps;
      values[i] = split < plan.splits
                      ? __ldg(partials + (block + split) * fragments * kThreads + i % kRun)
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

  void* dkernel = args.b.dkernel;
  bool has_nan = false;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const WeightRow<T> row(args, item, fragment, kRun == 1 ? lane % 4 * 2 : 0, h);
    const int64_t index = item.set * p.kernel_size() + row.weight;
    float values[2 * kRun];
#pragma unroll
    for (int c = 0; c < 2 * kRun; ++c) {
      values[c] = sums[c / 2][2 * h + c % 2];
      has_nan |= InRange(row.out + c, p.out_per_group) && isnan(values[c]);
    }
    if (kRun == 1 && p.out_per_group % 2 != 0) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        if (InRange(row.out + c, p.out_per_group))
          StoreGradient<T>(dkernel, index + c, values[c], p.wide_gradients);
      }
    } else if (InRange(row.out, p.out_per_group)) {
      p.wide_gradients ? StoreVectors(values, static_cast<float*>(dkernel) + index)
                       : StoreVectors(values, static_cast<T*>(dkernel) + index);
    }
  }
  if (has_nan) ReportNan(args.b);
}

}  // namespace

cudaError_t LaunchFinish(const GradArgs& args, int first_block, int blocks, cudaStream_t stream) {
  const GradPlan& plan = args.plan;
  const GradShape shape = plan.shape;
  const int fragments = blocks / plan.splits * shape.m * shape.n * kWarps;
  // Runs pay so long as enough warps are left.
  const bool in_runs = shape.n % kLongRun == 0 && args.p.out_per_group % (2 * kLongRun) == 0 &&
                       fragments >= 1000 * kLongRun;
  const int team_warps = in_runs ? 1 : Min(CeilDiv(plan.splits, kSplitsOfAWarp), kMaxFinishWarps);
  const int block_teams = team_warps == 1 ? kWarps : 1;
  return WithTunedType(args.p.type, [&](auto zero) {
    using T = decltype(zero);
    return Enqueue(in_runs ? FinishKernel<T, kLongRun> : FinishKernel<T, 1>,
                   fragments / (in_runs ? kLongRun : 1) / block_teams,
                   32 * team_warps * block_teams, 0, stream, args, first_block, team_warps);
  });
}

}  // namespace rrconv::gemm
