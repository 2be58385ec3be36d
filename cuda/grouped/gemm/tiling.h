// How the gemm family cuts up space and channels.
//
// A *row* of the matrix product is a destination pixel. Rows come in rectangular *patches*, and a
// block's *tile* is a list of patches, so that work can be skipped patch by patch. The window is
// cut into *chunks* of at most 31 taps, so that one word says which of them count for a row.
//
//   . . . . . .      o  a patch of 2x4 pixels
//   . o o o o .      .  the rest of its *box*: the source pixels that it reads through a 3x3 chunk
//   . o o o o .
//   . . . . . .
//
// Each pixel of a box lies in a *slot* of shared memory, as a few 16-byte *vectors* of channels.
// Every tap reads the same box at its own offset. With pooling, a patch holds whole pooling
// windows.
//
// Where the masks of labels keep taps from crossing the edges, a tiling can also be *flat*: it
// takes all pixels of a set as one line, in the order of memory. Any image then fills its tiles.
#pragma once

#include <array>
#include <vector>

#include "cuda/common/index.h"

namespace rrconv::gemm {

constexpr int kThreads = 128, kWarps = 4, kVectorBytes = 16, kMaxChunkTaps = 31, kMaxPoolTaps = 64,
              kMaxTileRows = 256;

// The labels of this many taps are loaded together.
constexpr int kTapsAtOnce = 9;

// Along one axis, index i is destination position first + i * step. Its tap t reads
// source position origin + i * stride + t * dilation through the kernel's tap first_tap + t *
// tap_step.
//
// A strided input gradient meets other taps in each *stride phase*, which is position % stride. One
// map may stand for all phases of its axis. Phase r then adds r to the position and to the tap,
// except that from phase `wrap` on the taps are a stride earlier and the sources one position
// later.
struct AxisMap {
  int count, first, step, dst_size;
  int origin, stride, dilation, src_size;
  int taps, first_tap, tap_step;
  FastDivisor stride_phases = 1;
  int wrap = 1;
};
using AxisMaps = std::array<AxisMap, 3>;

// Which axes of a strided input gradient get one map for all their stride phases: none, those whose
// phases have as many taps, or all without dilation, whose windows are lengthened with zeros to
// suit.
enum class Joining { kNone, kEqualPhases, kPaddedPhases };

// Maps that together visit each destination pixel once. Only a strided input gradient has several.
std::vector<AxisMaps> MapAxes(const Problem& p, Joining joining);

// Under a stride that is longer than the window, no tap reaches some phases. This removes their
// maps unless they are all, and says whether there were any.
bool DropUnreachedPhases(std::vector<AxisMaps>& launches);

inline int StridePhases(const AxisMaps& maps) {
  return maps[0].stride_phases * maps[1].stride_phases * maps[2].stride_phases;
}

// Along an axis, a box is `phases` runs of `extent` slots. The positions in a run are a stride
// apart, so that neighbouring rows read neighbouring slots whatever the stride.
struct TiledAxis {
  AxisMap map;
  FastDivisor patch, patches;      // indices in a patch, and patches along the axis
  FastDivisor chunk_taps, chunks;  // likewise for taps
  FastDivisor extent, box;         // box = phases * extent
  int slot_bytes;                  // from one slot to the next along the axis
  FastDivisor pool_windows;        // pooling windows in a patch
};

struct Tiling {
  // If flat, the last axis is the line. The others have one position, and taps that step along it.
  TiledAxis axes[3];
  bool flat;
  AxisMap image_maps[3];  // those of the axes, unless they are flat
  FastDivisor patch_rows;
  int patch_slots, patch_bytes;
  int tile_patches, set_patches;  // in each stride phase
  FastDivisor stride_phases;
  int chunks, chunk_taps;
  int tap_offsets[kMaxChunkTaps];  // from the slot of a row's first tap, in bytes
  // From the source pixel of a chunk's first tap to that of each. These may wrap, as may the first.
  uint32_t tap_pixels[RoundUp(kMaxChunkTaps, kTapsAtOnce)];
  // For each axis: the bits of the taps that come first along it, and the shift to the next ones.
  uint32_t first_taps[3];
  int tap_shifts[3];
  bool sorts;  // whether the patches that the pad label leaves busy are listed first
  // Whether the kernel can also work from a list of single rows, where few in each patch are busy.
  bool may_list_rows;

  RR_HOST_DEVICE int tiles() const { return CeilDiv(set_patches, tile_patches); }
  RR_HOST_DEVICE int slots() const { return tile_patches * patch_slots; }
  RR_HOST_DEVICE int pool_windows() const {
    return tile_patches * axes[0].pool_windows * axes[1].pool_windows * axes[2].pool_windows;
  }
  RR_HOST_DEVICE int box_bytes() const { return tile_patches * patch_bytes; }
  RR_HOST_DEVICE int64_t set_rows() const { return int64_t{set_patches} * patch_rows; }
};

using Extents = std::array<int, 3>;

// A chunk of at most `most` taps.
Extents ChunkShape(const AxisMaps& maps, int most);

// Shapes of chunks that are worth trying, the largest first.
std::vector<Extents> ChunkShapes(const AxisMaps& maps);

// How much more of a masked problem must be computed for its patches being this large, as a guess.
double MaskOverhead(const Problem& p, const Tiling& tiling);

// Groups too narrow for a matrix instruction are merged into *supergroups* with block-diagonal
// weights.
struct GroupMerge {
  int supergroups;
  int src, dst;  // channels in a supergroup; the last supergroup may have fewer
};
// The channels of each side are padded to a multiple.
GroupMerge MergeGroups(const Problem& p, bool transposed, int src_multiple, int dst_multiple = 8);

// An odd number of vectors from slot to slot puts any 8 neighbouring slots in different banks.
RR_HOST_DEVICE constexpr int Pitch(int vectors) { return (vectors | 1) * kVectorBytes; }

// Which bytes of a pixel the vectors of a slot hold: `per_supergroup` vectors from each of some
// supergroups.
struct VectorLayout {
  FastDivisor per_slot, per_supergroup;
  int supergroup_bytes, pixel_bytes;
  int alignment;  // of every vector in global memory
  int slots_at_once;
  int pitch, swizzle = 0;

  VectorLayout() = default;
  VectorLayout(int supergroups, int per_supergroup, int supergroup_bytes, int pixel_bytes);

  // Slots of 2, 4 or 8 vectors can do without padding if their vectors trade places. Copies then
  // fill them several times faster, and an address takes two more instructions.
  void PreferSwizzle();
  RR_HOST_DEVICE int Swizzled(int offset) const { return offset ^ (offset >> 3 & swizzle); }
};

// Tilings that are worth trying for tiles of `rows` rows. A tile takes `copies` boxes and
// `entry_bytes` of tables for each slot, within `bytes` in all.
struct TileLimits {
  int rows, copies, entry_bytes, bytes;
};
std::vector<Tiling> Tilings(const Problem& p, const AxisMaps& maps, const Extents& chunk,
                            const VectorLayout& vectors, const TileLimits& limits);

}  // namespace rrconv::gemm
