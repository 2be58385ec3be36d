// What the two families for 3x3 windows on narrow groups of int8 share. Their products are so short
// that the gemm family spends most of its time on tables and on copying weights. Here the weights
// stay in registers, and a thread walks down a *band* of rows with a few channels:
//
//   . . . . . .      .  the three rows of inputs that it holds
//   . o o o o .      o  the results of one step
//   . . . . . .
//   + + + + + +      +  the inputs that it loads meanwhile
#pragma once

#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/quantize.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/common/waves.h"

namespace rrconv::int8 {

constexpr int kWindow = 3, kTaps = kWindow * kWindow;
constexpr int kWord = 4;  // channels in a 32-bit *word*
using Word = Packed<int8_t, kWord>;

struct BandPlan : BasicPlan {
  FastDivisor bands_across, bands_down;
  int band_rows;
  float steps;  // of all waves together
};

struct Band {
  int set, image, top, left, channel;
  bool exists = true;

  __device__ __forceinline__ int8_t* FirstResult(const BandPlan& plan) const {
    const Problem& p = plan.p;
    const int64_t pixel = ((int64_t{set} * p.images + image) * p.height.out + top) * p.width.out;
    return static_cast<int8_t*>(plan.b.y) + (pixel + left) * p.out_channels() + channel;
  }
};

// Byte c of each of four words. The kernel has output channels side by side, and products need
// input channels so.
__device__ __forceinline__ uint32_t Column(const Word (&rows)[kWord], int c) {
  const uint32_t pairs = c < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(rows[0].words[0], rows[1].words[0], pairs),
                     __byte_perm(rows[2].words[0], rows[3].words[0], pairs),
                     c % 2 ? 0x7632 : 0x5410);
}

// Returns whether all the band's channels are ordinary, and have the same out_scale.
template <int kChannels>
__device__ __forceinline__ bool LoadScales(const BandPlan& plan, const Band& band,
                                           ChannelScales (&scales)[kChannels]) {
  const Problem& p = plan.p;
  bool ordinary = true;
#pragma unroll
  for (int first = 0; first < kChannels; first += kWord) {
    const auto load = [&](const void* values, BatchSteps steps) {
      const int64_t at = steps(band.set, band.image) * p.out_channels() + band.channel + first;
      return Packed<float, kWord>::LoadIf(values && band.exists,
                                          static_cast<const float*>(values) + at);
    };
    const auto bias = load(plan.b.bias, p.steps.bias), scale = load(plan.b.scale, p.steps.scale),
               out_scale = load(plan.b.out_scale, p.steps.out_scale);
#pragma unroll
    for (int c = 0; c < kWord; ++c) {
      scales[first + c] = {static_cast<int>(bias.words[c]), scale[c], out_scale[c]};
      ordinary &=
          IsOrdinary(scales[first + c], LargestInt8Sum(p)) & (out_scale[c] == scales[0].out_scale);
    }
  }
  return ordinary;
}

// The rows of inputs under a band, from the top. What lies outside the image is zero.
template <int kChannels, int kBandWidth, int kStride>
class InputRows {
 public:
  static constexpr int kWidth = (kBandWidth - 1) * kStride + kWindow;
  using Pixel = Packed<int8_t, kChannels>;
  struct Row {
    Pixel pixels[kWidth];
  };

  __device__ __forceinline__ InputRows(const BandPlan& plan, const Band& band)
      : p_(plan.p), y_(band.top * kStride - p_.height.pad) {
    const int left = band.left * kStride - p_.width.pad;
    const int64_t pixel =
        plan.g.src.first_value(band.set, band.image) + int64_t{y_} * p_.width.in + left;
    row_ = static_cast<const int8_t*>(plan.b.x) + pixel * p_.in_channels() + band.channel;
    columns_ = band.exists ? Range{0, kWidth}.Inside(left, 1, p_.width.in).Bits() : 0;
  }

  // A pixel, counted from the start of the next row.
  __device__ __forceinline__ const int8_t* At(int pixel) const {
    return Advance(row_, pixel, p_.in_channels());
  }

  __device__ __forceinline__ Row Next() {
    const uint32_t inside = InRange(y_++, p_.height.in) ? columns_ : 0;
    Row row;
#pragma unroll
    for (int x = 0; x < kWidth; ++x) row.pixels[x] = Pixel::LoadIf(TestBit(inside, x), At(x));
    row_ = At(p_.width.in);
    return row;
  }

 private:
  const Problem& p_;
  int y_;
  const int8_t* row_;
  uint32_t columns_;  // a bit for each that is inside the image
};

// Cuts images into the bands that end soonest. `waves(bands of an image)` says how many times the
// GPU fills, and a band's start costs as much as `set_up` steps.
template <typename Waves>
BandPlan CutIntoBands(const Problem& p, int width, int longest, int set_up, Waves waves) {
  const int64_t across = CeilDiv(p.width.out, width);
  const Cut cut = CutIntoRuns(p.height.out, longest, INT_MAX, set_up,
                              [&](int64_t bands) { return waves(across * bands); });
  return {p, across, cut.count, int(cut.length), float(cut.steps)};
}

inline const char* BandLimits(const Problem& p) {
  if (p.type != ValueType::kI8) return "takes only int8";
  if (p.in_per_group != p.out_per_group) return "needs as many channels out as in";
  if (!p.depth.trivial() || p.height.taps != kWindow || p.width.taps != kWindow) {
    return "needs a 3x3 window";
  }
  if (p.height.dilation != 1 || p.width.dilation != 1) return "has no dilation";
  if (p.height.stride != p.width.stride || p.width.stride > 2) {
    return "needs both strides 1 or both 2";
  }
  if (p.out_pixels() > (int64_t{1} << 32) / p.batch() / p.out_channels()) {
    return "takes at most 2^32 results";
  }
  return nullptr;
}

}  // namespace rrconv::int8
