// What the producers find out for a tile of patches: its pieces, as in boxes.h, and its rows.
#pragma once

#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/grouped/gemm/tile.cuh"
#include "cuda/grouped/gemm/wide/boxes.h"

namespace rrconv::wide {

// A tile has at most 32 patches. Each lane finds one, and the warp's rows and pieces ask for
// theirs.
class WarpPatches {
 public:
  __device__ __forceinline__ explicit WarpPatches(const Patch& own) : own_(own) {}

  // Of the n-th patch. The whole warp must call these.
  __device__ __forceinline__ Origin Source(int n) const { return OfLane(own_.src, n); }
  __device__ __forceinline__ Origin Destination(int n) const { return OfLane(own_.dst, n); }
  __device__ __forceinline__ int Number(int n) const { return OfLane(own_.number, n); }

 private:
  static __device__ __forceinline__ int OfLane(int value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }
  static __device__ __forceinline__ Origin OfLane(const Origin& o, int lane) {
    return {{OfLane(o.at[0], lane), OfLane(o.at[1], lane), OfLane(o.at[2], lane)},
            OfLane(o.image, lane)};
  }

  const Patch own_;
};

// A piece of a tile: where it starts in an array, and its offset among the tile's boxes.
struct Piece {
  Origin origin;
  int offset;

  // Piece `index` of a tile's source.
  static __device__ __forceinline__ Piece OfSource(const Tiling& t, const Boxes& boxes, int index,
                                                   const WarpPatches& patches) {
    const int first_slot = boxes.pieces.DivMod(index) * boxes.piece_slots;
    Origin origin = patches.Source(index);
    origin.at[2] += first_slot * t.axes[2].map.stride;
    return {origin, index * t.patch_bytes + first_slot * kSlotBytes};
  }

  __device__ __forceinline__ Piece Shifted(const int (&shift)[3]) const {
    Piece piece = *this;
#pragma unroll
    for (int i = 0; i < 3; ++i) piece.origin.at[i] += shift[i];
    return piece;
  }

  // Copies the plane that starts at `byte` of each pixel.
  __device__ __forceinline__ void Copy(const TensorMap& map, int set, int byte, int target,
                                       uint32_t barrier) const {
    const int image = map.steps(set, origin.image);
    CopyTensor(target + offset, &map.map, {byte, origin.at[2], origin.at[1], origin.at[0], image},
               barrier);
  }
};

// Where the vector with this SharedAddress has gone in its plane, if its tap counts. Otherwise
// zeros in the same bank, so that skipping a tap causes no bank conflict.
__device__ __forceinline__ uint32_t SwizzledOrZeros(uint32_t address, bool counts, uint32_t zeros) {
  const uint32_t swizzled = address ^ (address >> 3 & kSlotBytes - kVectorBytes);
  return counts ? swizzled : swizzled % kSlotBytes | zeros;
}

// A row of a tile: the pixel of its results, or -1, and its word of the label masks.
struct alignas(8) RowEntry {
  int pixel;
  uint32_t bits;
};

// Finds the word for row `row` of a tile, given its entry of the coordinate table.
class PatchRow {
 public:
  __device__ __forceinline__ PatchRow(const Tiling& t, int row, const RelativeCoord& entry,
                                      const WarpPatches& patches)
      : pixel_(Grid::Destination(t, 1).Pixel(patches.Destination(entry.patch), entry.at)),
        word_(int64_t{patches.Number(entry.patch) - int(entry.patch)} * t.patch_rows + row) {}

  // `bits` are the chunk's label masks. Without labels every tap counts.
  __device__ __forceinline__ RowEntry Entry(const Problem& p, const uint32_t* bits) const {
    RowEntry entry = {pixel_, pixel_ < 0 ? 0 : ~0u};
    const uint32_t* word = KeepInRegisters(bits + word_);
    if ((pixel_ >= 0) & p.labelled()) entry.bits = __ldg(word);
    return entry;
  }

 private:
  int pixel_;
  int64_t word_;
};

}  // namespace rrconv::wide
