// Moves vectors between global and shared memory. A thread keeps to one vector of the slots.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

struct ThreadVector {
  int vector, first_slot;
  int byte;   // in a pixel
  int valid;  // how many bytes from there on belong to the supergroup; may be negative

  // The slots start at byte `first_byte` of each supergroup from `first_supergroup` on.
  __device__ __forceinline__ ThreadVector(const VectorLayout& layout, int first_supergroup,
                                          int first_byte) {
    first_slot = FreshThreadIndex();
    vector = layout.per_slot.DivMod(first_slot);
    if (first_slot >= layout.slots_at_once) first_slot = 1 << 20;
    int supergroup = vector;
    const int within = first_byte + layout.per_supergroup.DivMod(supergroup) * kVectorBytes;
    byte = (first_supergroup + supergroup) * layout.supergroup_bytes + within;
    valid = min(layout.supergroup_bytes - within, layout.pixel_bytes - byte);
  }
};

template <int kPiece>
__device__ __forceinline__ void CopyPieces(const VectorLayout& layout, const ThreadVector& mine,
                                           const char* source, const PixelRef* slots, int count,
                                           int target) {
#pragma unroll 1
  for (int slot = mine.first_slot; slot < count; slot += layout.slots_at_once) {
    const PixelRef ref = slots[slot];
    const char* from = Advance(source, ref.pixel, layout.pixel_bytes);
#pragma unroll
    for (int i = 0; i < kVectorBytes; i += kPiece) {
      CopyAsync<kPiece>(layout.Swizzled(target + ref.offset) + i, from + i,
                        ref.pixel >= 0 && i < mine.valid);
    }
  }
}

// Pieces too small for an asynchronous copy pass through registers, a few slots at a time. Only the
// first kBytes of a vector can be valid.
template <typename Piece, int kBytes>
__device__ __forceinline__ void AssemblePieces(const VectorLayout& layout, const ThreadVector& mine,
                                               const char* source, const PixelRef* slots, int count,
                                               int target) {
  constexpr int kSize = sizeof(Piece), kBatch = kBytes / kSize > 4 ? 1 : 3;
#pragma unroll 1
  for (int first = mine.first_slot; first < count; first += kBatch * layout.slots_at_once) {
    uint32_t words[kBatch][4] = {};
    int offsets[kBatch];
#pragma unroll
    for (int s = 0; s < kBatch; ++s) {
      const int slot = first + s * layout.slots_at_once;
      const PixelRef ref = slot < count ? slots[slot] : PixelRef{-1, -1};
      const char* from = Advance(source, ref.pixel, layout.pixel_bytes);
      const int valid = ref.pixel >= 0 ? mine.valid : 0;
      offsets[s] = ref.offset;
#pragma unroll
      for (int i = 0; i < kBytes; i += kSize) {
        const uint32_t piece = i < valid ? __ldg(reinterpret_cast<const Piece*>(from + i)) : 0;
        words[s][i / 4] += piece << 8 * (i % 4);
      }
    }
#pragma unroll
    for (int s = 0; s < kBatch; ++s) {
      const uint32_t* w = words[s];
      if (offsets[s] >= 0) {
        *Shared<uint4>(layout.Swizzled(target + offsets[s])) = {w[0], w[1], w[2], w[3]};
      }
    }
  }
}

// Table entries are read ahead of the copies, which would otherwise each wait for theirs.
__device__ __forceinline__ void CopyVectors(const VectorLayout& layout, const ThreadVector& mine,
                                            const char* source, const PixelRef* slots, int count,
                                            int target) {
  constexpr int kBatch = 4;
  const int pixels = mine.valid > 0 ? INT_MAX : 0;
#pragma unroll 1
  for (int first = mine.first_slot; first < count; first += kBatch * layout.slots_at_once) {
    PixelRef refs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      refs[i] = slots[min(first + i * layout.slots_at_once, count - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      CopyAsync<kVectorBytes>(layout.Swizzled(target + refs[i].offset),
                              Advance(source, refs[i].pixel, layout.pixel_bytes),
                              InRange(refs[i].pixel, pixels),
                              first + i * layout.slots_at_once < count);
    }
  }
}

// Starts to fill the slots from a set's values. What does not exist becomes zeros.
template <typename T>
__device__ __forceinline__ void LoadVectors(const VectorLayout& layout, const ThreadVector& mine,
                                            const T* values, const PixelRef* slots, int count,
                                            int target) {
  using Piece = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  const char* source = KeepInRegisters(reinterpret_cast<const char*>(values) + mine.byte);
  target += mine.vector * kVectorBytes;
  if (layout.alignment == kVectorBytes) {
    CopyVectors(layout, mine, source, slots, count, target);
  } else if (layout.alignment == 8) {
    CopyPieces<8>(layout, mine, source, slots, count, target);
  } else if (sizeof(T) == 4 || layout.alignment == 4) {
    CopyPieces<4>(layout, mine, source, slots, count, target);
  } else if (layout.supergroup_bytes <= 3 * sizeof(T)) {
    AssemblePieces<Piece, 3 * sizeof(T)>(layout, mine, source, slots, count, target);
  } else {
    AssemblePieces<Piece, kVectorBytes>(layout, mine, source, slots, count, target);
  }
}

// Starts to copy a run of vectors.
template <int kBatch>
__device__ __forceinline__ void LoadRun(const char* source, int bytes, int target) {
  constexpr int kStep = kThreads * kVectorBytes;
#pragma unroll 1
  for (int first = FreshThreadIndex() * kVectorBytes; first < bytes; first += kBatch * kStep) {
#pragma unroll
    for (int i = 0; i < kBatch * kStep; i += kStep) {
      CopyAsync<kVectorBytes>(target + first + i, source + first + i, true, first + i < bytes);
    }
  }
}

// Starts to copy the label mask for each of a tile's rows. `bits` are those of a set and chunk.
__device__ __forceinline__ void LoadBits(const Tiling& t, const Patch* patches,
                                         const uint32_t* bits, int rows, int target) {
#pragma unroll 1
  for (int row = FreshThreadIndex(); row < rows; row += kThreads) {
    int patch = row;
    const int within = t.patch_rows.DivMod(patch);
    const int number = patch < t.tile_patches ? patches[patch].number : -1;
    CopyAsync<4>(target + 4 * row, bits + int64_t{number} * t.patch_rows + within, number >= 0);
  }
}

__device__ __forceinline__ void ClearZeros() {
  static_assert(kZeroBytes == 2 * kThreads);
  Shared<uint16_t>(0)[threadIdx.x] = 0;
}

}  // namespace rrconv::gemm
