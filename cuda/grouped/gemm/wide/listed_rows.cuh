// Where few rows of each patch are busy, as under a scattered mask, tiles are made of single rows
// from the sorted list. They share no box: each tap has a slot for each row, with zeros if it does
// not count.
#pragma once

#include "cuda/grouped/gemm/tile.cuh"

namespace rrconv::wide {

using namespace gemm;

// A row's source in one chunk: the pixel of its first tap, which need not exist, and its label
// mask.
struct alignas(8) RowSource {
  uint32_t pixel, bits;

  // The pixel that a tap reads, or -1 if it does not count.
  __device__ __forceinline__ int Pixel(const Tiling& t, int tap) const {
    const int read = pixel + t.tap_pixels[tap];
    return bits >> tap & 1 ? read : -1;
  }
};

class ListedRow {
 public:
  // Entry `index` of the list, of which only the first `count` are used.
  __device__ __forceinline__ ListedRow(const Tiling& t, const WorkList& list, int index, int count,
                                       int stride_phase = 0)
      : number_(index < count ? __ldg(list.order + index) : -1),
        row_(t, Max(number_, 0)),
        patch_(FindPatch(t, nullptr, row_.patch, number_ < 0 ? 0 : t.set_patches, stride_phase)) {}

  // -1 if there is none.
  __device__ __forceinline__ int Pixel(const Tiling& t, int per_image) const {
    int steps[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) steps[i] = row_.at[i] * t.axes[i].map.step;
    return Grid::Destination(t, per_image).Pixel(patch_.dst, steps);
  }

  // `grid` and `bits` are those of the chunk.
  __device__ __forceinline__ RowSource Source(const Tiling& t, const Grid& grid,
                                              const uint32_t* bits) const {
    uint32_t pixel = patch_.src.image * grid.per_image;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      pixel = pixel * grid.sizes[i] + patch_.src.at[i] + row_.at[i] * t.axes[i].map.stride +
              grid.shift[i];
    }
    return {pixel, number_ < 0 ? 0 : __ldg(bits + number_)};
  }

 private:
  int number_;
  Row row_;
  Patch patch_;
};

}  // namespace rrconv::wide
