// Pools a block's finished values on their way from shared memory to the result.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/gemm/slice.cuh"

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

// The maximum of a unit's values over a window and, with kWinners, the first position that has it.
template <typename T, bool kWinners>
struct Maximum {
  uint32_t words[4] = {}, positions[4] = {};  // a position is as wide as a value
  bool empty = true;

  __device__ __forceinline__ void Add(const Packed<T, 16 / sizeof(T)>& unit, int position) {
    const uint32_t spread = sizeof(T) == 2 ? position * 0x10001u : position;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kWinners) {
        const uint32_t wins = empty ? ~0u : GreaterMask(T(), unit.words[i], words[i]);
        positions[i] = (positions[i] & ~wins) | (spread & wins);
      }
      words[i] = empty ? unit.words[i] : MaxOrNan(T(), words[i], unit.words[i]);
    }
    empty = false;
  }

  // `byte` counts from the start of the result.
  __device__ __forceinline__ void Store(const GatherArgs& args, int64_t byte, int alignment,
                                        int valid) const {
    StoreWords<sizeof(T)>(static_cast<char*>(args.b.y) + byte, words, alignment, valid);
    if (!kWinners) return;
    const uint32_t low = __byte_perm(positions[0], positions[1], 0x6420);
    const uint32_t high = __byte_perm(positions[2], positions[3], 0x6420);
    char* winners = reinterpret_cast<char*>(args.b.winners) + byte / sizeof(T);
    if constexpr (sizeof(T) == 2) {
      StoreWords<1>(winners, {low, high}, alignment / 2, valid / 2);
    } else {
      StoreWords<1>(winners, {__byte_perm(low, high, 0x6420)}, alignment / 4, valid / 4);
    }
  }
};

template <typename T>
struct Average {
  using Unit = Packed<T, 16 / sizeof(T)>;
  float sums[16 / sizeof(T)] = {};

  __device__ __forceinline__ void Add(const Unit& unit, int) {
#pragma unroll
    for (int c = 0; c < 16 / sizeof(T); ++c) sums[c] += unit[c];
  }

  __device__ __forceinline__ void Store(const GatherArgs& args, int64_t byte, int alignment,
                                        int valid) {
    const float share = 1.f / args.p.pooling.taps();
    Transform<16 / sizeof(T)>(sums, [&](float sum) { return sum * share; });
    StoreWords<sizeof(T)>(static_cast<char*>(args.b.y) + byte, Unit::Round(sums).words, alignment,
                          valid);
  }
};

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
      reduction.Store(args, first + int64_t{cell.pixel} * u.pixel_bytes, alignment, mine.valid);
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
