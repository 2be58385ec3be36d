// Loads the stages of a kernel gradient.
#pragma once

#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/grouped/gemm/wide/grad_operands.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/pieces.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::wide {

struct GradMaps {
  TensorMap x, dy;
};

// The producer warpgroup. It takes every `splits`-th tile, or run of kThreads listed rows.
template <typename T, int kColumns>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const GradArgs& args, const GradLayout& layout,
                                        const WorkItem& item, const WorkList& list)
      : args_(args), layout_(layout), item_(item), list_(list) {}

  // Finding a tile takes longer than multiplying it, so each warp has a buffer of its own to fill.
  __device__ __forceinline__ void LoadPatches(const Boxes& boxes, const GradMaps& maps) const {
    const GradPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, step = plan.splits * t.tile_patches;
    if (warp >= layout_.stages.count) return;
    Pipeline stage(layout_.stages, warp);
    const uint32_t landing = SharedAddress(layout_.landings + warp * kBarrierBytes);
    uint32_t landings = 0;
    // No copy ever writes the rows after the last patch.
    for (int row = t.tile_patches * t.patch_rows; kHalf && row < plan.rows; ++row) {
      ClearCotangents(stage, row);
    }
#pragma unroll 1
    for (int first = item_.split * t.tile_patches + warp * step; first < list_.busy;
         first += layout_.stages.count * step, stage.NextLap()) {
      const Patch own = FindPatch(t, list_.order, first + lane, list_.busy);
      const WarpPatches patches(own);
      RowEntry rows[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const RelativeCoord entry = Shared<RelativeCoord>(layout_.row_coords)[32 * i + lane];
        rows[i] = PatchRow(t, 32 * i + lane, entry, patches).Entry(args_.p, Bits());
      }
      const Piece piece = Piece::OfSource(t, boxes, lane, patches).Shifted(SourceGrid().shift);
      const Piece patch = {own.dst, lane * t.patch_rows * kSlotBytes};
      // Cotangents under the pad label may be NaN, and must not meet the zeros that stand for x.
      uint32_t dead = 0;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        dead |= uint32_t{rows[i].pixel >= 0 && !(rows[i].bits & kLiveBit)} << i;
      }
      const bool clears = kHalf && __any_sync(kAllLanes, dead);
      const uint32_t barrier = clears ? landing : stage.full();
      int* pixels = Shared<int>(layout_.pixels) + warp * kMostTf32Rows;
      if constexpr (!kHalf) ListCotangents(rows, pixels);
      stage.AwaitEmpty();
      if (lane < t.tile_patches * boxes.pieces) CopyInputs(boxes, maps.x, piece, stage, barrier);
      int bytes = layout_.x_planes * boxes.run_count * t.box_bytes();
      if constexpr (kHalf) {
        bytes += kDyPlanes * t.tile_patches * t.patch_rows * kSlotBytes;
#pragma unroll 1
        for (int plane = 0; plane < kDyPlanes && lane < t.tile_patches; ++plane) {
          patch.Copy(maps.dy, item_.set, DyBegin() + plane * kSlotBytes,
                     stage.buffer() + layout_.dy + plane * plan.rows * kSlotBytes, barrier);
        }
      } else {
#pragma unroll 1
        for (int row = 0; row < plan.rows; row += TransposedRows::kRows) {
          Transposed(pixels + row).Store(stage.buffer() + layout_.dy, row);
        }
      }
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (32 * i + lane < plan.rows) RowBits(stage)[32 * i + lane] = rows[i].bits;
      }
      if (clears) {
        if (lane == 0) ArriveExpecting(landing, bytes);
        AwaitPhase(landing, landings++ % 2);
#pragma unroll 1
        for (int i = 0; i < kOwnRows; ++i) {
          for (uint32_t left = __ballot_sync(kAllLanes, dead >> i & 1); left; left &= left - 1) {
            ClearCotangents(stage, 32 * i + __ffs(left) - 1);
          }
        }
      }
      FenceAsyncProxy();
      stage.Filled(clears || lane > 0 ? 0 : bytes);
    }
  }

  // All warps fill each buffer. A stage's slots are numbered (tap, row).
  __device__ __forceinline__ void LoadListedRows() const {
    const GradPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    RowSource* sources = Shared<RowSource>(layout_.sources);
    int* pixels = Shared<int>(layout_.pixels);
    const int count = layout_.listed_rows, shift = __ffs(count) - 1;
    Pipeline stages(layout_.stages);
#pragma unroll 1
    for (int first = item_.split * kThreads; first < list_.busy; first += plan.splits * kThreads) {
      const ListedRow row(t, list_, first + threadIdx.x, list_.busy);
      const int pixel = row.Pixel(t, args_.p.steps.dy.per_image);
      const RowSource own = row.Source(t, SourceGrid(), Bits());
      SyncProducers();
      sources[threadIdx.x] = own, pixels[threadIdx.x] = pixel;
      SyncProducers();
#pragma unroll 1
      for (int begin = 0; begin < kThreads; begin += count, stages.Next()) {
        const auto source = [&](int slot, int) {
          return sources[begin + (slot & count - 1)].Pixel(t, slot >> shift);
        };
        const int target = stages.buffer() + layout_.dy;
        if constexpr (kHalf) {
          LoadInputs(stages, source, t.chunk_taps * count);
          LoadPlanes<kDyPlanes, 4>(
              plan.dy, Dy(), DyBegin(), DyEnd(), [&](int row, int) { return pixels[begin + row]; },
              count, target, plan.rows * kSlotBytes);
        } else {
          const int own_row = threadIdx.x / 32 * TransposedRows::kRows;
          const TransposedRows cotangents = Transposed(pixels + begin + own_row % count);
          LoadInputs(stages, source, t.chunk_taps * count);
          if (own_row < count) cotangents.Store(target, own_row);
          FenceAsyncProxy();
        }
        if (threadIdx.x < count) RowBits(stages)[threadIdx.x] = ~0u;
        stages.FilledAfterCopies();
      }
    }
    AwaitCopies();
  }

 private:
  static constexpr bool kHalf = sizeof(T) == 2;
  static constexpr int kDyPlanes = kColumns / 64;
  static constexpr int kOwnRows = (kHalf ? kThreads : kMostTf32Rows) / 32;

  __device__ __forceinline__ const uint32_t* Bits() const {
    const Tiling& t = args_.plan.tiling;
    return args_.masks.bits + (int64_t{item_.set} * t.chunks + item_.chunk) * t.set_rows();
  }
  __device__ __forceinline__ uint32_t* RowBits(const Pipeline& stage) const {
    return Shared<uint32_t>(stage.buffer() + layout_.bits);
  }
  __device__ __forceinline__ Grid SourceGrid() const {
    const Tiling& t = args_.plan.tiling;
    return Grid::Source(t, Chunk(t, item_.chunk), args_.p.steps.x.per_image);
  }

  // The work item's bytes of a pixel.
  __device__ __forceinline__ int PartBytes() const { return args_.plan.octets * 8 * sizeof(T); }
  __device__ __forceinline__ int XBegin() const {
    return item_.first_supergroup * args_.plan.x.supergroup_bytes + item_.part * PartBytes();
  }
  __device__ __forceinline__ int DyBegin() const {
    return item_.first_supergroup * args_.plan.dy.supergroup_bytes +
           item_.slice * kColumns * sizeof(T);
  }
  __device__ __forceinline__ int DyEnd() const {
    const VectorLayout& dy = args_.plan.dy;
    return min((item_.first_supergroup + 1) * dy.supergroup_bytes, dy.pixel_bytes);
  }
  __device__ __forceinline__ const char* Dy() const {
    return static_cast<const char*>(args_.b.dy) +
           args_.g.dst.first_value(item_.set, 0) * args_.plan.dy.pixel_bytes;
  }

  __device__ __forceinline__ void CopyInputs(const Boxes& boxes, const TensorMap& x,
                                             const Piece& piece, const Pipeline& stage,
                                             uint32_t barrier) const {
    const Tiling& t = args_.plan.tiling;
    int target = stage.buffer();
#pragma unroll 1
    for (uint32_t left = (1u << t.chunk_taps) - 1; left != 0; target += t.box_bytes()) {
      const Run& run = boxes.runs[__ffs(left) - 1];
      left ^= run.taps;
#pragma unroll 1
      for (int plane = 0; plane < layout_.x_planes; ++plane) {
        piece.Shifted(run.shift).Copy(x, item_.set, XBegin() + plane * kSlotBytes,
                                      target + plane * layout_.x_plane_bytes, barrier);
      }
    }
  }

  template <typename Pixel>
  __device__ __forceinline__ void LoadInputs(const Pipeline& stage, Pixel pixel, int slots) const {
    const VectorLayout& layout = args_.plan.x;
    const char* x = static_cast<const char*>(args_.b.x) +
                    args_.g.src.first_value(item_.set, 0) * layout.pixel_bytes;
    const int end =
        min(XBegin() + PartBytes(), (item_.first_supergroup + 1) * layout.supergroup_bytes);
    stage.AwaitEmpty();
#pragma unroll 1
    for (int plane = 0; plane < layout_.x_planes; plane += 2) {
      const int begin = XBegin() + plane * kSlotBytes;
      const int target = stage.buffer() + plane * layout_.x_plane_bytes;
      if (plane + 1 < layout_.x_planes) {
        LoadPlanes<2, 4>(layout, x, begin, end, pixel, slots, target, layout_.x_plane_bytes);
      } else {
        LoadPlanes<1, 4>(layout, x, begin, end, pixel, slots, target);
      }
    }
  }

  // The whole warp clears one row.
  __device__ __forceinline__ void ClearCotangents(const Pipeline& stage, int row) const {
#pragma unroll
    for (int plane = 0; plane < kDyPlanes; ++plane) {
      const int slot = plane * args_.plan.rows + row;
      Shared<uint32_t>(stage.buffer() + layout_.dy + slot * kSlotBytes)[threadIdx.x % 32] = 0;
    }
  }

  __device__ __forceinline__ TransposedRows Transposed(const int* pixels) const {
    const int channels = (DyEnd() - DyBegin()) / int{sizeof(T)};
    return {Dy() + DyBegin(), channels, args_.plan.dy.pixel_bytes, pixels};
  }

  // Lists the pixels whose cotangents the warp will transpose, and asks the L2 cache for those.
  __device__ __forceinline__ void ListCotangents(const RowEntry (&rows)[kOwnRows],
                                                 int* pixels) const {
    const Problem& p = args_.p;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      int pixel = rows[i].bits & kLiveBit ? rows[i].pixel : -1;
      if (!p.steps.dy.per_image && pixel >= 0) pixel %= static_cast<int>(p.out_pixels());
      pixels[32 * i + threadIdx.x % 32] = pixel;
#pragma unroll
      for (int byte = 0; byte < kColumns * sizeof(T); byte += kSlotBytes) {
        if (pixel < 0 || DyBegin() + byte >= DyEnd()) continue;
        Prefetch(Advance(Dy() + DyBegin() + byte, pixel, args_.plan.dy.pixel_bytes));
      }
    }
    __syncwarp();
  }

  const GradArgs& args_;
  const GradLayout& layout_;
  const WorkItem& item_;
  const WorkList& list_;
};

}  // namespace rrconv::wide
