// Loads the stages of a kernel gradient.
#pragma once

#include "cuda/grouped/gemm/wide/grad_operands.cuh"
#include "cuda/grouped/gemm/wide/listed_rows.cuh"
#include "cuda/grouped/gemm/wide/pipeline.cuh"
#include "cuda/grouped/gemm/wide/planes.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::wide {

// The producer warpgroup. It takes every `splits`-th tile, or run of kThreads listed rows.
template <typename T, int kColumns>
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
      // The list is read a tile ahead.
      const int size = plan.tiling.tile_patches;
      const auto own_patch = [&](int first) {
        const int index = first + threadIdx.x;
        if (threadIdx.x >= size || index >= list.busy) return INT_MAX;
        return list.order ? __ldg(list.order + index) : index;
      };
      int next = own_patch(item_.split * size);
      for_each(size, [&](int first) {
        const int number = next;
        next = own_patch(first + plan.splits * size);
        LoadPatches(number);
      });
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
    const int supergroup = item_.first_supergroup, part_bytes = plan.octets * 8 * sizeof(T);
    const int x_begin = supergroup * plan.x.supergroup_bytes + item_.part * part_bytes;
    const int x_end = min(x_begin + part_bytes, (supergroup + 1) * plan.x.supergroup_bytes);
    const int dy_begin = supergroup * plan.dy.supergroup_bytes + item_.slice * kColumns * sizeof(T);
    const int dy_end = min((supergroup + 1) * plan.dy.supergroup_bytes, plan.dy.pixel_bytes);
    const int dy_target = stages_.buffer() + layout_.dy;
    if constexpr (sizeof(T) == 2) {
      StartInputs(x, x_begin, x_end, sources, slots);
      LoadPlanes<kColumns / 64>(plan.dy, dy, dy_begin, dy_end, rows, row_count, dy_target,
                                plan.rows * kSlotBytes);
    } else {
      const TransposedRows cotangents(dy + dy_begin, (dy_end - dy_begin) / int{sizeof(T)},
                                      plan.dy.pixel_bytes, row_count,
                                      [&](int row) { return rows(row).pixel; });
      StartInputs(x, x_begin, x_end, sources, slots);
      cotangents.Store(dy_target, row_count);
      FenceAsyncProxy();
    }
    return stages_.buffer() + layout_.bits + threadIdx.x * sizeof(uint32_t);
  }

  template <typename Sources>
  __device__ __forceinline__ void StartInputs(const char* x, int x_begin, int x_end,
                                              Sources sources, int slots) const {
    const GradPlan& plan = args_.plan;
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
    const auto sources = OnLine(line, pixel + line.origin + SourceGrid().shift[2]);
    const auto cotangent = [&](int i) { return PixelRef{pixel + i < line.count ? pixel + i : -1}; };
    int bits;
    if constexpr (sizeof(T) == 2) {
      bits = StartCopies(sources, t.slots(), OnLine(line, pixel), plan.rows);
    } else {
      bits = StartCopies(sources, t.slots(), cotangent, plan.rows);
    }
    CopyAsync<4>(bits, Bits() + pixel + row, row < t.patch_rows, row < plan.rows);
    HandOver();
  }

  // The first threads give the numbers of the patches.
  __device__ __forceinline__ void LoadPatches(int number) {
    const Problem& p = args_.p;
    const GradPlan& plan = args_.plan;
    const Tiling& t = plan.tiling;
    Patch* patches = Shared<Patch>(layout_.patches);
    PixelRef *slots = Shared<PixelRef>(layout_.slots), *rows = Shared<PixelRef>(layout_.rows);
    const int row = threadIdx.x;
    if (row < t.tile_patches) patches[row] = FindPatch(t, nullptr, number, t.set_patches);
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

}  // namespace rrconv::wide
