// Lists of the taps that count. Padding, labels, strides and dilation end here: the kernels only
// walk these lists, so a skipped tap is never read, and one comparison serves every channel.
#pragma once

#include "cpu/pass.h"

namespace rrconv::cpu {

struct Link {
  int index;   // a tap in a list by pixel; a pixel, counted from the tile's first, in a list by tap
  int source;  // a pixel of the image
};

struct Links {
  const Link *begin, *end;
};

// Along one axis, tap k brings destination i the source (i * step + k * tap_step + offset) /
// divisor, if that is a whole number below `sources`.
struct AxisMap {
  int destinations, taps, sources;
  int step, tap_step, offset, divisor;

  AxisMap(const Axis& axis, bool transposed);
};

class PixelTile {
 public:
  PixelTile(const Pass& pass, int set, int image, int64_t index);

  int first() const { return first_; }
  int size() const { return size_; }
  // Whether the pixel, counted from the first, has any label but the pad label.
  bool live(int pixel) const { return live_[pixel]; }
  bool any_live() const { return strip_count_ > 0; }

 private:
  friend class TapsByPixel;
  friend class PixelsByTap;

  // Consecutive live pixels of one row.
  struct Strip {
    int pixel, size, z, y, x;
  };

  // Calls f with the labels of the source image and of the tile.
  template <typename F>
  void WithLabels(F f) const;

  AxisMap depth_, height_, width_;
  int first_, size_;
  LabelType label_type_;
  const void *source_labels_ = nullptr, *labels_ = nullptr;
  bool live_[kTilePixels];
  Strip strips_[kTilePixels];
  int strip_count_ = 0;
};

// For each of some pixels of a tile, its taps in order.
class TapsByPixel {
 public:
  // Lists as many pixels from `begin` on as fit, and returns the end of those.
  int Fill(const PixelTile& tile, int begin);
  Links operator[](int pixel) const {
    return {links_ + starts_[pixel], links_ + starts_[pixel + 1]};
  }

 private:
  int starts_[kTilePixels + 1];
  Link links_[kMostListedTaps];
};

// For each tap of a batch, the pixels of a tile that it reaches, in order.
class PixelsByTap {
 public:
  // Lists the taps in [begin, end), which are at most kBatchTaps.
  void Fill(const PixelTile& tile, int begin, int end);
  Links operator[](int tap) const {
    return {links_ + starts_[tap - begin_], links_ + starts_[tap - begin_ + 1]};
  }

 private:
  int begin_, starts_[kBatchTaps + 1];
  Link links_[kBatchTaps * kTilePixels];
};

}  // namespace rrconv::cpu
