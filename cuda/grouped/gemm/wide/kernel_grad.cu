// Sums a kernel gradient over the tiles. The two consumer warpgroups share out the tap octets of
// a work item, and leave their sums as one warpgroup of the gemm family would.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (1 + kConsumers) * kThreads;

// The producer warpgroup. It takes every `splits`-th tile, or run of kThreads listed rows.
template <int kColumns>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const GradArgs& args, const GradLayout& layout,
                                        const WorkItem& item)
      : args_(args), layout_(layout), item_(item), stages_(layout.stages) {}

  __device__ __forceinline__ void Run(const WorkList& list) {
    const GradPlan& plan = args_.plan;
    // A loop for each kind keeps the others' constants out of its few registers.
    const auto for_each = [&](int size, auto load) {
#pragma unroll 1
      for (int first = item_.split * size; first < list.busy; first += plan.splits * size)
        load(first);
    };
    if (plan.tiling.flat) {
      for_each(1, [&](int first) { LoadLine(first); });
    } else if (list.listed) {
      for_each(kThreads, [&](int first) { LoadListedRows(list, first); });
    } else {
      for_each(plan.tiling.tile_patches, [&](int first) { LoadPatches(list, first); });
    }
    AwaitCopies();
  }

 private:
  __device__ __forceinline__ const uint32_t* Bits() const {
    const Tiling& t = args_.plan.tiling;
    return args_.masks.bits + (int64_t{item_.set} * t.chunks + item_.chunk) * t.set_rows();
  }
  __device__ __forceinline__ Grid SourceGrid() const {
    const Tiling& t = args_.plan.tiling;
    return Grid::Source(t, Chunk(t, item_.chunk), args_.p.steps.x.per_image);
  }

  // Starts to fill the next stage, and returns the offset of the calling thread's row's bits in it.
  template <typename Sources, typename Rows>
  __device__ __forceinline__ int StartCopies(Sources sources, int slots, Rows rows,
                                             int row_count) const {
    const GradPlan& plan = args_.plan;
    const char* x = static_cast<const char*>(args_.b.x) +
                    args_.g.src.first_value(item_.set, 0) * plan.x.pixel_bytes;
    const char* dy = static_cast<const char*>(args_.b.dy) +
                     args_.g.dst.first_value(item_.set, 0) * plan.dy.pixel_bytes;
    const int supergroup = item_.first_supergroup, part_bytes = plan.octets * kVectorBytes;
    const int x_begin = supergroup * plan.x.supergroup_bytes + item_.part * part_bytes;
    const int x_end = min(x_begin + part_bytes, (supergroup + 1) * plan.x.supergroup_bytes);
    const int dy_begin = supergroup * plan.dy.supergroup_bytes + item_.slice * kColumns * 2;
    stages_.AwaitEmpty();
#pragma unroll 1
    for (int plane = 0; plane < layout_.x_planes; plane += 2) {
      const int begin = x_begin + plane * kSlotBytes;
      const int target = stages_.buffer() + plane * layout_.x_plane_bytes;
      if (plane + 1 < layout_.x_planes) {
        LoadPlanes<2>(plan.x, x, begin, x_end, sources, slots, target, layout_.x_plane_bytes);
      } else {
        LoadPlanes<1>(plan.x, x, begin, x_end, sources, slots, target);
      }
    }
    LoadPlanes<kColumns / 64>(plan.dy, dy, dy_begin, (supergroup + 1) * plan.dy.supergroup_bytes,
                              rows, row_count, stages_.buffer() + layout_.dy,
                              plan.rows * kSlotBytes);
    return stages_.buffer() + layout_.bits + threadIdx.x * sizeof(uint32_t);
  }

  __device__ __forceinline__ void HandOver() {
    stages_.Filled();
    stages_.Next();
  }

  __device__ __forceinline__ void LoadLine(int patch) {
    const GradPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const AxisMap& line = t.axes[2].map;
    const int pixel = patch * t.patch_rows, row = threadIdx.x;
    const Line sources = {pixel + line.origin + SourceGrid().shift[2], line.count};
    const int bits = StartCopies(sources, t.slots(), Line{pixel, line.count}, plan.rows);
    CopyAsync<4>(bits, Bits() + pixel + row, row < t.patch_rows, row < plan.rows);
    HandOver();
  }

  __device__ __forceinline__ void LoadPatches(const WorkList& list, int first) {
    const Problem& p = args_.p;
    const GradPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    Patch* patches = Shared<Patch>(layout_.patches);
    PixelRef *slots = Shared<PixelRef>(layout_.slots), *rows = Shared<PixelRef>(layout_.rows);
    const int row = threadIdx.x;
    if (row < t.tile_patches) patches[row] = FindPatch(t, list.order, first + row, list.busy);
    SyncProducers();
    int pixel = -1;
    uint32_t word = ~0u;
    if (row < plan.rows) {
      const RelativeCoord entry = Shared<RelativeCoord>(layout_.row_coords)[row];
      const Patch& patch = patches[entry.patch];
      pixel = Grid::Destination(t, p.steps.dy.per_image).Pixel(patch.dst, entry.at);
      if (pixel < 0) {
        word = 0;
      } else if (p.labelled()) {
        word = __ldg(Bits() + int64_t{patch.number - static_cast<int>(entry.patch)} * t.patch_rows +
                     row);
      }
    }
    CoordLoader<1>(Shared<RelativeCoord>(layout_.slot_coords), t.slots())
        .Find(slots, patches, &Patch::src, SourceGrid());
    // Cotangents under the pad label are never read.
    if (row < plan.rows) rows[row] = {word & kLiveBit ? pixel : -1, row * kSlotBytes};
    SyncProducers();
    const int bits = StartCopies(FromTable(slots), t.slots(), FromTable(rows), plan.rows);
    if (row < plan.rows) *Shared<uint32_t>(bits) = word;
    HandOver();
  }

  // A stage's slots are numbered (tap, row).
  __device__ __forceinline__ void LoadListedRows(const WorkList& list, int first) {
    const Tiling& t = args_.plan.tiling;
    RowSource* sources = Shared<RowSource>(layout_.slots);
    int* pixels = Shared<int>(layout_.rows);
    const ListedRow row(t, list, first + threadIdx.x, list.busy);
    const int pixel = row.Pixel(t, args_.p.steps.dy.per_image);
    const RowSource own = row.Source(t, SourceGrid(), Bits());
    SyncProducers();
    sources[threadIdx.x] = own, pixels[threadIdx.x] = pixel;
    SyncProducers();
    const int count = layout_.listed_rows, shift = __ffs(count) - 1;
#pragma unroll 1
    for (int begin = 0; begin < kThreads; begin += count) {
      const auto source = [&](int slot) {
        return sources[begin + (slot & count - 1)].Ref(t, slot >> shift, slot * kSlotBytes);
      };
      const auto cotangent = [&](int i) { return PixelRef{pixels[begin + i], i * kSlotBytes}; };
      const int bits = StartCopies(source, t.chunk_taps * count, cotangent, count);
      if (threadIdx.x < count) *Shared<uint32_t>(bits) = ~0u;
      HandOver();
    }
  }

  const GradArgs& args_;
  const GradLayout& layout_;
  const WorkItem& item_;
  Pipeline stages_;
};

// Each product is a group of its own, so that one left operand is loaded while the others are
// multiplied.
template <typename T, int kColumns>
__device__ __forceinline__ void Multiply(const GradArgs& args, const GradLayout& layout,
                                         const WorkItem& item, const WorkList& list) {
  constexpr GradShape kShape = GradShapeOf(kColumns);
  constexpr int kM = kShape.m / kConsumers, kN = kShape.n;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const int lane = threadIdx.x % 32, first_m = (threadIdx.x / kThreads - 1) * kM;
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
    int tap = 2 * (item.m_warp * kShape.m + first_m + m) + lane / 8 % 2;
    const int octet = plan.octets.DivMod(tap);
    const int offset =
        octet / kPlaneVectors * layout.x_plane_bytes + octet % kPlaneVectors * kVectorBytes;
    tap_octet_offsets[m] = tap >= t.chunk_taps ? 0
                           : list.listed       ? tap * rows * kSlotBytes + offset
                                               : t.tap_offsets[tap] + offset;
    tap_octet_bits[m] = tap < t.chunk_taps ? 1u << tap : 0;
  }

  float sums[kM][kN][4] = {};
  uint32_t a[kM][4];
  Pipeline stages(layout.stages);
  FenceAccumulators(sums);
#pragma unroll 1
  for (int left = tiles * (list.listed ? kThreads / rows : 1); left > 0; --left) {
    stages.AwaitFull();
    FenceAsyncProxy();
    uint64_t dy = NMajorDescriptor(stages.buffer() + layout.dy, plan.rows * plan.dy.pitch);
#pragma unroll 1
    for (int first = 0; first < rows; first += 16, dy += 16 * kPlaneVectors) {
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
  float4* partials =
      args.partials + (blockIdx.x * kShape.m + first_m) * kN * kThreads + threadIdx.x % kThreads;
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float* c = sums[i / kN][i % kN];
    partials[i * kThreads] = {c[0], c[1], c[2], c[3]};
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    SumKernel(const __grid_constant__ GradArgs args, const __grid_constant__ GradLayout layout,
              int first_block) {
  if constexpr (kHasWgmma) {
    const Tiling& t = args.plan.tiling;
    const WorkItem item(args.plan, first_block + blockIdx.x, threadIdx.x / 32 % kWarps);
    const WorkList list(args.masks, t, item.set);
    if (threadIdx.x < kThreads) ClearZeros();
    if (threadIdx.x == 0) Pipeline::Start(layout.stages, Pipeline::kByThreads);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < t.slots(); slot += kBlockThreads) {
      Shared<RelativeCoord>(layout.slot_coords)[slot] = SlotCoord(t, slot);
    }
    if (const int row = threadIdx.x; row < args.plan.rows) {
      const RelativeCoord entry = Shared<RelativeCoord>(layout.row_coords)[row] =
          Row(t, row).Coord(t);
      Shared<int>(layout.offsets)[row] = list.listed ? row * kSlotBytes : entry.offset;
    }
    __syncthreads();
    if (Warpgroup() == 0) {
      ReleaseRegistersAbove<40>();
      TileLoader<kColumns>(args, layout, item).Run(list);
    } else {
      ClaimRegistersUpTo<232>();
      Multiply<T, kColumns>(args, layout, item, list);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGrad(const GradArgs& args, const GradLayout& layout, cudaStream_t stream) {
  const auto of_type = [&](auto zero) {
    using T = decltype(zero);
    return args.plan.shape == GradShapeOf(64) ? SumKernel<T, 64> : SumKernel<T, 128>;
  };
  const auto kernel = args.p.type == ValueType::kF16 ? of_type(__half{}) : of_type(__nv_bfloat16{});
  RR_RETURN_IF_ERROR(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  return LaunchWaves(args, stream, [&](int first_block, int blocks) {
    return Enqueue(kernel, blocks, kBlockThreads, layout.size, stream, args, layout, first_block);
  });
}

}  // namespace rrconv::wide
