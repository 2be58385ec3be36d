// The second stage of a kernel gradient.
#pragma once

#include "cuda/common/problem.h"

namespace rrconv {

// Partial sums of shape (sets, splits, size + extra_size), in the accumulator type of `type`.
struct Partials {
  ValueType type;  // of the results
  const void* sums;
  int64_t sets, splits, size, extra_size = 0;
  // If this points to a zero on the device, `sums` was not written and counts for nothing. If there
  // are no further splits either, the results stay as they are.
  const int* written = nullptr;
  // Further splits, laid out likewise.
  const void* more_sums = nullptr;
  int64_t more_splits = 0;
};

// Adds up the splits in a fixed order and rounds once. The first `size` sums of each set go to
// `result` and the others to `extra_result`; either may be null.
cudaError_t ReducePartials(const Partials& partials, void* result, void* extra_result,
                           cudaStream_t stream);

}  // namespace rrconv
