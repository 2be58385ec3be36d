// Pools a block's finished values on their way from shared memory to the result.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/pooling.cuh"

namespace rrconv::gemm {

// Which row takes the place of `row` when threads pool their own sums: a thread's four fragments
// then hold the four positions of a pooling window. Every other four pooling windows swap
// neighbouring positions, which keeps eight rows in eight banks.
__device__ __forceinline__ int RowInPoolOrder(const GatherPlan& plan, const Pooling& pooling,
                                              int row) {
  const int pool_window = row / 64 * 16 + row % 16,
            position = (row / 16 % 4) ^ (pool_window / 4 % 2);
  return pool_window < plan.pool_windows
             ? PoolWindowCoord(plan.tiling, pooling, pool_window).offset + plan.pool_rows[position]
             : 0;
}

template <typename T, typename Reduction>
__device__ __forceinline__ void PoolWindows(const GatherArgs& args, const Slice& slice) {
  const GatherPlan& plan = args.plan;
  const VectorLayout& layout = plan.dst;
  const ThreadVector mine = slice.ThreadsVector(plan);
  if (mine.valid <= 0) return;
  const int64_t first = slice.set * args.dst_set_bytes + mine.byte;
  const auto pool = [&](int taps, bool padded, int alignment) {
#pragma unroll 2
    for (int i = mine.first_slot; i < plan.pool_windows; i += layout.slots_at_once) {
      const PixelRef pool_window = Shared<PixelRef>(plan.shared.pool_windows)[i];
      Reduction reduction;
      for (int position = 0; position < taps; ++position) {
        const int row = pool_window.offset + plan.pool_rows[position];
        if (padded && Shared<PixelRef>(plan.shared.rows)[row].pixel < 0) continue;
        const int offset = plan.shared.stages + row * layout.pitch + mine.vector * kVectorBytes;
        reduction.Add(Packed<T, 16 / sizeof(T)>::template Load<true>(Shared<T>(offset)), position);
      }
      if (pool_window.pixel < 0) continue;
      reduction.Store(args.p, args.b, first + int64_t{pool_window.pixel} * layout.pixel_bytes,
                      alignment, mine.valid);
    }
  };
  // Most pooling is 2x2, and gains much from a loop of known length.
  if (args.p.pooling.taps() == 4 && !plan.pool_is_padded && layout.alignment == kVectorBytes) {
    pool(4, false, kVectorBytes);
  } else {
    pool(args.p.pooling.taps(), true, layout.alignment);
  }
}

template <typename T>
__device__ __forceinline__ void StorePooled(const GatherArgs& args, const Slice& slice) {
  if (args.p.pooling.kind == Pool::kAvg) return PoolWindows<T, Average<T>>(args, slice);
  if (args.p.pooling.has_winners) return PoolWindows<T, Maximum<T, true>>(args, slice);
  PoolWindows<T, Maximum<T, false>>(args, slice);
}

}  // namespace rrconv::gemm
