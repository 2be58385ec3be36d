// Asynchronous copies from global to shared memory, and the barriers (mbarrier) that announce them.
// Bulk copies and barriers need sm_90.
#pragma once

#include "cuda/common/ptx/shared.cuh"

namespace rrconv {

// Starts a copy of 4, 8 or 16 bytes, if `issued`. Unless `read`, it writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void CopyAsync(int offset, const void* source, bool read,
                                          bool issued = true) {
#define RR_COPY(kind)                                                                    \
  asm volatile(                                                                          \
      "{ .reg .pred blank, issued; setp.eq.u32 blank, %2, 0; setp.ne.u32 issued, %3, 0;" \
      "  @issued cp.async." kind " [%0], [%1], %4, blank; }"                             \
      :                                                                                  \
      : "r"(SharedAddress(offset)), "l"(source), "r"(int{read}), "r"(int{issued}), "n"(kBytes))
  if constexpr (kBytes == 16) {
    RR_COPY("cg.shared.global.L2::128B");
  } else {
    RR_COPY("ca.shared.global");
  }
#undef RR_COPY
}

// The same to a SharedAddress, for a copy that always reads.
template <int kBytes>
__device__ __forceinline__ void CopyAsyncTo(uint32_t address, const void* source) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source),
                 "n"(kBytes));
  }
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the last kPending.
template <int kPending>
__device__ __forceinline__ void AwaitCommitted() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets wgmma and bulk copies that start after the next barrier see what this thread wrote to shared
// memory.
__device__ __forceinline__ void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier is given by its SharedAddress. A phase of it ends after `arrivals` arrivals.
__device__ __forceinline__ void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the barrier's phase wait for this many bytes of bulk copies too.
__device__ __forceinline__ void ArriveExpecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier CopyAsync have landed.
__device__ __forceinline__ void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity.
__device__ __forceinline__ void AwaitPhase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;"
      "  again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

// Starts a bulk copy, whose bytes the barrier must expect.
__device__ __forceinline__ void CopyBulk(int offset, const void* source, int bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(SharedAddress(offset)), "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// The same for the box of a CUtensorMap that starts at these coordinates, the innermost first.
__device__ __forceinline__ void CopyTensor(int offset, const void* map, const int (&at)[5],
                                           uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(SharedAddress(offset)), "l"(map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
        "r"(at[4]), "r"(barrier)
      : "memory");
}

// Starts to load a CUtensorMap, which its first copy would otherwise wait for.
__device__ __forceinline__ void PrefetchTensorMap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

}  // namespace rrconv
