// Pools a block's finished values on their way from shared memory to the result.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"
#include "cuda/grouped/pooling.cuh"

namespace rrconv::gemm {

// Which row takes the place of `row` when threads pool their own sums: a thread's four fragments
// then hold the four positions of a cell. Every other four cells swap neighbouring positions, which
// keeps eight rows in eight banks.
__device__ __forceinline__ int RowInPoolOrder(const GatherPlan& plan, const Pooling& pooling,
                                              int row) {
  const int cell = row / 64 * 16 + row % 16, position = (row / 16 % 4) ^ (cell / 4 % 2);
  return cell < plan.cells ? ChartCell(plan.tiling, pooling, cell).offset + plan.pool_rows[position]
                           : 0;
}

template <typename T, typename Reduction>
__device__ __forceinline__ void PoolCells(const GatherArgs& args, const Slice& slice) {
  const GatherPlan& plan = args.plan;
  const Units& u = plan.dst;
  const ThreadUnit mine = slice.Unit(plan);
  if (mine.valid <= 0) return;
  const int64_t first = slice.set * args.dst_set_bytes + mine.byte;
  const auto pool = [&](int taps, bool padded, int alignment) {
#pragma unroll 2
    for (int i = mine.first_slot; i < plan.cells; i += u.slots_at_once) {
      const Place cell = Shared<Place>(plan.shared.cells)[i];
      Reduction reduction;
      for (int position = 0; position < taps; ++position) {
        const int row = cell.offset + plan.pool_rows[position];
        if (padded && Shared<Place>(plan.shared.rows)[row].pixel < 0) continue;
        const int offset = plan.shared.stages + row * u.pitch + mine.unit * kUnitBytes;
        reduction.Add(Packed<T, 16 / sizeof(T)>::template Load<true>(Shared<T>(offset)), position);
      }
      if (cell.pixel < 0) continue;
      reduction.Store(args.p, args.b, first + int64_t{cell.pixel} * u.pixel_bytes, alignment,
                      mine.valid);
    }
  };
  // Most pooling is 2x2, and gains much from a loop of known length.
  if (args.p.pooling.taps() == 4 && !plan.pool_is_padded && u.alignment == kUnitBytes) {
    pool(4, false, kUnitBytes);
  } else {
    pool(args.p.pooling.taps(), true, u.alignment);
  }
}

template <typename T>
__device__ __forceinline__ void StorePooled(const GatherArgs& args, const Slice& slice) {
  if (args.p.pooling.kind == Pool::kAvg) return PoolCells<T, Average<T>>(args, slice);
  if (args.p.pooling.has_winners) return PoolCells<T, Maximum<T, true>>(args, slice);
  PoolCells<T, Maximum<T, false>>(args, slice);
}

}  // namespace rrconv::gemm
