// Brings the stencil family's tiles and halos to shared memory, and looks at their labels. What
// lies outside the image becomes zeros, labels too. So do all labels of a call that has none.
#pragma once

#include "cuda/depthwise/pixels/stencil/tile.cuh"

namespace rrconv::stencil {

// Some rows of a plane of an array, and their place in shared memory.
struct Rectangle {
  const char* plane;
  int height, width;  // of the plane; one in the padding has no rows
  int top, left, rows;
  int offset;
};

// These copy 32-bit words, so that a float64 is two channels to them. Here a lane takes the same
// *piece*, of kPiece elements, in several rows. A half quad lands in the first bytes of its place.
template <int kChannels, int kColumns, int kElementBytes, int kPiece = kQuad>
__device__ __forceinline__ void StartPieces(const Rectangle& r) {
  constexpr int kRowPieces = kColumns * kChannels / kPiece, kAtOnce = Max(32 / kRowPieces, 1);
  constexpr int kPitch = Pitch(kColumns * kChannels), kBatch = 4;
  const int lane = Lane(), row = lane / kRowPieces, width = r.width * kChannels;
#pragma unroll 1
  for (int start = 0; start < kRowPieces; start += 32) {
    const int piece = start + lane % kRowPieces, first = r.left * kChannels + piece * kPiece;
    const int height = InRange(first, width) ? r.height : 0;
    const char* source = r.plane + (int64_t{r.top + row} * width + first) * kElementBytes;
    int y = r.top + row, offset = r.offset + row * kPitch + piece * kPiece * sizeof(float);
    const int rows = row < kAtOnce && piece < kRowPieces ? r.rows - row : 0;
#pragma unroll 1
    for (int left = rows; left > 0; left -= kBatch * kAtOnce) {
#pragma unroll
      for (int i = 0; i < kBatch * kAtOnce; i += kAtOnce) {
        CopyAsync<kPiece * kElementBytes>(offset + i * kPitch,
                                          Advance(source, width, i * kElementBytes),
                                          InRange(y + i, height), i < left);
      }
      y += kBatch * kAtOnce, offset += kBatch * kAtOnce * kPitch;
      source = Advance(source, width, kBatch * kAtOnce * kElementBytes);
    }
  }
}

// Code that few calls need stays out of line, which keeps it out of the instruction cache.
template <int kChannels, int kColumns>
__device__ __noinline__ void StartWords(Rectangle r) {
  StartPieces<kChannels, kColumns, 4, 1>(r);
}

// For any alignment and padding. Half values are read and widened at once.
static __device__ __noinline__ void StartElements(Rectangle r, int channels, int columns,
                                                  ValueType type, Padding down, Padding across) {
  constexpr int kBatch = 8;
  const int element_bytes = type == ValueType::kF32 ? 4 : 2, pitch = Pitch(columns * channels);
  const int y = r.height > 0 && Lane() < r.rows ? Unpadded(down, r.top + Lane(), r.height) : -1;
  const int row_start = y * r.width, pixel_bytes = channels * element_bytes;
#pragma unroll 1
  for (int start = 0; start < columns * channels; start += 32) {
    const int element = start + Lane(), column = element / channels;
    const int x = Unpadded(across, r.left + column, r.width);
    const char* source =
        r.plane + int64_t{x} * pixel_bytes + (element - column * channels) * element_bytes;
#pragma unroll 1
    for (int top = 0; top < r.rows; top += kBatch) {
      const int offset = r.offset + top * pitch + element * sizeof(float);
      const int rows = column < columns ? r.rows - top : 0;
      int pixels[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) pixels[i] = __shfl_sync(kAllLanes, row_start, top + i);
      if (type == ValueType::kF32) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          CopyAsync<4>(offset + i * pitch, Advance(source, pixels[i], pixel_bytes),
                       (pixels[i] | x) >= 0, i < rows);
        }
        continue;
      }
      uint16_t halves[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto* address =
            reinterpret_cast<const uint16_t*>(Advance(source, pixels[i], pixel_bytes));
        halves[i] = (pixels[i] | x) >= 0 ? __ldg(address) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < rows) *Shared<float>(offset + i * pitch) = WidenHalf(type, halves[i]);
      }
    }
  }
}

// Widens the half quads that `StartPieces` brought, where they lie.
__device__ __forceinline__ void WidenQuads(ValueType type, int offset, int bytes) {
#pragma unroll 2
  for (int i = Lane() * sizeof(Quad<float>); i < bytes; i += 32 * sizeof(Quad<float>)) {
    const uint2 bits = *Shared<uint2>(offset + i);
    float values[kQuad];
#pragma unroll
    for (int j = 0; j < kQuad; ++j)
      values[j] = WidenHalf(type, (j < 2 ? bits.x : bits.y) >> j % 2 * 16);
    WriteQuad(values, Shared<float>(offset + i));
  }
}

// The bitwise or of f(label) over this lane's share of a halo.
template <typename S, typename F>
__device__ __forceinline__ int ScanLabels(const Plan& plan, int halo, F f) {
  constexpr int kRowQuads = S::kHaloColumns / kQuad;
  int found = 0;
  if (Lane() >= plan.halo_rows) return found;
#pragma unroll
  for (int quad = 0; quad < kRowQuads; ++quad) {
    int labels[kQuad];
    ReadQuads(halo + plan.halo_labels + Lane() * S::kLabelPitch + quad * sizeof(labels), labels);
#pragma unroll
    for (const int label : labels) found |= f(label);
  }
  return found;
}

// Gives the tile's pixels that lie outside the image, or have the pad label, a label that none of
// its halos has.
template <typename S>
__device__ __noinline__ void SilenceDeadPixels(const Plan& plan, Tile tile) {
  int unused = INT32_MAX;
#pragma unroll 1
  for (int plane = 0; plane < plan.p.depth.taps; ++plane) {
    const auto is_taken = [&](int label) { return label == unused; };
    if (__any_sync(kAllLanes,
                   ScanLabels<S>(plan, tile.halo(plan) + plane * plan.halo_bytes, is_taken)))
      unused = NextCandidate(unused), plane = -1;
  }
  __syncwarp();
#pragma unroll 2
  for (int row = 0; row < kTileRows; ++row) {
    int& label = Shared<int>(tile.own(plan) + plan.own_labels + row * S::kOwnLabelPitch)[Lane()];
    if (!plan.p.labelled()) label = 0;
    if (tile.x + Lane() >= plan.g.dst.width || IsPad(plan.p, label)) label = unused;
  }
  __syncwarp();
}

// What the warp that loaded a halo tells the others.
struct Summary {
  int label, has_others;
};

__device__ __forceinline__ void ClearUnlessLabelled(const Plan& plan) {
  if (plan.p.labelled()) return;
  for (int i = threadIdx.x; i < plan.summaries / sizeof(int); i += blockDim.x)
    Shared<int>(0)[i] = 0;
}

// All warps of a block load their tiles together.
template <typename S, bool kOwnValues>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Plan& plan, const Tile& tile)
      : plan_(plan), tile_(tile), has_halves_(HasHalves<typename S::A>(plan.p)) {
    const Side& src = plan.g.src;
    const bool is_inside = (tile.top | tile.left) >= 0 && tile.top + plan.halo_rows <= src.height &&
                           tile.left + S::kHaloColumns <= src.width;
    const bool has_zeros =
        plan.p.height.mode == Padding::kZeros && plan.p.width.mode == Padding::kZeros;
    has_no_copies_ = has_zeros || is_inside;
  }

  __device__ __forceinline__ void Load() const {
    const Plan& plan = plan_;
    const Side &src = plan.g.src, &dst = plan.g.dst;
    const int own = tile_.own(plan);
    __syncthreads();  // the last tiles are used up
#pragma unroll 1
    for (int halo = tile_.warp; halo < plan.halos; halo += plan.warps) {
      const int z = Unpadded(plan.p.depth.mode, tile_.front - tile_.warp + halo, src.depth);
      const Rectangle r = {nullptr,        z < 0 ? 0 : src.height, src.width, tile_.top, tile_.left,
                           plan.halo_rows, halo * plan.halo_bytes};
      Start<true, true>(src, z, r, plan.halo_labels);
      Start<true, false>(src, z, r, 0);
    }
    const Rectangle r = {
        nullptr, tile_.z < dst.depth ? dst.height : 0, dst.width, tile_.y, tile_.x, kTileRows, own};
    Start<false, true>(dst, tile_.z, r, plan.own_labels);
    if (kOwnValues) Start<false, false>(dst, tile_.z, r, plan.own_values);
    AwaitCopies();
    __syncwarp();
    if (kOwnValues && has_halves_ && plan.tile_has_quads)
      WidenQuads(plan.p.type, own + plan.own_values, TileBytes(S::kWords));
#pragma unroll 1
    for (int halo = tile_.warp; halo < plan.halos; halo += plan.warps) Prepare(halo);
    __syncthreads();
  }

  // Whether the warp's tile and halos have no label but this one.
  __device__ __forceinline__ bool HasOnly(int& label) const {
    label = 0;
    if (!plan_.p.labelled()) return true;
    const int own = tile_.own(plan_) + plan_.own_labels;
    const Summary halo =
        Shared<Summary>(plan_.summaries)[tile_.warp + Min(Lane(), plan_.p.depth.taps - 1)];
    label = *Shared<int>(own);
    int labels[kRun], differences = halo.has_others | (halo.label ^ label);
    ReadQuads(own + Lane() % kTileRows * S::kOwnLabelPitch + Lane() / kTileRows * sizeof(labels),
              labels);
#pragma unroll
    for (const int seen : labels) differences |= seen ^ label;
    return __all_sync(kAllLanes, differences == 0);
  }

 private:
  template <bool kHalo, bool kLabels>
  __device__ __forceinline__ void Start(const Side& side, int z, Rectangle r, int offset) const {
    constexpr int kChannels = kLabels ? 1 : S::kWords;
    constexpr int kColumns = kHalo ? S::kHaloColumns : kTileColumns;
    const Problem& p = plan_.p;
    if (kLabels && !p.labelled()) return;
    const bool is_half = !kLabels && has_halves_;
    const int image = (kLabels ? side.label_steps : side.value_steps)(tile_.set, tile_.image);
    r.plane =
        Advance(static_cast<const char*>(kLabels ? side.labels : side.values),
                (image * side.depth + z) * side.height * side.width, kChannels * (is_half ? 2 : 4));
    r.offset += offset;
    if (kHalo ? has_no_copies_ && plan_.halo_has_quads : plan_.tile_has_quads) {
      is_half ? StartPieces<kChannels, kColumns, 2>(r) : StartPieces<kChannels, kColumns, 4>(r);
    } else if (!is_half && (!kHalo || has_no_copies_)) {
      StartWords<kChannels, kColumns>(r);
    } else {
      StartElements(r, kChannels, kColumns, is_half ? p.type : ValueType::kF32,
                    kHalo ? p.height.mode : Padding::kZeros,
                    kHalo ? p.width.mode : Padding::kZeros);
    }
  }

  __device__ __forceinline__ void Prepare(int number) const {
    const int halo = number * plan_.halo_bytes;
    if (has_halves_ && has_no_copies_ && plan_.halo_has_quads)
      WidenQuads(plan_.p.type, halo, plan_.halo_labels);
    if (!plan_.p.labelled()) return;
    const int label = *Shared<int>(halo + plan_.halo_labels);
    const int differences = ScanLabels<S>(plan_, halo, [&](int seen) { return seen ^ label; });
    const Summary summary = {label, __any_sync(kAllLanes, differences)};
    if (Lane() == 0) Shared<Summary>(plan_.summaries)[number] = summary;
  }

  const Plan& plan_;
  const Tile& tile_;
  const bool has_halves_;
  bool has_no_copies_;  // in the padding that its halos reach
};

}  // namespace rrconv::stencil
