#include "cuda/common/dispatch.cuh"
#include "cuda/common/index.h"
#include "cuda/common/reduce.h"
#include "cuda/common/vector.cuh"

namespace rrconv {
namespace {

constexpr int kThreads = 256;

// A block sums `columns` neighbouring elements; the threads of a column share out its splits.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    ReduceKernel(Partials partials, int columns, T* result, T* extra_result) {
  using A = Accumulator<T>;
  __shared__ A shared[kThreads];
  const int64_t width = partials.size + partials.extra_size;
  const int64_t blocks_per_set = CeilDiv(width, columns);
  const int64_t set = blockIdx.x / blocks_per_set;
  const int64_t element = blockIdx.x % blocks_per_set * columns + threadIdx.x % columns;
  const int row = threadIdx.x / columns, rows = kThreads / columns;

  const bool written = partials.written == nullptr || *partials.written;
  if (!written && partials.more_splits == 0) return;
  A sum = 0;
  const auto add = [&](const void* all, int64_t splits) {
    const A* sums = static_cast<const A*>(all) + set * splits * width + element;
#pragma unroll 8
    for (int64_t split = row; split < splits; split += rows) sum += sums[split * width];
  };
  if (element < width) {
    if (written) add(partials.sums, partials.splits);
    add(partials.more_sums, partials.more_splits);
  }
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (row != 0 || element >= width) return;
  for (int r = 1; r < rows; ++r) sum += shared[r * columns + threadIdx.x];
  if (element < partials.size) {
    if (result) result[set * partials.size + element] = static_cast<T>(sum);
  } else if (extra_result) {
    extra_result[set * partials.extra_size + element - partials.size] = static_cast<T>(sum);
  }
}

}  // namespace

cudaError_t ReducePartials(const Partials& partials, void* result, void* extra_result,
                           cudaStream_t stream) {
  int columns = kThreads;
  while (columns > 8 && 8 * (kThreads / columns) < std::max(partials.splits, partials.more_splits))
    columns /= 2;
  const int64_t blocks = partials.sets * CeilDiv(partials.size + partials.extra_size, columns);
  return WithAnyType(partials.type, [&](auto zero) {
    using T = decltype(zero);
    return Enqueue(ReduceKernel<T>, blocks, kThreads, 0, stream, partials, columns,
                   static_cast<T*>(result), static_cast<T*>(extra_result));
  });
}

}  // namespace rrconv
