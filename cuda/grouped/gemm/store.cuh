// Writes a block's finished values from shared memory to the result.
#pragma once

#include "cuda/grouped/gemm/slice.cuh"

namespace rrconv::gemm {

// `refs` lists the first `count` of at most kRows rows, each of kVectors vectors. kBlank writes
// zeros.
template <typename T, int kVectors, int kRows, bool kBlank = false>
__device__ __forceinline__ void StoreRows(const GatherArgs& args, const Slice& slice,
                                          const PixelRef* refs, int count = kRows) {
  constexpr int kAtOnce = kThreads / kVectors;
  const GatherPlan& plan = args.plan;
  const VectorLayout& layout = plan.dst;
  const ThreadVector mine = slice.ThreadsVector(plan);
  if (mine.valid <= 0 || mine.first_slot >= kAtOnce) return;
  char* result = KeepInRegisters(static_cast<char*>(args.g.result) + mine.byte +
                                 slice.set * args.dst_set_bytes);
  const PixelRef* rows = refs + mine.first_slot;
  const int first =
      plan.shared.stages + mine.first_slot * Pitch(kVectors) + mine.vector * kVectorBytes;
  const auto store = [&](int row, int alignment) {
    if (row + kAtOnce > count && mine.first_slot + row >= count) return;
    const int pixel = rows[row].pixel;
    const uint4 v = kBlank ? uint4{} : *Shared<uint4>(first + row * Pitch(kVectors));
    char* address = Advance(result, pixel, layout.pixel_bytes);
    if (pixel >= 0) StoreWords<sizeof(T)>(address, {v.x, v.y, v.z, v.w}, alignment, mine.valid);
  };
  if (layout.alignment == kVectorBytes) {
#pragma unroll
    for (int row = 0; row < kRows; row += kAtOnce) store(row, kVectorBytes);
  } else {
#pragma unroll 1
    for (int row = 0; row < kRows; row += kAtOnce) store(row, min(layout.alignment, 8));
  }
}

}  // namespace rrconv::gemm
