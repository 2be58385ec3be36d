// How the gemm family cuts up space and channels.
//
// A *row* of the matrix product is a destination pixel. Rows come in rectangular *patches*, and a
// block's *tile* is a list of patches, so that work can be skipped patch by patch. The window is
// cut into *chunks* of at most 31 taps, so that one word says which of them count for a row. The
// source pixels that a patch reads through a chunk are its *box*; each lies in a *slot* of shared
// memory, as a few 16-byte *units* of channels. Every tap reads the same box at its own offset.
// With pooling, a patch holds whole pooling windows, its *cells*.
#pragma once

#include <array>
#include <vector>

#include "cuda/common/index.h"

namespace rrconv::gemm {

constexpr int kThreads = 128, kWarps = 4, kUnitBytes = 16, kMaxChunkTaps = 31, kMaxPoolTaps = 64,
              kMaxTileRows = 256;

// Index i of a walk along an axis is destination position first + i * step. Its tap t reads source
// position origin + i * stride + t * dilation through the kernel's tap first_tap + t * tap_step.
struct Walk {
  int count, first, step, dst_size;
  int origin, stride, dilation, src_size;
  int taps, first_tap, tap_step;
};
using Walks = std::array<Walk, 3>;

// Walks that together visit each destination pixel once. There is one, except that a strided input
// gradient has one for each remainder of the position, since each meets its own taps.
std::vector<Walks> FindWalks(const Problem& p);

// Along an axis, a box is `phases` runs of `extent` slots. The positions in a run are a stride
// apart, so that neighbouring rows read neighbouring slots whatever the stride.
struct TiledAxis {
  Walk walk;
  Divisor patch, patches;      // indices in a patch, and patches along the axis
  Divisor chunk_taps, chunks;  // likewise for taps
  Divisor extent, box;         // box = phases * extent
  int slot_bytes;              // from one slot to the next along the axis
  Divisor cells;               // pooling windows in a patch
};

struct Tiling {
  TiledAxis axes[3];
  Divisor patch_rows;
  int patch_slots, patch_bytes;
  int tile_patches, set_patches;
  int chunks, chunk_taps;
  int tap_offsets[kMaxChunkTaps];  // from the slot of a row's first tap, in bytes

  RR_HOST_DEVICE int tiles() const { return CeilDiv(set_patches, tile_patches); }
  RR_HOST_DEVICE int slots() const { return tile_patches * patch_slots; }
  RR_HOST_DEVICE int cells() const {
    return tile_patches * axes[0].cells * axes[1].cells * axes[2].cells;
  }
  RR_HOST_DEVICE int box_bytes() const { return tile_patches * patch_bytes; }
  RR_HOST_DEVICE int64_t set_rows() const { return int64_t{set_patches} * patch_rows; }
};

using Extents = std::array<int, 3>;

// A chunk of at most `most` taps.
Extents ChunkShape(const Walks& walks, int most);

// Shapes of chunks that are worth trying, the largest first.
std::vector<Extents> ChunkShapes(const Walks& walks);

// How much more of a masked problem must be computed for its patches being this large, as a guess.
double Coarseness(const Problem& p, const Tiling& tiling);

// Groups too narrow for a matrix instruction are merged into *bundles* with block-diagonal weights.
struct Bundling {
  int bundles;
  int src, dst;  // channels in a bundle; the last bundle may have fewer
};
// The source's channels are padded to a multiple of `src_multiple`, and the destination's of 8.
Bundling Bundle(const Problem& p, bool transposed, int src_multiple);

// An odd number of units from slot to slot puts any 8 neighbouring slots in different banks.
RR_HOST_DEVICE constexpr int Pitch(int units) { return (units | 1) * kUnitBytes; }

// Which bytes of a pixel the units of a slot hold: `per_bundle` units from each of some bundles.
struct Units {
  Divisor per_slot, per_bundle;
  int bundle_bytes, pixel_bytes;
  int alignment;  // of every unit in global memory
  int slots_at_once;
  int pitch, swizzle = 0;

  Units() = default;
  Units(int bundles, int per_bundle, int bundle_bytes, int pixel_bytes);

  // Slots of 2, 4 or 8 units can do without padding if their units trade places. Copies then fill
  // them several times faster, and an address takes two more instructions.
  void PreferSwizzle();
  RR_HOST_DEVICE int Swizzled(int offset) const { return offset ^ (offset >> 3 & swizzle); }
};

// Tilings that are worth trying for tiles of `rows` rows. A tile takes `copies` boxes and
// `entry_bytes` of tables for each slot, within `bytes` in all.
struct TileLimits {
  int rows, copies, entry_bytes, bytes;
};
std::vector<Tiling> Tilings(const Problem& p, const Walks& walks, const Extents& chunk,
                            const Units& units, const TileLimits& limits);

}  // namespace rrconv::gemm
