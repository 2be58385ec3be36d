// Moves units between global and shared memory. A thread keeps to one unit of the slots.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::gemm {

struct ThreadUnit {
  int unit, first_slot;
  int byte;   // in a pixel
  int valid;  // how many bytes from there on belong to the bundle; may be negative

  // The slots start at byte `first_byte` of each bundle from `first_bundle` on.
  __device__ __forceinline__ ThreadUnit(const Units& u, int first_bundle, int first_byte) {
    first_slot = FreshThreadIndex();
    unit = u.per_slot.Peel(first_slot);
    if (first_slot >= u.slots_at_once) first_slot = 1 << 20;
    int bundle = unit;
    const int within = first_byte + u.per_bundle.Peel(bundle) * kUnitBytes;
    byte = (first_bundle + bundle) * u.bundle_bytes + within;
    valid = min(u.bundle_bytes - within, u.pixel_bytes - byte);
  }
};

template <int kPiece>
__device__ __forceinline__ void CopyPieces(const Units& u, const ThreadUnit& mine,
                                           const char* source, const Place* slots, int count,
                                           int target) {
#pragma unroll 1
  for (int slot = mine.first_slot; slot < count; slot += u.slots_at_once) {
    const Place place = slots[slot];
    const char* from = Advance(source, place.pixel, u.pixel_bytes);
#pragma unroll
    for (int i = 0; i < kUnitBytes; i += kPiece) {
      CopyAsync<kPiece>(u.Swizzled(target + place.offset) + i, from + i,
                        place.pixel >= 0 && i < mine.valid);
    }
  }
}

// Pieces too small for an asynchronous copy pass through registers, a few slots at a time. Only the
// first kBytes of a unit can be valid.
template <typename Piece, int kBytes>
__device__ __forceinline__ void AssemblePieces(const Units& u, const ThreadUnit& mine,
                                               const char* source, const Place* slots, int count,
                                               int target) {
  constexpr int kSize = sizeof(Piece), kBatch = kBytes / kSize > 4 ? 1 : 3;
#pragma unroll 1
  for (int first = mine.first_slot; first < count; first += kBatch * u.slots_at_once) {
    uint32_t words[kBatch][4] = {};
    int offsets[kBatch];
#pragma unroll
    for (int s = 0; s < kBatch; ++s) {
      const int slot = first + s * u.slots_at_once;
      const Place place = slot < count ? slots[slot] : Place{-1, -1};
      const char* from = Advance(source, place.pixel, u.pixel_bytes);
      const int valid = place.pixel >= 0 ? mine.valid : 0;
      offsets[s] = place.offset;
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
        *Shared<uint4>(u.Swizzled(target + offsets[s])) = {w[0], w[1], w[2], w[3]};
      }
    }
  }
}

// Table entries are read ahead of the copies, which would otherwise each wait for theirs.
__device__ __forceinline__ void CopyUnits(const Units& u, const ThreadUnit& mine,
                                          const char* source, const Place* slots, int count,
                                          int target) {
  constexpr int kBatch = 4;
  const int pixels = mine.valid > 0 ? INT_MAX : 0;
#pragma unroll 1
  for (int first = mine.first_slot; first < count; first += kBatch * u.slots_at_once) {
    Place places[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) places[i] = slots[min(first + i * u.slots_at_once, count - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      CopyAsync<kUnitBytes>(u.Swizzled(target + places[i].offset),
                            Advance(source, places[i].pixel, u.pixel_bytes),
                            InRange(places[i].pixel, pixels), first + i * u.slots_at_once < count);
    }
  }
}

// Starts to fill the slots from a set's values. What does not exist becomes zeros.
template <typename T>
__device__ __forceinline__ void LoadUnits(const Units& u, const ThreadUnit& mine, const T* values,
                                          const Place* slots, int count, int target) {
  using Piece = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;
  const char* source = Pinned(reinterpret_cast<const char*>(values) + mine.byte);
  target += mine.unit * kUnitBytes;
  if (u.alignment == kUnitBytes) {
    CopyUnits(u, mine, source, slots, count, target);
  } else if (u.alignment == 8) {
    CopyPieces<8>(u, mine, source, slots, count, target);
  } else if (sizeof(T) == 4 || u.alignment == 4) {
    CopyPieces<4>(u, mine, source, slots, count, target);
  } else if (u.bundle_bytes <= 3 * sizeof(T)) {
    AssemblePieces<Piece, 3 * sizeof(T)>(u, mine, source, slots, count, target);
  } else {
    AssemblePieces<Piece, kUnitBytes>(u, mine, source, slots, count, target);
  }
}

// Starts to copy a run of units.
template <int kBatch>
__device__ __forceinline__ void LoadRun(const char* source, int bytes, int target) {
  constexpr int kStep = kThreads * kUnitBytes;
#pragma unroll 1
  for (int first = FreshThreadIndex() * kUnitBytes; first < bytes; first += kBatch * kStep) {
#pragma unroll
    for (int i = 0; i < kBatch * kStep; i += kStep) {
      CopyAsync<kUnitBytes>(target + first + i, source + first + i, true, first + i < bytes);
    }
  }
}

// Starts to copy the survey's word for each of a tile's rows. `bits` are those of a set and chunk.
__device__ __forceinline__ void LoadBits(const Tiling& t, const Patch* patches,
                                         const uint32_t* bits, int rows, int target) {
#pragma unroll 1
  for (int row = FreshThreadIndex(); row < rows; row += kThreads) {
    int patch = row;
    const int within = t.patch_rows.Peel(patch);
    const int number = patch < t.tile_patches ? patches[patch].number : -1;
    CopyAsync<4>(target + 4 * row, bits + int64_t{number} * t.patch_rows + within, number >= 0);
  }
}

__device__ __forceinline__ void ClearZeros() {
  static_assert(kZeroBytes == 2 * kThreads);
  Shared<uint16_t>(0)[threadIdx.x] = 0;
}

}  // namespace rrconv::gemm
