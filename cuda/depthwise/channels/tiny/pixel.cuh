// Finds a destination pixel and its sources in the tiny family's arrays.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/depthwise/channels/tiny/tiny.h"

namespace rrconv::tiny {

// Where a tap reads along one axis. `at` is a safe place to load from even if nothing `exists`.
struct Source {
  int at;
  bool exists;
};

template <bool kTransposed>
__device__ __forceinline__ Source FindSource(const AxisArgs& axis, int dst, int tap) {
  const int reach = min(tap, axis.taps - 1) * axis.dilation - axis.pad;
  int at = kTransposed ? max(dst - reach, 0) : dst * axis.stride + reach;
  bool exists = tap < axis.taps;
  if (kTransposed) exists &= (dst >= reach) & (axis.stride.DivMod(at) == 0);
  exists &= InRange(at, axis.src_size);
  return {exists ? at : 0, exists};
}

struct Pixel {
  int set, image, y, x;

  // Pixels are numbered (set, image, y, x).
  __device__ __forceinline__ Pixel(const Args& args, int index) {
    x = args.width.dst_size.DivMod(index);
    y = args.height.dst_size.DivMod(index);
    image = args.images.DivMod(index);
    set = index;
  }

  __device__ __forceinline__ int Image(const Operand& operand) const {
    return static_cast<int>(operand.steps(set, image));
  }
  // This pixel, in an operand that is laid out like the destination.
  __device__ __forceinline__ int Own(const Args& args, const Operand& operand) const {
    return (Image(operand) * args.height.dst_size + y) * args.width.dst_size + x;
  }
  __device__ __forceinline__ int Other(const Args& args, const Operand& operand, Source row,
                                       Source column) const {
    return (Image(operand) * args.height.src_size + row.at) * args.width.src_size + column.at;
  }
};

// From an array whose rows each hold every channel.
template <typename T>
__device__ __forceinline__ Packed<T, kVector> LoadVector(const Args& args, const Operand& operand,
                                                         int row, int vector) {
  const T* column = static_cast<const T*>(operand.data) + vector * kVector;
  return Packed<T, kVector>::template Load<true>(
      Advance(column, row, args.vectors * kVector * sizeof(T)));
}

__device__ __forceinline__ int LoadLabel(const Operand& labels, int pixel) {
  return static_cast<const int*>(labels.data)[pixel];
}

}  // namespace rrconv::tiny
