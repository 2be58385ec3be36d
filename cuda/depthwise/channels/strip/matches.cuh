// A warp compares the labels of one entry of the table, with lane i standing for pixel i and for
// source column i.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/strip/strip.h"

namespace rrconv::strip {

constexpr int kRowsAtOnce = 8;

// What an entry's geometry leaves for its labels to decide.
struct alignas(16) Geometry {
  int64_t dst_label, src_label;  // the indices for pixel 0, and for column 0 in the first row
  uint16_t row_begin, row_end;   // the rows inside both the window and the image
  uint32_t columns;              // a bit for each that exists, and likewise
  uint32_t taps, pixels;
};

// Reads the labels of a source column from the top. It repeats the last row, so that no load or
// store needs a condition.
template <typename Label>
class ColumnReader {
 public:
  __device__ __forceinline__ ColumnReader(const Label* first, int64_t pitch, int rows)
      : first_(KeepInRegisters(first)), pitch_(pitch), last_((rows - 1) * pitch_) {}

  __device__ __forceinline__ void Read(Label (&labels)[kRowsAtOnce]) {
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      labels[r] = __ldg(first_ + offset_);
      offset_ = min(offset_ + pitch_, last_);
    }
  }

 private:
  const Label* first_;
  uint32_t pitch_, last_, offset_ = 0;
};

template <typename Label>
__device__ __forceinline__ bool AllAre(ColumnReader<Label> column, Range rows, Label label) {
  Label differences = 0;
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += kRowsAtOnce) {
    Label seen[kRowsAtOnce];
    column.Read(seen);
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) differences |= seen[r] ^ label;
  }
  return differences == 0;
}

// Writes this lane's masks, and returns the rows from its first match to its last. `label` is that
// of the lane's pixel, and `met` has the pixels that its column meets.
template <typename Label>
__device__ __forceinline__ Range MatchRows(const Plan& plan, ColumnReader<Label> column, Range rows,
                                           Label label, uint32_t live, uint32_t met,
                                           uint16_t* masks) {
  const int lane = threadIdx.x % 32, first_pixel = FirstPixel(plan.chunk_width, lane);
  const int mask_pitch = MaskVectors(plan.chunk_width) * 8;
  Range found = {plan.rows, 0};
#pragma unroll 1
  for (int row = rows.begin; row < rows.end; row += kRowsAtOnce) {
    Label seen[kRowsAtOnce];
    column.Read(seen);
    uint32_t matches[kRowsAtOnce] = {}, matched = 0;
    // One round for each distinct label of the strip.
    for (uint32_t rest = live; rest != 0;) {
      const Label wanted = __shfl_sync(kAllLanes, label, 31 - __clz(rest));
      const uint32_t pixels = __ballot_sync(kAllLanes, label == wanted);
      const uint32_t mask = Spread((pixels & met) >> first_pixel);
#pragma unroll
      for (int r = 0; r < kRowsAtOnce; ++r) matches[r] = seen[r] == wanted ? mask : matches[r];
      rest &= ~pixels;
    }
#pragma unroll
    for (int r = 0; r < kRowsAtOnce; ++r) {
      uint16_t* address = Advance(masks, min(row + r, rows.end - 1), 2 * mask_pitch);
      if (lane < mask_pitch) *address = matches[r];
      matched += min(matches[r], 1u) << r;
    }
    if (matched)
      found = {min(found.begin, row + __ffs(matched) - 1),
               min(rows.end, row + 32 - __clz(matched))};
  }
  return found;
}

// What the labels decide of an entry.
struct Matches {
  uint32_t live, columns, rows;
};

// Bit t says that this lane's column meets pixel t, which it does through tap lane - t.
__device__ __forceinline__ uint32_t PixelsMet(const Geometry& geometry, uint32_t live) {
  const int lane = threadIdx.x % 32;
  return geometry.columns >> lane & 1 ? __brev(geometry.taps) >> (31 - lane) & live : 0;
}

__device__ __forceinline__ bool HasEveryPair(const Geometry& geometry, int width, uint32_t live) {
  return geometry.columns == Range{0, Columns(width)}.Bits() &&
         geometry.taps == Range{0, width}.Bits() && live == Range{0, kStrip}.Bits();
}

// The warp writes an entry's masks.
template <typename Label>
__device__ __forceinline__ Matches MatchChunk(const Plan& plan, const Geometry& geometry,
                                              uint16_t* masks) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, mask_pitch = MaskVectors(plan.chunk_width) * 8;
  const bool has_pixel = geometry.pixels >> lane & 1, has_column = geometry.columns >> lane & 1;
  Label label = 0;
  if (p.labelled() && has_pixel) {
    label = __ldg(static_cast<const Label*>(plan.g.dst.labels) + geometry.dst_label +
                  lane * plan.across.dst);
  }
  const uint32_t live = __ballot_sync(kAllLanes, has_pixel && !IsPad(p, label));
  if (geometry.columns == 0) return {live};

  const uint32_t met = PixelsMet(geometry, live);
  const int column_index = has_column ? lane : 31 - __clz(geometry.columns);
  Range rows = {geometry.row_begin, geometry.row_end};
  const ColumnReader<Label> column(static_cast<const Label*>(plan.g.src.labels) +
                                       geometry.src_label + column_index * plan.across.src,
                                   plan.row_pixels, rows.end - rows.begin);
  bool whole = HasEveryPair(geometry, plan.chunk_width, live);
  if (p.labelled() && whole) {
    const Label only = __shfl_sync(kAllLanes, label, 0);
    whole = __all_sync(kAllLanes, !has_pixel || label == only) &&
            __all_sync(kAllLanes, AllAre(column, rows, only));
  }
  uint32_t columns;
  if (p.labelled() && !whole) {
    rows = MatchRows(plan, column, rows, label, live, met, masks);
    columns = __ballot_sync(kAllLanes, rows.begin < rows.end);
    rows = {__reduce_min_sync(kAllLanes, rows.begin), __reduce_max_sync(kAllLanes, rows.end)};
  } else {
    if (lane < mask_pitch) *masks = Spread(met >> FirstPixel(plan.chunk_width, lane));
    columns = __ballot_sync(kAllLanes, met) | (whole ? Entry::kWhole : 0);
  }
  return {live, columns, rows.begin | uint32_t(rows.end) << 16};
}

// The same for 32-bit labels and a chunk that is kSide wide and at most that high. A lane then
// holds its whole column, and the labels of all the pixels that it meets, and compares each pair.
template <int kSide>
__device__ __forceinline__ Matches MatchSmallChunk(const Plan& plan, const Geometry& geometry,
                                                   uint16_t* masks) {
  static_assert(Spread((1u << kSide) - 1) == (1u << kSide) - 1);
  constexpr int kMaskPitch = MaskVectors(kSide) * 8;
  const int lane = threadIdx.x % 32, first_pixel = FirstPixel(kSide, lane);
  const int rows = geometry.row_end - geometry.row_begin;
  const bool has_pixel = geometry.pixels >> lane & 1, has_column = geometry.columns >> lane & 1;
  const int* pixel = Advance(static_cast<const int*>(plan.g.dst.labels) + geometry.dst_label, lane,
                             plan.across.dst * sizeof(int));
  const int* column = Advance(static_cast<const int*>(plan.g.src.labels) + geometry.src_label, lane,
                              plan.across.src * sizeof(int));
  const int label = has_pixel ? __ldg(pixel) : 0;
  int seen[kSide];
#pragma unroll
  for (int r = 0; r < kSide; ++r, column += plan.row_pixels) {
    seen[r] = has_column && r < rows ? __ldg(column) : 0;
  }
  const uint32_t live = __ballot_sync(kAllLanes, has_pixel && !IsPad(plan.p, label));
  if (geometry.columns == 0) return {live};

  uint32_t matches[kSide] = {};
#pragma unroll
  for (int t = 0; t < kSide; ++t) {
    const int wanted = __shfl_sync(kAllLanes, label, first_pixel + t);
#pragma unroll
    for (int r = 0; r < kSide; ++r) {
      if (seen[r] == wanted) matches[r] |= 1u << t;
    }
  }
  const uint32_t met = PixelsMet(geometry, live) >> first_pixel;
  constexpr uint32_t kSomeDiffer = 1u << kSide;
  uint32_t found = 0;  // a bit for each row with a match, and kSomeDiffer
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    matches[r] &= met;
    if (r < rows) found |= min(matches[r], 1u) << r | (matches[r] != met ? kSomeDiffer : 0);
  }
  const uint32_t columns = __ballot_sync(kAllLanes, found % kSomeDiffer);
  found = __reduce_or_sync(kAllLanes, found);
  const bool whole = found < kSomeDiffer && HasEveryPair(geometry, kSide, live);
  found %= kSomeDiffer;
  if (found == 0) return {live};

  // A whole entry has one row of masks, in the place of the window's first.
  masks += whole ? 0 : geometry.row_begin * kMaskPitch;
#pragma unroll
  for (int r = 0; r < kSide; ++r) {
    if (lane < kMaskPitch && r < (whole ? 1 : rows)) masks[r * kMaskPitch] = matches[r];
  }
  const uint32_t begin = geometry.row_begin + __ffs(found) - 1,
                 end = geometry.row_begin + 32 - __clz(found);
  return {live, columns | (whole ? Entry::kWhole : 0), begin | end << 16};
}

}  // namespace rrconv::strip
