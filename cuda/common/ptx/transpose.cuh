// A warp's movmatrix instruction.
#pragma once

#include <cstdint>

namespace rrconv {

// Transposes 8 x 8 half values, of which lane 4 * r + t holds columns 2 * t and 2 * t + 1 of row r.
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

}  // namespace rrconv
