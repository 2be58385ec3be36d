// A hint for the cache.
#pragma once

namespace rrconv {

// Starts to bring the address's line into the L2 cache. Any address is harmless.
__device__ __forceinline__ void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace rrconv
