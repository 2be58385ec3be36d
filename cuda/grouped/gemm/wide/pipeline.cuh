// How the warpgroups of a block hand buffers to each other. Only sm_90a has these instructions.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// Compiled for any other architecture the kernels are empty. These launch bounds make launching
// such a kernel an error, where it would otherwise leave its results unwritten.
__host__ __device__ constexpr int Bound(int threads) { return kHasWgmma ? threads : 32; }

// The producers are the first warpgroup.
__device__ __forceinline__ void SyncProducers() { SyncWarpgroup(0); }

// One thread's position in a circular queue of buffers. It keeps running addresses, since whatever
// a consumer has to work out delays its next product.
class Pipeline {
 public:
  // How many arrivals make a buffer full, and empty. A warp could arrive as a whole, but the
  // sanitizer's racecheck follows only each thread's own arrivals.
  struct Arrivals {
    int full, empty = kConsumers * kThreads;
  };
  static constexpr int kAfterCopies = 2 * kThreads;  // if the producers call `FilledAfterCopies`

  // One thread calls this, before a barrier of the block.
  static __device__ __forceinline__ void Start(const PipelineLayout& layout, Arrivals arrivals) {
    for (int i = 0; i < 2 * layout.count; ++i) {
      InitBarrier(SharedAddress(layout.barriers + i * kBarrierBytes),
                  i % 2 ? arrivals.empty : arrivals.full);
    }
    FenceAsyncProxy();
  }

  __device__ __forceinline__ explicit Pipeline(const PipelineLayout& layout, int index = 0)
      : layout_(layout),
        left_(layout.count - index),
        address_(SharedAddress(layout.first + index * layout.bytes)),
        full_(SharedAddress(layout.barriers + index * 2 * kBarrierBytes)) {}

  __device__ __forceinline__ uint32_t address() const { return address_; }
  __device__ __forceinline__ int buffer() const { return address_ - SharedAddress(0); }
  __device__ __forceinline__ uint32_t full() const { return full_; }

  __device__ __forceinline__ void Next() {
    previous_ = full_;
    const int steps = --left_ > 0 ? 1 : 1 - layout_.count;
    address_ += steps * layout_.bytes, full_ += steps * 2 * kBarrierBytes;
    if (left_ == 0) left_ = layout_.count, NextLap();
  }
  // For a warp that fills one buffer again and again.
  __device__ __forceinline__ void NextLap() { lap_ ^= 1; }

  __device__ __forceinline__ void AwaitEmpty() const {
    AwaitPhase(full_ + kBarrierBytes, lap_ ^ 1);
  }
  __device__ __forceinline__ void AwaitFull() const { AwaitPhase(full_, lap_); }

  // The thread has done its stores. The buffer is full once `bytes` more have come by bulk copies.
  __device__ __forceinline__ void Filled(int bytes = 0) const {
    bytes > 0 ? ArriveExpecting(full_, bytes) : Arrive(full_);
  }
  // It arrives now, and again when its CopyAsync have landed.
  __device__ __forceinline__ void FilledAfterCopies() const {
    ArriveAfterCopies(full_);
    Arrive(full_);
  }

  // A consumer has done with the buffer before the current one. The second is for a buffer that
  // only the products read.
  __device__ __forceinline__ void ReleasePrevious(bool wanted = true) const {
    if (wanted) Arrive(previous_ + kBarrierBytes);
  }
  __device__ __forceinline__ void ReleasePreviousByWarp(bool wanted = true) const {
    __syncwarp();
    ReleasePrevious(wanted & (threadIdx.x % 32 == 0));
  }

 private:
  const PipelineLayout& layout_;
  int left_;  // buffers in this lap
  uint32_t address_, full_, previous_ = 0, lap_ = 0;
};

}  // namespace rrconv::wide
