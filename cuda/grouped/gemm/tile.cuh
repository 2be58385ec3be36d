// Where a tile's patches, rows and slots are in the arrays.
//
// A *chart* says where each slot, row or cell lies relative to its patch, and holds for
// every tile. Adding the patches' origins to it gives a tile's *places*.
#pragma once

#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::gemm {

struct alignas(16) Origin {
  int at[3], image;
};

struct Patch {
  Origin src, dst, pooled;
  int number;  // in its set, or -1 past the end of the list
};
static_assert(sizeof(Patch) == kPatchBytes);

struct alignas(16) ChartEntry {
  int at[3];
  uint32_t offset : 24, patch : 8;
};

// A pixel, counted from the first of its set or -1 if there is none, and its place in shared
// memory.
struct alignas(8) Place {
  int pixel, offset;
};

// One unit of a forward sum: what to add to a stage's and a row's offsets, and its tap's bit.
struct alignas(8) Term {
  int offset;
  uint32_t bit;
};

// A depth that is outside every array. Added to a position or to itself, it still is.
constexpr int kNowhere = -(1 << 30);

// `order` is null or lists the set's patches; only its first `count` entries are used.
__device__ __forceinline__ Patch FindPatch(const Tiling& t, const int* order, int index,
                                           int count) {
  if (index >= count) return {{{kNowhere}}, {{kNowhere}}, {{kNowhere}}, -1};
  if (order != nullptr) index = __ldg(order + index);
  Patch patch;
  patch.number = index;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const Walk& walk = t.axes[i].walk;
    const int place = t.axes[i].patches.Peel(index), first = place * t.axes[i].patch;
    patch.pooled.at[i] = place * t.axes[i].cells;
    patch.src.at[i] = walk.origin + first * walk.stride;
    patch.dst.at[i] = walk.first + first * walk.step;
  }
  patch.src.image = patch.dst.image = patch.pooled.image = index;
  return patch;
}

// The walk's first tap in a chunk, along each axis.
struct Chunk {
  int first[3];

  __device__ __forceinline__ Chunk(const Tiling& t, int chunk) {
#pragma unroll
    for (int i = 2; i >= 0; --i) first[i] = t.axes[i].chunks.Peel(chunk) * t.axes[i].chunk_taps;
  }

  // The kernel's tap that is this chunk's `tap`, or -1 if the window ends before it.
  __device__ __forceinline__ int KernelTap(const Problem& p, const Tiling& t, int tap) const {
    const int steps[3] = {p.height.taps * p.width.taps, p.width.taps, 1};
    int index = 0;
    bool exists = tap < t.chunk_taps;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const Walk& walk = t.axes[i].walk;
      const int along = first[i] + t.axes[i].chunk_taps.Peel(tap);
      exists &= along < walk.taps;
      index += (walk.first_tap + along * walk.tap_step) * steps[i];
    }
    return exists ? index : -1;
  }
};

// A row of a tile.
struct Row {
  int patch;  // in the tile; may be past its last
  int at[3];  // in the patch

  __device__ __forceinline__ Row(const Tiling& t, int row) {
#pragma unroll
    for (int i = 2; i >= 0; --i) at[i] = t.axes[i].patch.Peel(row);
    patch = row;
  }

  // Its offset is that of the slot that the row's first tap reads.
  __device__ __forceinline__ ChartEntry Chart(const Tiling& t) const {
    if (patch >= t.tile_patches) return {{kNowhere}};
    ChartEntry entry;
    int offset = patch * t.patch_bytes;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      entry.at[i] = at[i] * t.axes[i].walk.step;
      offset += at[i] * t.axes[i].slot_bytes;
    }
    entry.offset = offset;
    entry.patch = patch;
    return entry;
  }
};

__device__ __forceinline__ ChartEntry ChartSlot(const Tiling& t, int slot) {
  ChartEntry entry;
  int offset = 0;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const TiledAxis& axis = t.axes[i];
    int phase = axis.box.Peel(slot);
    offset += phase * axis.slot_bytes;
    const int index = axis.extent.Peel(phase);
    entry.at[i] = index * axis.walk.stride + phase * axis.walk.dilation;
  }
  entry.offset = offset + slot * t.patch_bytes;
  entry.patch = slot;
  return entry;
}

// The offset is the cell's first row.
__device__ __forceinline__ ChartEntry ChartCell(const Tiling& t, const Pooling& pooling, int cell) {
  const int strides[3] = {pooling.depth.stride, pooling.height.stride, pooling.width.stride};
  ChartEntry entry;
#pragma unroll
  for (int i = 2; i >= 0; --i) entry.at[i] = t.axes[i].cells.Peel(cell);
  entry.patch = cell;
#pragma unroll
  for (int i = 0; i < 3; ++i) cell = cell * t.axes[i].patch + entry.at[i] * strides[i];
  entry.offset = cell;
  return entry;
}

// The pixels of one side of the walks. `per_image` is 0 for an array that a set's images share.
struct Grid {
  int sizes[3], shift[3], per_image;

  static __device__ __forceinline__ Grid Source(const Tiling& t, const Chunk& chunk,
                                                int per_image) {
    Grid grid;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      grid.sizes[i] = t.axes[i].walk.src_size;
      grid.shift[i] = chunk.first[i] * t.axes[i].walk.dilation;
    }
    grid.per_image = per_image;
    return grid;
  }

  static __device__ __forceinline__ Grid Destination(const Tiling& t, int per_image) {
    return {
        {t.axes[0].walk.dst_size, t.axes[1].walk.dst_size, t.axes[2].walk.dst_size}, {}, per_image};
  }

  static __device__ __forceinline__ Grid Pooled(const Pooling& pooling) {
    return {{pooling.depth.out, pooling.height.out, pooling.width.out}, {}, 1};
  }

  // -1 if the position is outside.
  __device__ __forceinline__ int Pixel(const Origin origin, const int (&at)[3]) const {
    bool inside = true;
    unsigned pixel = origin.image * per_image;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int position = origin.at[i] + at[i] + shift[i];
      inside &= InRange(position, sizes[i]);
      pixel = pixel * sizes[i] + position;
    }
    return inside ? static_cast<int>(pixel) : -1;
  }
};

// The calling thread's share of a chart. Its first kAhead entries are read on construction, so that
// they can be on their way while the patches are found.
template <int kAhead>
class ChartShare {
 public:
  __device__ __forceinline__ ChartShare(const ChartEntry* chart, int count)
      : chart_(reinterpret_cast<const uint4*>(chart)), count_(count) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (threadIdx.x + i * kThreads < count) ahead_[i] = chart_[threadIdx.x + i * kThreads];
    }
  }

  // The block fills `places` with `place(entry, index)`.
  template <typename MakePlace>
  __device__ __forceinline__ void Find(Place* places, MakePlace place) const {
    const auto find = [&](uint4 bits, int index) {
      places[index] = place(reinterpret_cast<const ChartEntry&>(bits), index);
    };
    int index = threadIdx.x;
#pragma unroll
    for (int i = 0; i < kAhead; ++i, index += kThreads) {
      if (index < count_) find(ahead_[i], index);
    }
#pragma unroll 1
    for (; index < count_; index += kThreads) find(chart_[index], index);
  }

  // With the chart's own offsets.
  __device__ __forceinline__ void Find(Place* places, const Patch* patches, Origin Patch::* side,
                                       const Grid& grid) const {
    Find(places, [&](const ChartEntry& entry, int) {
      return Place{grid.Pixel(patches[entry.patch].*side, entry.at),
                   static_cast<int>(entry.offset)};
    });
  }

 private:
  const uint4* chart_;
  int count_;
  uint4 ahead_[kAhead];
};

// The offset if the tap counts. Otherwise that of zeros in the same bank.
__device__ __forceinline__ int OrZeros(int offset, bool counts) {
  return counts ? offset : offset & 127;
}

}  // namespace rrconv::gemm
