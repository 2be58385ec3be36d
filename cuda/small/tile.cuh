// A thread's tile and halo in the small family, and the pairs of pixels that meet between them.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/small/small.h"

namespace rrconv::small {

// Loads a rectangle of an image. Positions outside it repeat the edge: loads without conditions can
// all be in flight at once, which predicated ones cannot, for want of predicate registers.
template <bool kOrdered = false, typename T, int kCount, int kHeight, int kWidth>
__device__ __forceinline__ void LoadClamped(const T* image, int pixel_bytes, const Side& side,
                                            int top, int left,
                                            Packed<T, kCount> (&values)[kHeight][kWidth]) {
#pragma unroll
  for (int y = 0; y < kHeight; ++y) {
    const T* row = Advance(image, max(0, min(top + y, side.height - 1)), side.width * pixel_bytes);
#pragma unroll
    for (int x = 0; x < kWidth; ++x) {
      values[y][x] = Packed<T, kCount>::template Load<kOrdered>(
          Advance(row, max(0, min(left + x, side.width - 1)), pixel_bytes));
    }
  }
}

template <typename T, int kStride, bool kTransposed, bool kLabelled>
class Tile {
  // The halo position that `tap` connects to tile position `t`, or -1 if there is none.
  static RR_HOST_DEVICE constexpr int Source(int t, int tap) {
    if (!kTransposed) return t * kStride + tap;
    const int scaled = t - tap + kWindow - 1;
    return scaled % kStride == 0 ? scaled / kStride : -1;
  }
  static RR_HOST_DEVICE constexpr int HaloSize(int size) {
    return kTransposed ? (size + kWindow - 2) / kStride + 1 : (size - 1) * kStride + kWindow;
  }
  static __device__ __forceinline__ int HaloStart(int start, int pad) {
    return kTransposed ? (start + pad - (kWindow - 1)) / kStride : start * kStride - pad;
  }
  static constexpr int kHaloHeight = HaloSize(kTileHeight), kHaloWidth = HaloSize(kTileWidth);

 public:
  using Vector = Packed<T, kVector>;
  // With no labels to compare, ptxas would move each load of a gradient down to its use.
  static constexpr bool kOrdered = kTransposed && !kLabelled;

  int set, image, top, left;
  int64_t first;        // the tile's first element within its image
  uint32_t stored = 0;  // a bit for each pixel inside the image
  uint32_t live = 0;    // and not padding

  // Loads the labels and the halo of tile `index`. `load_more(tile)` issues the caller's own loads
  // before anything is waited for.
  template <typename LoadMore>
  __device__ __forceinline__ Tile(const Plan& plan, int index, int channel, LoadMore load_more)
      : pixel_bytes_(plan.p.groups * sizeof(T)), row_bytes_(plan.g.dst.width * pixel_bytes_) {
    const Problem& p = plan.p;
    const Side &src = plan.g.src, &dst = plan.g.dst;
    left = plan.left + plan.tiles_across.Peel(index) * kTileWidth;
    top = plan.top + plan.tiles_down.Peel(index) * kTileHeight;
    image = plan.images.Peel(index);
    set = index;
    first = int64_t{top * dst.width + left} * p.groups + channel;

    const int halo_top = HaloStart(top, p.height.pad), halo_left = HaloStart(left, p.width.pad);
    values_ = static_cast<const T*>(src.values) + src.first_value(set, image) * p.groups + channel;
    LoadClamped<kOrdered>(values_, pixel_bytes_, src, halo_top, halo_left, halo_);
    Packed<int, 1> labels[kTileHeight][kTileWidth] = {}, halo_labels[kHaloHeight][kHaloWidth] = {};
    if (kLabelled) {
      LoadClamped(static_cast<const int*>(dst.labels) + dst.first_label(set, image), sizeof(int),
                  dst, top, left, labels);
      LoadClamped(static_cast<const int*>(src.labels) + src.first_label(set, image), sizeof(int),
                  src, halo_top, halo_left, halo_labels);
    }
    load_more(*this);

#pragma unroll
    for (int i = 0; i < kTilePixels; ++i) {
      const int y = i / kTileWidth, x = i % kTileWidth;
      labels_[i] = labels[y][x].words[0];
      stored |= uint32_t{InRange(top + y, dst.height) && InRange(left + x, dst.width)} << i;
    }

    // Give the padding a label that no pixel of this tile has: one comparison then decides a pair.
    uint32_t taken = 0;
#pragma unroll
    for (int i = 0; i < kTilePixels; ++i) taken |= 1u << (labels_[i] & 31);
    const int outside = __ffs(~taken) - 1;
#pragma unroll
    for (int y = 0; y < kHaloHeight; ++y) {
#pragma unroll
      for (int x = 0; x < kHaloWidth; ++x) {
        const bool inside = InRange(halo_top + y, src.height) & InRange(halo_left + x, src.width);
        halo_labels_[y][x] = inside ? halo_labels[y][x].words[0] : outside;
      }
    }
    live = stored;
    if (kLabelled && p.has_pad_label) {
#pragma unroll
      for (int i = 0; i < kTilePixels; ++i) live &= ~(uint32_t{labels_[i] == p.pad_label} << i);
    }
  }

  // Goes on to other channels of the same pixels.
  __device__ __forceinline__ void Move(const Plan& plan, int channels) {
    first += channels;
    values_ += channels;
    LoadClamped(values_, pixel_bytes_, plan.g.src, HaloStart(top, plan.p.height.pad),
                HaloStart(left, plan.p.width.pad), halo_);
  }

  // The address of pixel i, given that of pixel 0.
  template <typename U>
  __device__ __forceinline__ U* Pixel(U* base, int i) const {
    return Advance(Advance(base, i / kTileWidth, row_bytes_), i % kTileWidth, pixel_bytes_);
  }

  // Calls `f(pixel, tap, channel, halo value)` for each matching pair. Pixels that are not live
  // are left out only if kLiveOnly: a result that is dropped or zeroed afterwards need not pay.
  template <bool kLiveOnly, typename F>
  __device__ __forceinline__ void ForEachMatch(F f) const {
#pragma unroll
    for (int y = 0; y < kHaloHeight; ++y) {
#pragma unroll
      for (int x = 0; x < kHaloWidth; ++x) {
        float value[kVector];
#pragma unroll
        for (int c = 0; c < kVector; ++c) value[c] = halo_[y][x][c];
#pragma unroll
        for (int i = 0; i < kTilePixels; ++i) {
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
            if (Source(i / kTileWidth, tap / kWindow) != y) continue;
            if (Source(i % kTileWidth, tap % kWindow) != x) continue;
            if ((halo_labels_[y][x] == labels_[i]) & (!kLiveOnly || TestBit(live, i))) {
#pragma unroll
              for (int c = 0; c < kVector; ++c) f(i, tap, c, value[c]);
            }
          }
        }
      }
    }
  }

 private:
  int pixel_bytes_, row_bytes_;
  const T* values_;
  Vector halo_[kHaloHeight][kHaloWidth];
  int halo_labels_[kHaloHeight][kHaloWidth], labels_[kTilePixels];
};

template <typename T>
__device__ __forceinline__ void LoadWeights(const Plan& plan, int set, int channel,
                                            Packed<T, kVector> (&taps)[kTaps]) {
  const Problem& p = plan.p;
  const T* kernel =
      static_cast<const T*>(plan.b.kernel) + p.steps.kernel(set, 0) * kTaps * p.groups + channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    taps[tap] = Packed<T, kVector>::Load(Advance(kernel, tap, p.groups * sizeof(T)));
  }
}

// Calls `launch(T{}, stride, labelled, variant)` with the plan's values as constants.
template <typename Launch>
cudaError_t WithShape(const Plan& plan, bool variant, Launch launch) {
  return WithTunedType(plan.p.type, [&](auto zero) {
    return WithConstant<1, 2>(plan.p.width.stride, [&](auto stride) {
      return WithConstant<0, 1>(plan.p.labelled(), [&](auto labelled) {
        return WithConstant<0, 1>(variant,
                                  [&](auto flag) { return launch(zero, stride, labelled, flag); });
      });
    });
  });
}

}  // namespace rrconv::small
