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

// One thread's position in a circular queue of buffers.
class Pipeline {
 public:
  // The arrivals that make a buffer full and empty: by `Filled` and `Release`, or by `Fill` and
  // `ReleaseByWarp`.
  struct Arrivals {
    int full, empty;
  };
  static constexpr Arrivals kByThreads = {2 * kThreads, kConsumers * kThreads},
                            kInBulk = {1, kConsumers * kWarps};

  // One thread calls this, before a barrier of the block.
  static __device__ __forceinline__ void Start(const PipelineLayout& layout, Arrivals arrivals) {
    for (int i = 0; i < 2 * layout.count; ++i) {
      InitBarrier(SharedAddress(layout.barriers + i * kBarrierBytes),
                  i % 2 ? arrivals.empty : arrivals.full);
    }
    FenceAsyncProxy();
  }

  __device__ __forceinline__ explicit Pipeline(const PipelineLayout& layout) : layout_(layout) {}

  __device__ __forceinline__ int buffer() const { return layout_.first + index_ * layout_.bytes; }
  __device__ __forceinline__ void Next() {
    if (++index_ == layout_.count) index_ = 0, lap_ ^= 1;
  }

  __device__ __forceinline__ void AwaitEmpty() const { AwaitPhase(empty(), lap_ ^ 1); }
  __device__ __forceinline__ void AwaitFull() const { AwaitPhase(full(), lap_); }

  // Each producer thread arrives now, for its stores, and again when its copies have landed.
  __device__ __forceinline__ void Filled() const {
    ArriveAfterCopies(full());
    Arrive(full());
  }

  // One thread starts a copy of the whole buffer.
  __device__ __forceinline__ void Fill(const char* source) const {
    CopyBulk(buffer(), source, layout_.bytes, full());
  }

  // Each consumer thread calls one of these when it has done with the buffer. The second is for
  // a buffer that only the products read.
  __device__ __forceinline__ void Release() const { Arrive(empty()); }
  __device__ __forceinline__ void ReleaseByWarp() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) Arrive(empty());
  }

 private:
  __device__ __forceinline__ uint32_t full() const {
    return SharedAddress(layout_.barriers + index_ * 2 * kBarrierBytes);
  }
  __device__ __forceinline__ uint32_t empty() const { return full() + kBarrierBytes; }

  const PipelineLayout& layout_;
  int index_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace rrconv::wide
