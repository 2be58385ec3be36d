// How the warpgroups of a block hand buffers to each other. Only sm_90a has these instructions.
#pragma once

#include "cuda/grouped/gemm/warpgroup.cuh"
#include "cuda/grouped/gemm/wide/wide.h"

namespace rrconv::wide {

// Kernels are empty on other architectures, and say so by their launch bounds.
__host__ __device__ constexpr int Bound(int threads) { return kHasWarpgroups ? threads : 32; }

// A warpgroup gives registers back to the block, or waits for more.
template <int kCount>
__device__ __forceinline__ void KeepRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void ClaimRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The same in all lanes, as the compiler must know to keep the products asynchronous.
__device__ __forceinline__ int Warpgroup() { return __shfl_sync(~0u, threadIdx.x / kThreads, 0); }

// A barrier for the first warpgroup alone.
__device__ __forceinline__ void SyncLoaders() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// One thread's way round a ring.
class Ring {
 public:
  // The arrivals that make a buffer full and empty: by `Filled` and `Release`, or by `Fill` and
  // `ReleaseByWarp`.
  struct Arrivals {
    int full, empty;
  };
  static constexpr Arrivals kByThreads = {2 * kThreads, kMultipliers * kThreads},
                            kInBulk = {1, kMultipliers * kWarps};

  // One thread calls this, before a barrier of the block.
  static __device__ __forceinline__ void Start(const RingLayout& layout, Arrivals arrivals) {
    for (int i = 0; i < 2 * layout.count; ++i) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                   :
                   : "r"(SharedAddress(layout.barriers + i * kBarrierBytes)),
                     "r"(i % 2 ? arrivals.empty : arrivals.full)
                   : "memory");
    }
    PublishToProducts();  // and to bulk copies
  }

  __device__ __forceinline__ explicit Ring(const RingLayout& layout) : layout_(layout) {}

  __device__ __forceinline__ int buffer() const { return layout_.first + index_ * layout_.bytes; }
  __device__ __forceinline__ void Next() {
    if (++index_ == layout_.count) index_ = 0, lap_ ^= 1;
  }

  __device__ __forceinline__ void AwaitEmpty() const { Await(empty(), lap_ ^ 1); }
  __device__ __forceinline__ void AwaitFull() const { Await(full(), lap_); }

  // Each loading thread arrives now, for its stores, and again when its copies have landed.
  __device__ __forceinline__ void Filled() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
    Arrive(full());
  }

  // One thread starts a copy of the whole buffer.
  __device__ __forceinline__ void Fill(const char* source) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%2], [%3], %1, [%0];"
        :
        : "r"(full()), "r"(layout_.bytes), "r"(SharedAddress(buffer())), "l"(source)
        : "memory");
  }

  // Each multiplying thread calls one of these when it has done with the buffer. The second is for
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

  static __device__ __forceinline__ void Arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  static __device__ __forceinline__ void Await(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }"
        :
        : "r"(barrier), "r"(parity)
        : "memory");
  }

  const RingLayout& layout_;
  int index_ = 0;
  uint32_t lap_ = 0;
};

}  // namespace rrconv::wide
