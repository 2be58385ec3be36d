// Writes a block's finished values from shared memory to the result.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"

namespace rrconv::gemm {

// `places` lists the first `count` of at most kRows rows, each of kUnits units. kBlank writes
// zeros.
template <typename T, int kUnits, int kRows, bool kBlank = false>
__device__ __forceinline__ void StoreRows(const GatherArgs& args, const Slice& slice,
                                          const Place* places, int count = kRows) {
  constexpr int kAtOnce = kThreads / kUnits;
  const GatherPlan& plan = args.plan;
  const Units& u = plan.dst;
  const ThreadUnit mine = slice.Unit(plan);
  if (mine.valid <= 0 || mine.first_slot >= kAtOnce) return;
  char* result =
      Pinned(static_cast<char*>(args.g.result) + mine.byte + slice.set * args.dst_set_bytes);
  const Place* rows = places + mine.first_slot;
  const int first = plan.shared.stages + mine.first_slot * Pitch(kUnits) + mine.unit * kUnitBytes;
  const auto store = [&](int row, int alignment) {
    if (row + kAtOnce > count && mine.first_slot + row >= count) return;
    const int pixel = rows[row].pixel;
    const uint4 v = kBlank ? uint4{} : *Shared<uint4>(first + row * Pitch(kUnits));
    char* address = Advance(result, pixel, u.pixel_bytes);
    if (pixel >= 0) StoreWords<sizeof(T)>(address, {v.x, v.y, v.z, v.w}, alignment, mine.valid);
  };
  if (u.alignment == kUnitBytes) {
#pragma unroll
    for (int row = 0; row < kRows; row += kAtOnce) store(row, kUnitBytes);
  } else {
#pragma unroll 1
    for (int row = 0; row < kRows; row += kAtOnce) store(row, min(u.alignment, 8));
  }
}

}  // namespace rrconv::gemm
