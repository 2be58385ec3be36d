// How a kernel asks for the repair of cuda/repair/.
#pragma once

#include "cuda/common/problem.h"

namespace rrconv {

// A device has this many slots for calls that await their repair. One is 0 while it is free.
constexpr int kReportSlots = 32;

// The address of a call's result, which tells it from all others that are running.
__device__ __forceinline__ unsigned long long CallId(const Buffers& b) {
  return reinterpret_cast<unsigned long long>(b.dkernel ? b.dkernel : b.dx ? b.dx : b.y);
}

// Says that some result of the call may be NaN. Any number of threads may do so. It is out of
// line, where it disturbs the allocation of registers least.
inline __device__ __noinline__ void ReportNan(const Buffers& b) {
#pragma unroll 1
  for (int slot = 0;; slot = (slot + 1) % kReportSlots) {
    unsigned long long owner = static_cast<volatile unsigned long long*>(b.nan_reports)[slot];
    if (owner == 0) owner = atomicCAS(b.nan_reports + slot, 0, CallId(b));
    if (owner == 0 || owner == CallId(b)) return;
  }
}

}  // namespace rrconv
