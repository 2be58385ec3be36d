// Brings an array to the stencil family's shared memory through registers. Unlike a plain copy,
// this can widen half values, read padding that holds copies, and scale what is already there.
#pragma once

#include "cuda/depthwise/stencil/track.cuh"

namespace rrconv::stencil {

// One plane's rectangle of an array, as a warp walks over it a few rows at a time.
class Rectangle {
 public:
  __device__ __forceinline__ Rectangle(const Plan& plan, const Array& array, const Track& track,
                                       int plane)
      : array_(array) {
    const Side& side = array.is_halo ? plan.g.src : plan.g.dst;
    const int y = array.is_halo ? track.SourceRow(plan, Lane()) : track.y + Lane();
    row_start_ = InRange(y, side.height) ? (plane * side.height + y) * side.width : -1;
    pixel_bytes_ = (array.by_pixel ? 1 : int{array.channels}) * element_bytes();
    image_ = static_cast<const char*>(array.data) +
             array.steps(track.set, track.image) * side.pixels() * pixel_bytes_;
    rows_ = array.is_halo ? plan.halo_rows : kTileRows;
    left_ = array.is_halo ? track.left(plan) : track.x;
    width_ = side.width;
    mode_ = array.is_halo ? plan.p.width.mode : Padding::kZeros;
  }

  // Mirrors and edges break up the quads that lie in the padding.
  __device__ __forceinline__ bool HasQuads() const {
    const bool is_inside = left_ >= 0 && left_ + kTileColumns + 4 * kQuad <= width_;
    return array_.has_quads && (mode_ == Padding::kZeros || mode_ == Padding::kWrap || is_inside);
  }

  // A lane's vector of some row.
  struct Vector {
    const char* source;
    int offset;  // in the slot
    bool exists, is_in_image;
  };

  // Calls `visit(vectors)` with kBatch of this lane's vectors of kSize elements at a time.
  template <int kSize, int kBatch, typename Visit>
  __device__ __forceinline__ void ForEachBatch(Visit visit) const {
    int first_row = 0, first = Lane(), rows_at_once = 1;
    const int row_vectors = array_.row_quads * (kQuad / kSize);
    if (kSize == kQuad) {
      first = array_.row_quads.DivMod(first_row = Lane());
      array_.row_quads.DivMod(rows_at_once = 32);
    }
#pragma unroll 1
    for (int start = 0; start < row_vectors; start += 32) {
      int column = (start + first) * kSize;
      const int channel = array_.channels.DivMod(column);
      const int x = Unpadded(mode_, left_ + column, width_);
      const char* in_row = image_ + int64_t{x} * pixel_bytes_ +
                           (array_.by_pixel ? 0 : channel * element_bytes());
      const int rows = first_row < rows_at_once && start + first < row_vectors ? rows_ : 0;
      const int offset = array_.offset + (start + first) * kSize * sizeof(float);
#pragma unroll 1
      for (int top = 0; top < rows_; top += kBatch * rows_at_once) {
        Vector vectors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int row = top + first_row + i * rows_at_once;
          const int pixel = __shfl_sync(kAllLanes, row_start_, row);
          vectors[i] = {Advance(in_row, pixel, pixel_bytes_), offset + row * array_.pitch,
                        row < rows, (pixel | x) >= 0};
        }
        visit(vectors);
      }
    }
  }

 private:
  __device__ __forceinline__ int element_bytes() const { return array_.is_half ? 2 : 4; }

  const Array& array_;
  const char* image_;
  int row_start_;  // lane i has the first pixel of row i, or -1
  int pixel_bytes_, rows_, left_, width_;
  Padding mode_;
};

// What an array's elements do to the values in a slot. An empty window has a factor of 0, and
// whatever its cotangent and quotient hold, even NaN, goes nowhere.
enum class Update { kReplace, kScaleByFactors, kScaleByMinusQuotients };

template <int kSize>
__device__ __forceinline__ void UpdateVectors(const Rectangle& rectangle, ValueType type, int slot,
                                              Update update) {
  constexpr int kBatch = 8;
  using Floats = Packed<float, kSize>;
  rectangle.ForEachBatch<kSize, kBatch>([&](const Rectangle::Vector(&vectors)[kBatch]) {
    Floats read[kBatch];
    const auto read_as = [&](auto zero) {
      using T = decltype(zero);
      Packed<T, kSize> packed[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        packed[i] = Packed<T, kSize>::LoadIf(vectors[i].exists && vectors[i].is_in_image,
                                             reinterpret_cast<const T*>(vectors[i].source));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        float widened[kSize];
#pragma unroll
        for (int j = 0; j < kSize; ++j) widened[j] = packed[i][j];
        read[i] = Floats::Round(widened);
      }
    };
    type == ValueType::kF32    ? read_as(float{})
    : type == ValueType::kBF16 ? read_as(__nv_bfloat16{})
                               : read_as(__half{});
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!vectors[i].exists) continue;
      float* place = Shared<float>(slot + vectors[i].offset);
      if (update != Update::kReplace) {
        const Floats old = Floats::template Load<true>(place);
        float scaled[kSize];
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          const bool is_factor = update == Update::kScaleByFactors;
          const float product = old[j] * (is_factor ? read[i][j] : -read[i][j]);
          scaled[j] = (is_factor ? read[i][j] : old[j]) == 0 ? 0 : product;
        }
        read[i] = Floats::Round(scaled);
      }
      read[i].Store(place);
    }
  });
}

// All shapes share this code.
static __device__ __noinline__ void UpdateSlot(const Plan& plan, const Array& array, Track track,
                                               int plane, int slot, Update update) {
  const Rectangle rectangle(plan, array, track, plane);
  const ValueType type = array.is_half ? plan.p.type : ValueType::kF32;
  rectangle.HasQuads() ? UpdateVectors<kQuad>(rectangle, type, slot, update)
                       : UpdateVectors<1>(rectangle, type, slot, update);
  __syncwarp();
}

}  // namespace rrconv::stencil
