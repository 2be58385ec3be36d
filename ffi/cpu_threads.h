// Runs a job on XLA's thread pool.
#pragma once

#include "cpu/job.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv::cpu {

// The caller works on the job too, and no thread ever waits for work that is still queued: that
// would starve a pool whose threads are all inside handlers. This may return before the job ends,
// which `done` tells.
void RunOnPool(Job job, xla::ffi::ThreadPool pool, xla::ffi::Promise done);

}  // namespace rrconv::cpu
