// Sums a kernel gradient over the tiles. The two consumer warpgroups share out the tap octets of
// a work item, and leave their sums as one warpgroup of the gemm family would.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (1 + kConsumers) * kThreads;

// The patches of the work item's set that have work to do.
__device__ __forceinline__ int BusyPatches(const GradArgs& args, const WorkItem& item) {
  return args.p.has_pad_label ? __ldg(args.masks.busy + item.set) : args.plan.tiling.set_patches;
}

__device__ __forceinline__ void LoadTiles(const GradArgs& args, const GradLayout& layout,
                                          const WorkItem& item) {
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const int* order =
      p.has_pad_label ? args.masks.order + int64_t{item.set} * t.set_patches : nullptr;
  const uint32_t* bits =
      args.masks.bits + (int64_t{item.set} * t.chunks + item.chunk) * t.set_rows();
  const char* x =
      static_cast<const char*>(args.b.x) + args.g.src.first_value(item.set, 0) * plan.x.pixel_bytes;
  const char* dy = static_cast<const char*>(args.b.dy) +
                   args.g.dst.first_value(item.set, 0) * plan.dy.pixel_bytes;
  const int x_begin =
      item.first_supergroup * plan.x.supergroup_bytes + item.part * plan.octets * kVectorBytes;
  const int x_end = min(x_begin + plan.octets * kVectorBytes,
                        (item.first_supergroup + 1) * plan.x.supergroup_bytes);
  const int dy_begin =
      item.first_supergroup * plan.dy.supergroup_bytes + item.slice * 2 * plan.dy.pitch;
  const int dy_end = (item.first_supergroup + 1) * plan.dy.supergroup_bytes;
  const Grid x_grid = Grid::Source(t, Chunk(t, item.chunk), p.steps.x.per_image);
  Patch* patches = Shared<Patch>(layout.patches);
  PixelRef *slots = Shared<PixelRef>(layout.slots), *rows = Shared<PixelRef>(layout.rows);
  const int busy = BusyPatches(args, item), row = threadIdx.x;

  Pipeline stages(layout.stages);
#pragma unroll 1
  for (int first = item.split * t.tile_patches; first < busy;
       first += plan.splits * t.tile_patches) {
    if (threadIdx.x < t.tile_patches)
      patches[threadIdx.x] = FindPatch(t, order, first + threadIdx.x, busy);
    SyncProducers();
    int pixel = -1;
    uint32_t word = ~0u;
    if (row < plan.rows) {
      const RelativeCoord entry = Shared<RelativeCoord>(layout.row_coords)[row];
      const Patch& patch = patches[entry.patch];
      pixel = Grid::Destination(t, p.steps.dy.per_image).Pixel(patch.dst, entry.at);
      if (pixel < 0) {
        word = 0;
      } else if (p.labelled()) {
        word = __ldg(bits + int64_t{patch.number - static_cast<int>(entry.patch)} * t.patch_rows +
                     row);
      }
    }
    CoordLoader<1>(Shared<RelativeCoord>(layout.slot_coords), t.slots())
        .Find(slots, patches, &Patch::src, x_grid);
    // Cotangents under the pad label are never read.
    if (row < plan.rows) rows[row] = {word & kLiveBit ? pixel : -1, row * plan.dy.pitch};
    SyncProducers();

    stages.AwaitEmpty();
#pragma unroll 1
    for (int plane = 0; plane < layout.x_planes; plane += 2) {
      const int begin = x_begin + plane * plan.x.pitch;
      const int target = stages.buffer() + plane * layout.x_plane_bytes;
      if (plane + 1 < layout.x_planes) {
        LoadPlanes<2>(plan.x, x, begin, x_end, slots, t.slots(), target, layout.x_plane_bytes);
      } else {
        LoadPlanes<1>(plan.x, x, begin, x_end, slots, t.slots(), target);
      }
    }
    LoadPlanes<2>(plan.dy, dy, dy_begin, dy_end, rows, plan.rows, stages.buffer() + layout.dy,
                  plan.rows * plan.dy.pitch);
    if (row < plan.rows) Shared<uint32_t>(stages.buffer() + layout.bits)[row] = word;
    stages.Filled();
    stages.Next();
  }
  AwaitCopies();
}

// Each product is a group of its own, so that one left operand is loaded while two are multiplied.
template <typename T>
__device__ __forceinline__ void Multiply(const GradArgs& args, const GradLayout& layout,
                                         const WorkItem& item) {
  constexpr int kM = kGradShape.m / kConsumers, kN = kGradShape.n;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const int lane = threadIdx.x % 32, first_m = (threadIdx.x / kThreads - 1) * kM;
  // For the lane's tap octet of each product: its offset from a row's first slot, and its tap's
  // bit.
  int tap_octet_offsets[kM];
  uint32_t tap_octet_bits[kM];
#pragma unroll
  for (int m = 0; m < kM; ++m) {
    int tap = 2 * (item.m_warp * kGradShape.m + first_m + m) + lane / 8 % 2;
    const int octet = plan.octets.DivMod(tap);
    const int offset =
        octet / kPlaneVectors * layout.x_plane_bytes + octet % kPlaneVectors * kVectorBytes;
    tap_octet_offsets[m] = tap < t.chunk_taps ? t.tap_offsets[tap] + offset : 0;
    tap_octet_bits[m] = tap < t.chunk_taps ? 1u << tap : 0;
  }

  float sums[kM][kN][4] = {};
  uint32_t a[kM][4];
  Pipeline stages(layout.stages);
  FenceAccumulators(sums);
#pragma unroll 1
  for (int left = BusyPatches(args, item) - item.split * t.tile_patches; left > 0;
       left -= plan.splits * t.tile_patches) {
    stages.AwaitFull();
    FenceAsyncProxy();
    uint64_t dy = NMajorDescriptor(stages.buffer() + layout.dy, plan.rows * plan.dy.pitch);
#pragma unroll 1
    for (int first = 0; first < plan.rows; first += 16, dy += 16 * kPlaneVectors) {
      const int row = first + lane % 8 + lane / 16 * 8;
      const int slot = stages.buffer() + Shared<int>(layout.offsets)[row];
      const uint32_t bits = Shared<uint32_t>(stages.buffer() + layout.bits)[row];
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        const int at =
            OrZeros(plan.x.Swizzled(slot + tap_octet_offsets[m]), bits & tap_octet_bits[m]);
        WgmmaWait<kM - 1>();
        LoadMatrices<4, true>(a[m], at);
        WgmmaFence();
        Wgmma<T, true>(sums[m], a[m], dy);
        WgmmaCommit();
      }
    }
    WgmmaWait<0>();
    stages.Release();
    stages.Next();
  }
  FenceAccumulators(sums);
  float4* partials = args.partials + (blockIdx.x * kGradShape.m + first_m) * kN * kThreads +
                     threadIdx.x % kThreads;
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float* c = sums[i / kN][i % kN];
    partials[i * kThreads] = {c[0], c[1], c[2], c[3]};
  }
}

template <typename T>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    SumKernel(const __grid_constant__ GradArgs args, const __grid_constant__ GradLayout layout,
              int first_block) {
  if constexpr (kHasWgmma) {
    const Tiling& t = args.plan.tiling;
    const WorkItem item(args.plan, first_block + blockIdx.x, threadIdx.x / 32 % kWarps);
    if (threadIdx.x < kThreads) ClearZeros();
    if (threadIdx.x == 0) Pipeline::Start(layout.stages, Pipeline::kByThreads);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < t.slots(); slot += kBlockThreads) {
      Shared<RelativeCoord>(layout.slot_coords)[slot] = SlotCoord(t, slot);
    }
    if (const int row = threadIdx.x; row < args.plan.rows) {
      const RelativeCoord entry = Shared<RelativeCoord>(layout.row_coords)[row] =
          Row(t, row).Coord(t);
      Shared<int>(layout.offsets)[row] = entry.offset;
    }
    __syncthreads();
    if (Warpgroup() == 0) {
      ReleaseRegistersAbove<40>();
      LoadTiles(args, layout, item);
    } else {
      ClaimRegistersUpTo<232>();
      Multiply<T>(args, layout, item);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGrad(const GradArgs& args, const GradLayout& layout, cudaStream_t stream) {
  const auto kernel = args.p.type == ValueType::kF16 ? SumKernel<__half> : SumKernel<__nv_bfloat16>;
  RR_RETURN_IF_ERROR(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  return LaunchWaves(args, stream, [&](int first_block, int blocks) {
    return Enqueue(kernel, blocks, kBlockThreads, layout.size, stream, args, layout, first_block);
  });
}

}  // namespace rrconv::wide
