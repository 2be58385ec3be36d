// Where a tile's patches, rows and slots are in the arrays.
//
// The position of a slot, a row or a pooling window relative to its patch is the same in every
// tile, so it is worked out once, into a table of `RelativeCoord`. Adding the origins of a tile's
// patches gives a `PixelRef` for each: the pixel to copy, and where in shared memory it goes.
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

struct alignas(16) RelativeCoord {
  int at[3];
  uint32_t offset : 24, patch : 8;
};

// A pixel, counted from the first of its set or -1 if there is none, and its place in shared
// memory.
struct alignas(8) PixelRef {
  int pixel, offset;
};

// One vector along the product's reduction (K) axis: what to add to a stage's and a row's offsets,
// and its tap's bit.
struct alignas(8) KOffset {
  int offset;
  uint32_t bit;
};

// `order` is null or lists the set's patches; only its first `count` entries are used.
__device__ __forceinline__ Patch FindPatch(const Tiling& t, const int* order, int index, int count,
                                           int stride_phase = 0) {
  if (index >= count) return {{{kNowhere}}, {{kNowhere}}, {{kNowhere}}, -1};
  if (order != nullptr) index = __ldg(order + index);
  Patch patch;
  patch.number = index;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const AxisMap& map = t.axes[i].map;
    const int along = t.axes[i].patches.DivMod(index), first = along * t.axes[i].patch;
    patch.pooled.at[i] = along * t.axes[i].pool_windows;
    const int phase = map.stride_phases.DivMod(stride_phase);
    patch.src.at[i] = map.origin + first * map.stride + (phase >= map.wrap);
    patch.dst.at[i] = map.first + first * map.step + phase;
  }
  patch.src.image = patch.dst.image = patch.pooled.image = index;
  return patch;
}

// The axis map's first tap in a chunk, along each axis.
struct Chunk {
  int first[3];

  __device__ __forceinline__ Chunk(const Tiling& t, int chunk) {
#pragma unroll
    for (int i = 2; i >= 0; --i) first[i] = t.axes[i].chunks.DivMod(chunk) * t.axes[i].chunk_taps;
  }

  // The kernel's tap that is this chunk's `tap`, or -1 if the window ends before it.
  __device__ __forceinline__ int KernelTap(const Problem& p, const Tiling& t, int tap,
                                           int stride_phase = 0) const {
    const int steps[3] = {p.height.taps * p.width.taps, p.width.taps, 1};
    const int sizes[3] = {p.depth.taps, p.height.taps, p.width.taps};
    int index = 0;
    bool exists = tap < t.chunk_taps;
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const AxisMap& map = t.axes[i].map;
      const int along = first[i] + t.axes[i].chunk_taps.DivMod(tap);
      const int phase = map.stride_phases.DivMod(stride_phase);
      const int in_window = map.first_tap + phase + (along + (phase >= map.wrap)) * map.tap_step;
      exists &= along < map.taps && in_window < sizes[i];
      index += in_window * steps[i];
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
    for (int i = 2; i >= 0; --i) at[i] = t.axes[i].patch.DivMod(row);
    patch = row;
  }

  // Its offset is that of the slot that the row's first tap reads.
  __device__ __forceinline__ RelativeCoord Coord(const Tiling& t) const {
    if (patch >= t.tile_patches) return {{kNowhere}};
    RelativeCoord entry;
    int offset = patch * t.patch_bytes;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      entry.at[i] = at[i] * t.axes[i].map.step;
      offset += at[i] * t.axes[i].slot_bytes;
    }
    entry.offset = offset;
    entry.patch = patch;
    return entry;
  }
};

__device__ __forceinline__ RelativeCoord SlotCoord(const Tiling& t, int slot) {
  RelativeCoord entry;
  int offset = 0;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const TiledAxis& axis = t.axes[i];
    int phase = axis.box.DivMod(slot);
    offset += phase * axis.slot_bytes;
    const int index = axis.extent.DivMod(phase);
    entry.at[i] = index * axis.map.stride + phase * axis.map.dilation;
  }
  entry.offset = offset + slot * t.patch_bytes;
  entry.patch = slot;
  return entry;
}

// The offset is the pooling window's first row.
__device__ __forceinline__ RelativeCoord PoolWindowCoord(const Tiling& t, const Pooling& pooling,
                                                         int pool_window) {
  const int strides[3] = {pooling.depth.stride, pooling.height.stride, pooling.width.stride};
  RelativeCoord entry;
#pragma unroll
  for (int i = 2; i >= 0; --i) entry.at[i] = t.axes[i].pool_windows.DivMod(pool_window);
  entry.patch = pool_window;
#pragma unroll
  for (int i = 0; i < 3; ++i)
    pool_window = pool_window * t.axes[i].patch + entry.at[i] * strides[i];
  entry.offset = pool_window;
  return entry;
}

// The pixels of one side of the axis maps. `per_image` is 0 for an array that a set's images share.
struct Grid {
  int sizes[3], shift[3], per_image;

  static __device__ __forceinline__ Grid Source(const Tiling& t, const Chunk& chunk,
                                                int per_image) {
    Grid grid;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      grid.sizes[i] = t.axes[i].map.src_size;
      grid.shift[i] = chunk.first[i] * t.axes[i].map.dilation;
    }
    if (t.flat) {
      grid.shift[2] += grid.shift[0] + grid.shift[1];
      grid.shift[0] = grid.shift[1] = 0;
    }
    grid.per_image = per_image;
    return grid;
  }

  static __device__ __forceinline__ Grid Destination(const Tiling& t, int per_image) {
    return {
        {t.axes[0].map.dst_size, t.axes[1].map.dst_size, t.axes[2].map.dst_size}, {}, per_image};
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

// The calling thread's share of a coordinate table. Its first kAhead entries are read on
// construction, so that they can be on their way while the patches are found.
template <int kAhead>
class CoordLoader {
 public:
  __device__ __forceinline__ CoordLoader(const RelativeCoord* coords, int count)
      : coords_(reinterpret_cast<const uint4*>(coords)), count_(count) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (threadIdx.x + i * kThreads < count) ahead_[i] = coords_[threadIdx.x + i * kThreads];
    }
  }

  // The block fills `refs` with `ref(entry, index)`.
  template <typename MakeRef>
  __device__ __forceinline__ void Find(PixelRef* refs, MakeRef ref) const {
    const auto find = [&](uint4 bits, int index) {
      refs[index] = ref(reinterpret_cast<const RelativeCoord&>(bits), index);
    };
    int index = threadIdx.x;
#pragma unroll
    for (int i = 0; i < kAhead; ++i, index += kThreads) {
      if (index < count_) find(ahead_[i], index);
    }
#pragma unroll 1
    for (; index < count_; index += kThreads) find(coords_[index], index);
  }

  // With the coordinate table's own offsets.
  __device__ __forceinline__ void Find(PixelRef* refs, const Patch* patches, Origin Patch::* side,
                                       const Grid& grid) const {
    Find(refs, [&](const RelativeCoord& entry, int) {
      return PixelRef{grid.Pixel(patches[entry.patch].*side, entry.at),
                      static_cast<int>(entry.offset)};
    });
  }

 private:
  const uint4* coords_;
  int count_;
  uint4 ahead_[kAhead];
};

// The offset if the tap counts. Otherwise that of zeros in the same shared-memory bank, so that
// skipping a tap causes no bank conflict.
__device__ __forceinline__ int OrZeros(int offset, bool counts) {
  return counts ? offset : offset & 127;
}

__device__ __forceinline__ bool ListsRows(const LabelMasks& masks, const Tiling& t) {
  return t.may_list_rows && __ldg(masks.listed);
}

// The patches, or if `listed` the rows, of one set of the label masks.
struct WorkList {
  const int* order;  // null unless the tiling sorts
  int busy;
  bool listed;

  __device__ __forceinline__ WorkList(const LabelMasks& masks, const Tiling& t, int set)
      : order(masks.order ? masks.order + set * masks.order_size : nullptr),
        busy(order ? __ldg(masks.busy + set) : t.set_patches),
        listed(ListsRows(masks, t)) {}
};

}  // namespace rrconv::gemm
