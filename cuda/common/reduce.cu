#include "cuda/common/dispatch.cuh"
#include "cuda/common/index.h"
#include "cuda/common/reduce.h"
#include "cuda/common/vector.cuh"

namespace rrconv {
namespace {

constexpr int kThreads = 256;
// A thread loads this many sums before it adds any. An unrolled loop would leave a remainder, whose
// loads wait for each other.
constexpr int kAtOnce = 8;

// A block sums `columns` neighbouring elements; the threads of a column share out its splits.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    ReduceKernel(Partials partials, FastDivisor columns, FastDivisor set_blocks, T* result,
                 T* extra_result) {
  using A = Accumulator<T>;
  __shared__ A shared[kThreads];
  const int64_t width = partials.size + partials.extra_size;
  int set = blockIdx.x, row = threadIdx.x;
  const int64_t element = int64_t{set_blocks.DivMod(set)} * columns + columns.DivMod(row);
  const int rows = kThreads / columns;

  const bool written = partials.written == nullptr || *partials.written;
  if (!written && partials.more_splits == 0) return;
  A sum = 0;
  const auto add = [&](const void* all, int64_t splits) {
    const A* sums = static_cast<const A*>(all) + set * splits * width + element;
#pragma unroll 1
    for (int first = row; first < splits; first += kAtOnce * rows) {
      A values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int split = first + i * rows;
        values[i] = split < splits ? sums[split * width] : 0;
      }
      for (const A value : values) sum += value;
    }
  };
  if (element < width) {
    if (written) add(partials.sums, partials.splits);
    add(partials.more_sums, partials.more_splits);
  }
  for (int half = rows / 2; half > 0; half /= 2) {
    if (InRange(row - half, half)) shared[threadIdx.x] = sum;
    __syncthreads();
    if (row < half) sum += shared[threadIdx.x + half * columns];
  }
  if (row != 0 || element >= width) return;
  if (element < partials.size) {
    if (result) result[set * partials.size + element] = static_cast<T>(sum);
  } else if (extra_result) {
    extra_result[set * partials.extra_size + element - partials.size] = static_cast<T>(sum);
  }
}

}  // namespace

cudaError_t ReducePartials(const Partials& partials, void* result, void* extra_result,
                           cudaStream_t stream) {
  const int64_t splits = std::max(partials.splits, partials.more_splits);
  int columns = kThreads;
  const auto set_blocks = [&] { return CeilDiv(partials.size + partials.extra_size, columns); };
  // Narrower blocks are more, and their threads load less. Under 8 columns they waste part of each
  // memory sector, so they must be far too few first.
  while (columns > 1 && kAtOnce * (kThreads / columns) < splits &&
         partials.sets * set_blocks() < (columns > 8 ? 1000 : 64)) {
    columns /= 2;
  }
  return WithAnyType(partials.type, [&](auto zero) {
    using T = decltype(zero);
    return Enqueue(ReduceKernel<T>, partials.sets * set_blocks(), kThreads, 0, stream, partials,
                   FastDivisor(columns), FastDivisor(set_blocks()), static_cast<T*>(result),
                   static_cast<T*>(extra_result));
  });
}

}  // namespace rrconv
