// What a device remembers of the calls that await their repair.
//
// It is a static variable and not scratch memory, which starts as garbage and would cost every call
// a launch to clear it. Each repair leaves its part as it found it: all zeros.
#pragma once

#include "cuda/common/report_nan.cuh"
#include "cuda/common/vector.cuh"

namespace rrconv::repair {

constexpr int kWitnessBits = 7, kWitnesses = 1 << kWitnessBits;
constexpr int kSharingRuns = 1024;

// What witnesses.cuh finds in x or dy. The extremes are the greatest value and the least, negated.
struct Findings {
  unsigned witnesses[kWitnesses], extremes[2];
};

// What the blocks of one repair tell each other. Only a kernel gradient's needs more than the
// first.
struct Progress {
  unsigned blocks_ended;
  unsigned tasks_begun, tasks_ended, listed;
  Findings findings[2];
  unsigned ends[kSharingRuns];  // see `Sums::Ends`, for the first runs in the list
};

struct Ledger {
  unsigned long long reports[kReportSlots];
  Progress progress[kReportSlots];
};

// A call's part of the ledger. All threads of the repair make one, and close it if it exists.
class Report {
 public:
  __device__ __forceinline__ explicit Report(const Buffers& b)
      : ledger_(*reinterpret_cast<Ledger*>(b.nan_reports)) {
    static_assert(kReportSlots == 32);
    // One warp of each block reads them. Thousands would queue for the same few sectors.
    __shared__ uint32_t slots;
    if (threadIdx.x < kReportSlots) {
      const uint32_t own = __ballot_sync(kAllLanes, ledger_.reports[threadIdx.x] == CallId(b));
      if (threadIdx.x == 0) slots = own;
    }
    __syncthreads();
    slots_ = slots;
  }

  __device__ __forceinline__ bool exists() const { return slots_ != 0; }
  __device__ __forceinline__ Progress& progress() const {
    return ledger_.progress[__ffs(slots_) - 1];
  }

  // The last block frees the slots. A call has several if one came free while it was reporting.
  __device__ __forceinline__ void Close() const {
    __threadfence();
    __syncthreads();
    const bool is_last =
        threadIdx.x == 0 && atomicAdd(&progress().blocks_ended, 1) == gridDim.x - 1;
    if (!__syncthreads_or(is_last)) return;
    for (int i = threadIdx.x; i < sizeof(Progress) / sizeof(unsigned); i += blockDim.x) {
      reinterpret_cast<unsigned*>(&progress())[i] = 0;
    }
    __threadfence();
    __syncthreads();
    if (threadIdx.x < kReportSlots && TestBit(slots_, threadIdx.x)) {
      atomicExch(ledger_.reports + threadIdx.x, 0);
    }
  }

 private:
  Ledger& ledger_;
  uint32_t slots_;
};

}  // namespace rrconv::repair
