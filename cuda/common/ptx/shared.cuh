// A block's dynamic shared memory, addressed by byte offsets.
#pragma once

#include <cstdint>

namespace rrconv {

template <typename T>
__device__ __forceinline__ T* Shared(int offset) {
  extern __shared__ __align__(1024) char shared[];
  return reinterpret_cast<T*>(shared + offset);
}

__device__ __forceinline__ uint32_t SharedAddress(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(Shared<char>(0))) + offset;
}

// A SharedAddress that stays in a register. The compiler would rather work it out at each use.
__device__ __forceinline__ uint32_t PinnedAddress(int offset) {
  return __shfl_sync(~0u, SharedAddress(offset), threadIdx.x);
}

template <typename T>
__device__ __forceinline__ T* AtSharedAddress(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// threadIdx.x, for code in a loop whose registers are scarce. The compiler will not move what
// follows from it out of the loop.
__device__ __forceinline__ int FreshThreadIndex() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

}  // namespace rrconv
