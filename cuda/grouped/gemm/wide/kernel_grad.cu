// Sums a kernel gradient over the tiles. The two consumer warpgroups share out the tap octets of
// a work item, and leave their sums as one warpgroup of the gemm family would.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/wide/grad_producer.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (1 + kConsumers) * kThreads;

// A warp waits at a product until the tensor cores take it, so it first starts to load the next
// one's left operand.
template <typename T, int kTapFragments, int kColumns>
__device__ __forceinline__ void Multiply(const GradArgs& args, const GradLayout& layout,
                                         const WorkItem& item, const WorkList& list) {
  constexpr GradShape kShape = {kTapFragments, kColumns / 8};
  constexpr int kM = kShape.m / kConsumers, kN = kShape.n;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  using Rows = StepRows<T>;
  constexpr bool kHalf = Rows::kHalf;
  const int first_m = (threadIdx.x / kThreads - 1) * kM;
  const int rows = list.listed ? layout.listed_rows : plan.rows;
  const int size = list.listed ? kThreads : t.tile_patches;
  const int tiles =
      (Max(list.busy - item.split * size, 0) + plan.splits * size - 1) / (plan.splits * size);
  // For the lane's tap octet of each product: its offset from a row's first slot, and its tap's
  // bit.
  int tap_octet_offsets[kM];
  uint32_t tap_octet_bits[kM];
#pragma unroll
  for (int m = 0; m < kM; ++m) {
    int tap = 2 * (item.m_warp * kShape.m + first_m + m) + GradFragment<T>::LoadedTapOctet();
    const int byte =
        (8 * plan.octets.DivMod(tap) + (kHalf ? 0 : GradFragment<T>::Channel(0))) * sizeof(T);
    const int offset = byte / kSlotBytes * layout.x_plane_bytes + byte % kSlotBytes;
    tap_octet_offsets[m] = tap >= t.chunk_taps ? 0
                           : list.listed       ? tap * rows * kSlotBytes + offset
                                               : t.tap_offsets[tap] + offset;
    tap_octet_bits[m] = tap < t.chunk_taps ? 1u << tap : 0;
    asm volatile("" : "+r"(tap_octet_bits[m]));  // or it is worked out again for each tile
  }

  float sums[kM][kN][4] = {};
  uint32_t a[kM][4];
  Pipeline stages(layout.stages);
  FenceAccumulators(sums);
#pragma unroll 1
  for (int left = tiles * (list.listed ? kThreads / rows : 1); left > 0; --left) {
    stages.AwaitFull();
    FenceAsyncProxy();
    const int stage = stages.buffer();
    uint64_t dy = kHalf ? NMajorDescriptor(stage + layout.dy, plan.rows * kSlotBytes)
                        : KMajorDescriptor(stage + layout.dy, kColumns);
    Rows own;
    int at[Rows::kOwn];
    own.Find(layout, stage, 0);
    own.Address(plan.x, stage + tap_octet_offsets[0], tap_octet_bits[0], at);
    Rows::Load(a[0], at);
#pragma unroll 1
    for (int first = 0; first < rows; first += Rows::kRows, dy += 16 * kPlaneVectors) {
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        const int next = (m + 1) % kM;
        own.Address(plan.x, stage + tap_octet_offsets[next], tap_octet_bits[next], at);
        if (next == kM - 1) own.Find(layout, stage, Min(first + Rows::kRows, rows - Rows::kRows));
        WgmmaWait<kM - 2>();
        Rows::Load(a[next], at);
        WgmmaFence();
        Wgmma<T, kHalf>(sums[m], a[m], dy);
        WgmmaCommit();
      }
    }
    WgmmaWait<0>();
    stages.Next(), stages.ReleasePrevious();
  }
  FenceAccumulators(sums);
  float4* partials =
      args.partials + (blockIdx.x * kShape.m + first_m) * kN * kThreads + threadIdx.x % kThreads;
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float* c = sums[i / kN][i % kN];
    partials[i * kThreads] = {c[0], c[1], c[2], c[3]};
  }
}

template <typename T, int kTapFragments, int kColumns>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    SumKernel(const __grid_constant__ GradArgs args, const __grid_constant__ GradLayout layout,
              const __grid_constant__ Boxes boxes, const __grid_constant__ GradMaps maps,
              int first_block) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x == kThreads) PrefetchTensorMap(&maps.x.map), PrefetchTensorMap(&maps.dy.map);
    const Tiling& t = args.plan.tiling;
    const WorkItem item(args.plan, first_block + blockIdx.x, threadIdx.x / 32 % kWarps);
    const WorkList list(args.masks, t, item.set);
    if (threadIdx.x < kThreads) ClearZeros();
    if (threadIdx.x == 0) {
      for (int i = 0; i < layout.stages.count; ++i) {
        InitBarrier(SharedAddress(layout.landings + i * kBarrierBytes), 1);
      }
      Pipeline::Start(layout.stages, {list.listed ? Pipeline::kAfterCopies : 32});
    }
    if (const int row = threadIdx.x; row < kThreads) {
      const RelativeCoord entry = Shared<RelativeCoord>(layout.row_coords)[row] =
          Row(t, row).Coord(t);
      Shared<int>(layout.offsets)[row] = list.listed ? row * kSlotBytes : entry.offset;
    }
    __syncthreads();
    constexpr bool kIsLargest = kTapFragments * kColumns > 640;
    if (Warpgroup() == 0) {
      ReleaseRegistersAbove<kIsLargest ? 40 : 88>();
      const TileLoader<T, kColumns> loader(args, layout, item, list);
      list.listed ? loader.LoadListedRows() : loader.LoadPatches(boxes, maps);
    } else {
      ClaimRegistersUpTo<kIsLargest ? 232 : 208>();
      Multiply<T, kTapFragments, kColumns>(args, layout, item, list);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGrad(const GradArgs& args, const WideGrad& plan, cudaStream_t stream) {
  const Problem& p = args.p;
  GradMaps maps;
  RR_RETURN_IF_ERROR(MapSource(p, args.g.src, plan.x.pixel_bytes, plan.tiling, plan.boxes, maps.x));
  RR_RETURN_IF_ERROR(MapDestination(p, args.g.dst, plan.dy.pixel_bytes, plan.tiling, maps.dy));
  const auto of_type = [m = plan.shape.m](auto zero) {
    using T = decltype(zero);
    return m == 10 ? SumKernel<T, 10, 64> : m == 6 ? SumKernel<T, 6, 128> : SumKernel<T, 4, 128>;
  };
  const auto kernel = args.p.type == ValueType::kF32   ? SumKernel<float, 10, 64>
                      : args.p.type == ValueType::kF16 ? of_type(__half{})
                                                       : of_type(__nv_bfloat16{});
  return LaunchWaves(args, stream, [&](const GradArgs& wave, int first_block, int blocks) {
    return Enqueue(kernel, blocks, kBlockThreads, plan.layout.size, stream, wave, plan.layout,
                   plan.boxes, maps, first_block);
  });
}

}  // namespace rrconv::wide
