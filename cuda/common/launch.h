// How every kernel is launched.
#pragma once

#include "cuda/common/problem.h"

namespace rrconv {

// `Enqueue` in dispatch.cuh is this with typed parameters. The kernel may have all the shared
// memory that the device allows.
cudaError_t LaunchKernel(const void* kernel, int64_t blocks, int threads, size_t shared_bytes,
                         cudaStream_t stream, const void** parameters);

}  // namespace rrconv
