// A thread's tile and halo in the small family, and the pairs of pixels that meet between them.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/small/small.h"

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

// What a call's labels ask of a kernel. Only one that is built for a pad label looks at a tile's
// labels before it loads the values, so that no other call waits for them.
enum Labels { kUnlabelled, kLabelled, kPadded };

// Where a tile lies in the destination.
template <typename T>
class TilePosition {
 public:
  int set, image, top, left;
  int64_t first;  // the tile's first element within its image

  __device__ __forceinline__ TilePosition(const Plan& plan, int index, int channel)
      : pixel_bytes_(plan.p.groups * sizeof(T)), row_bytes_(plan.g.dst.width * pixel_bytes_) {
    left = plan.left + plan.tiles_across.DivMod(index) * kTileWidth;
    top = plan.top + plan.tiles_down.DivMod(index) * kTileHeight;
    image = plan.images.DivMod(index);
    set = index;
    first = int64_t{top * plan.g.dst.width + left} * plan.p.groups + channel;
  }

  __device__ __forceinline__ bool Inside(const Side& dst, int i) const {
    return InRange(top + i / kTileWidth, dst.height) && InRange(left + i % kTileWidth, dst.width);
  }

  // The address of pixel i, given that of pixel 0.
  template <typename U>
  __device__ __forceinline__ U* Pixel(U* base, int i) const {
    return Advance(Advance(base, i / kTileWidth, row_bytes_), i % kTileWidth, pixel_bytes_);
  }

  // Writes zeros to the tile's results, and to any sums that the call keeps.
  __device__ __forceinline__ void Clear(const Plan& plan) const {
    const Problem& p = plan.p;
    const int64_t index =
        (int64_t{set} * p.images + image) * plan.g.dst.pixels() * p.groups + first;
#pragma unroll
    for (int i = 0; i < kTilePixels; ++i) {
      const bool exists = Inside(plan.g.dst, i);
      Packed<T, kVector>{}.StoreIf(exists, Pixel(static_cast<T*>(plan.g.result) + index, i));
      Packed<T, kVector>{}.StoreIf(exists && p.keeps_sums,
                                   Pixel(static_cast<T*>(plan.b.sums) + index, i));
    }
  }

  // Whether every label in a rectangle of the tile's image, or at the nearest edge, is the pad
  // label.
  template <int kHeight, int kWidth>
  __device__ __forceinline__ bool AllPadded(const Problem& p, const Side& side, int y,
                                            int x) const {
    Packed<int, 1> labels[kHeight][kWidth];
    LoadClamped(static_cast<const int*>(side.labels) + side.first_label(set, image), sizeof(int),
                side, y, x, labels);
    const int pad = static_cast<int>(p.pad_label);
    uint32_t differences = pad != p.pad_label;
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i)
      differences |= labels[i / kWidth][i % kWidth].words[0] ^ pad;
    return differences == 0;
  }

 protected:
  int pixel_bytes_, row_bytes_;
};

template <typename T, int kWindow, int kStride, bool kTransposed, int kLabels>
class HaloTile : public TilePosition<T> {
  using TilePosition<T>::pixel_bytes_;

  static constexpr int kTaps = kWindow * kWindow;
  // Transposed, how far before a tile the first window over it starts.
  static constexpr int kReach = (kWindow - 1) / kStride * kStride;

  // The halo position that `tap` connects to tile position `t`, or -1 if there is none.
  static RR_HOST_DEVICE constexpr int Source(int t, int tap) {
    if (!kTransposed) return t * kStride + tap;
    const int scaled = t - tap + kReach;
    return scaled % kStride == 0 ? scaled / kStride : -1;
  }
  static RR_HOST_DEVICE constexpr int HaloSize(int size) {
    return kTransposed ? (size - 1 + kReach) / kStride + 1 : (size - 1) * kStride + kWindow;
  }
  static __device__ __forceinline__ int HaloStart(int start, int pad) {
    return kTransposed ? (start + pad - kReach) / kStride : start * kStride - pad;
  }
  static constexpr int kHaloHeight = HaloSize(kTileHeight), kHaloWidth = HaloSize(kTileWidth);

 public:
  using Vector = Packed<T, kVector>;
  // With no labels to compare, ptxas would move each load of a gradient down to its use, so that
  // they wait one after another. Ordered loads and a fence keep them together.
  static constexpr bool kOrdered = kTransposed && kLabels == kUnlabelled;

  using TilePosition<T>::set, TilePosition<T>::image, TilePosition<T>::top, TilePosition<T>::left,
      TilePosition<T>::first;
  uint32_t stored = 0;  // a bit for each pixel inside the image
  uint32_t live = 0;    // and not padding

  // Whether the pad label alone makes the tile's results, and its share of every sum, zero.
  static __device__ __forceinline__ bool Idle(const Plan& plan, const TilePosition<T>& at) {
    if (kLabels != kPadded) return false;
    const Problem& p = plan.p;
    const bool own = at.template AllPadded<kTileHeight, kTileWidth>(p, plan.g.dst, at.top, at.left);
    if (!kTransposed || p.has_bias || p.activation != Activation::kNone) return own;
    return own | at.template AllPadded<kHaloHeight, kHaloWidth>(p, plan.g.src,
                                                                HaloStart(at.top, p.height.pad),
                                                                HaloStart(at.left, p.width.pad));
  }

  // Loads the labels and the halo of a tile. `load_more(tile)` issues the caller's own loads
  // before anything is waited for.
  template <typename LoadMore>
  __device__ __forceinline__ HaloTile(const Plan& plan, const TilePosition<T>& position,
                                      int channel, LoadMore load_more)
      : TilePosition<T>(position) {
    const Problem& p = plan.p;
    const Side &src = plan.g.src, &dst = plan.g.dst;
    const int halo_top = HaloStart(top, p.height.pad), halo_left = HaloStart(left, p.width.pad);
    values_ = static_cast<const T*>(src.values) + src.first_value(set, image) * p.groups + channel;
    LoadClamped<kOrdered>(values_, pixel_bytes_, src, halo_top, halo_left, halo_);
    Packed<int, 1> labels[kTileHeight][kTileWidth] = {}, halo_labels[kHaloHeight][kHaloWidth] = {};
    if (kLabels != kUnlabelled) {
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
      stored |= uint32_t{this->Inside(dst, i)} << i;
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
    if (kLabels == kPadded) {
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
  const T* values_;
  Vector halo_[kHaloHeight][kHaloWidth];
  int halo_labels_[kHaloHeight][kHaloWidth], labels_[kTilePixels];
};

template <typename T, int kTaps>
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

// Calls `launch(T{}, window, stride, labels, variant)` with the plan's values as constants. The
// window is 3, or at stride 2 one of kLarger.
template <int... kLarger, typename Launch>
cudaError_t WithShape(const Plan& plan, bool variant, Launch launch) {
  const Labels kind = plan.p.has_pad_label ? kPadded : plan.p.labelled() ? kLabelled : kUnlabelled;
  return WithTunedType(plan.p.type, [&](auto zero) {
    return WithConstant<kUnlabelled, kLabelled, kPadded>(kind, [&](auto labels) {
      return WithConstant<0, 1>(variant, [&](auto flag) {
        if constexpr (sizeof(zero) == 2) {
          if (plan.p.width.taps > 3) {
            return WithConstant<kLarger...>(plan.p.width.taps, [&](auto window) {
              return launch(zero, window, std::integral_constant<int, 2>{}, labels, flag);
            });
          }
        }
        return WithConstant<1, 2>(plan.p.width.stride, [&](auto stride) {
          return launch(zero, std::integral_constant<int, 3>{}, stride, labels, flag);
        });
      });
    });
  });
}

}  // namespace rrconv::small
