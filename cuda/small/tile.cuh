// A thread's tile and halo in the small family, and the pairs of pixels that meet between them.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/small/small.h"

namespace rrconv::small {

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

  int set, image;
  int64_t first;        // the tile's first element within its image
  uint32_t stored = 0;  // a bit for each pixel inside the image
  uint32_t live = 0;    // and not padding

  // Loads the labels and the halo of tile `index`.
  __device__ __forceinline__ Tile(const Plan& plan, int index, int channel)
      : pixel_bytes_(plan.p.groups * sizeof(T)), row_bytes_(plan.g.dst.width * pixel_bytes_) {
    const Problem& p = plan.p;
    const Side &src = plan.g.src, &dst = plan.g.dst;
    const int left = plan.left + plan.tiles_across.Peel(index) * kTileWidth;
    const int top = plan.top + plan.tiles_down.Peel(index) * kTileHeight;
    image = plan.images.Peel(index);
    set = index;
    first = int64_t{top * dst.width + left} * p.groups + channel;

    const int* labels =
        static_cast<const int*>(dst.labels) + dst.first_label(set, image) + top * dst.width + left;
#pragma unroll
    for (int i = 0; i < kTilePixels; ++i) {
      const int y = i / kTileWidth, x = i % kTileWidth;
      const bool inside = InRange(top + y, dst.height) && InRange(left + x, dst.width);
      labels_[i] = kLabelled && inside ? __ldg(labels + y * dst.width + x) : 0;
      stored |= uint32_t{inside} << i;
    }

    const int halo_top = HaloStart(top, p.height.pad), halo_left = HaloStart(left, p.width.pad);
    const int64_t corner = int64_t{halo_top} * src.width + halo_left;
    const T* values = static_cast<const T*>(src.values) +
                      (src.first_value(set, image) + corner) * p.groups + channel;
    labels = static_cast<const int*>(src.labels) + src.first_label(set, image) + corner;
    const auto inside = [&](int y, int x) {
      return InRange(halo_top + y, src.height) & InRange(halo_left + x, src.width);
    };
#pragma unroll
    for (int y = 0; y < kHaloHeight; ++y) {
      const T* row = Advance(values, y, src.width * pixel_bytes_);
      const int* row_labels = kLabelled ? Advance(labels, y, src.width * sizeof(int)) : nullptr;
#pragma unroll
      for (int x = 0; x < kHaloWidth; ++x) {
        halo_[y][x] = Vector::LoadIf(inside(y, x), Advance(row, x, pixel_bytes_));
        halo_labels_[y][x] = kLabelled && inside(y, x) ? __ldg(row_labels + x) : 0;
      }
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
        if (!inside(y, x)) halo_labels_[y][x] = outside;
      }
    }
    live = stored;
    if (kLabelled && p.has_pad_label) {
#pragma unroll
      for (int i = 0; i < kTilePixels; ++i) live &= ~(uint32_t{labels_[i] == p.pad_label} << i);
    }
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
  Vector halo_[kHaloHeight][kHaloWidth];
  int halo_labels_[kHaloHeight][kHaloWidth], labels_[kTilePixels];
};

template <typename T>
__device__ __forceinline__ void LoadWeights(const Plan& plan, int set, int channel,
                                            float (&weights)[kTaps][kVector]) {
  const Problem& p = plan.p;
  const T* kernel =
      static_cast<const T*>(plan.b.kernel) + p.steps.kernel(set, 0) * kTaps * p.groups + channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    const auto packed = Packed<T, kVector>::Load(Advance(kernel, tap, p.groups * sizeof(T)));
#pragma unroll
    for (int c = 0; c < kVector; ++c) weights[tap][c] = packed[c];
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
