#include "cuda/grouped/gemm/wide/boxes.h"

#include <cudaTypedefs.h>

#include <numeric>

namespace rrconv::wide {
namespace {

// TMA's limits, along each axis.
constexpr int kLongestPiece = 256, kLongestStride = 8;

struct MappedAxis {
  int size, slots, stride;
};

int StrideOf(const TiledAxis& axis) { return axis.extent > 1 ? axis.map.stride : 1; }

// The runtime finds the driver's function, so that nothing links to the driver.
PFN_cuTensorMapEncodeTiled_v12000 FindEncoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 13000
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

cudaError_t Encode(const Problem& p, const Side& side, int pixel_bytes, bool flat,
                   const MappedAxis (&axes)[3], TensorMap& map) {
  static const auto encode = FindEncoder();
  if (encode == nullptr) return cudaErrorNotSupported;
  map.steps = flat ? BatchSteps{side.value_steps.per_set / p.images, 0} : side.value_steps;
  // The innermost axis comes first. `pitches[i]` is that of axis i + 1.
  cuuint64_t sizes[5] = {cuuint64_t(pixel_bytes)}, pitches[4] = {cuuint64_t(pixel_bytes)};
  cuuint32_t piece[5] = {kSlotBytes, 1, 1, 1, 1}, strides[5] = {1, 1, 1, 1, 1};
  for (int i = 1; i <= 3; ++i) {
    const MappedAxis& axis = axes[3 - i];
    sizes[i] = std::max(axis.size, 1);
    pitches[i] = pitches[i - 1] * sizes[i];
    piece[i] = axis.slots * axis.stride;
    strides[i] = axis.stride;
  }
  sizes[4] = map.steps(p.sets - 1, p.images - 1) + 1;
  const CUresult result =
      encode(&map.map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 5, const_cast<void*>(side.values), sizes,
             pitches, piece, strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

std::optional<Boxes> LayBoxes(Tiling& t) {
  Boxes boxes = {};
  int runs[3], bytes = kSlotBytes;
  for (int i = 2; i >= 0; --i) {
    TiledAxis& axis = t.axes[i];
    if (StrideOf(axis) > kLongestStride) return {};
    runs[i] = axis.box / axis.extent;
    const int pieces = CeilDiv(axis.extent, kLongestPiece / StrideOf(axis));
    const bool is_line = i == 2 && t.axes[0].extent * t.axes[1].extent == 1;
    if (pieces > 1 && !is_line) return {};
    if (i == 2) boxes.pieces = pieces, boxes.piece_slots = CeilDiv(axis.extent, pieces);
    axis.box = axis.extent = RoundUp(axis.extent, pieces);
    axis.slot_bytes = bytes;
    bytes *= axis.box;
  }
  t.patch_bytes = bytes;
  t.patch_slots = bytes / kSlotBytes;
  if (t.flat) std::fill_n(runs, 3, 1);
  boxes.run_count = runs[0] * runs[1] * runs[2];

  // Each run's first tap collects the others.
  int firsts[kMaxChunkTaps] = {};
  for (int tap = 0; tap < t.chunk_taps; ++tap) {
    int offset = 0;
    for (int i = 2, rest = tap; i >= 0; --i) {
      const AxisMap& map = t.axes[i].map;
      const int along = t.axes[i].chunk_taps.DivMod(rest);
      const int shift = map.dilation / std::gcd(map.stride, map.dilation);
      offset += along / runs[i] * shift * t.axes[i].slot_bytes;
      firsts[tap] += along % runs[i] * t.tap_shifts[i];
      boxes.runs[tap].shift[i] = along % runs[i] * map.dilation;
    }
    if (!t.flat) t.tap_offsets[tap] = offset;
    boxes.runs[firsts[tap]].taps |= 1u << tap;
  }
  for (int tap = 0; tap < t.chunk_taps; ++tap) {
    boxes.runs[tap].taps = boxes.runs[firsts[tap]].taps;
    // A stride phase that no tap reaches reads an empty source, which TMA has no way to describe.
    for (const TiledAxis& axis : t.axes) {
      if (axis.map.src_size == 0) boxes.runs[tap].shift[1] = kNowhere;
    }
  }
  return boxes;
}

cudaError_t MapSource(const Problem& p, const Side& side, int pixel_bytes, const Tiling& t,
                      const Boxes& boxes, TensorMap& map) {
  MappedAxis axes[3];
  for (int i = 0; i < 3; ++i) {
    const TiledAxis& axis = t.axes[i];
    axes[i] = {axis.map.src_size, i == 2 ? boxes.piece_slots : int{axis.extent}, StrideOf(axis)};
  }
  return Encode(p, side, pixel_bytes, t.flat, axes, map);
}

cudaError_t MapDestination(const Problem& p, const Side& side, int pixel_bytes, const Tiling& t,
                           TensorMap& map) {
  MappedAxis axes[3];
  for (int i = 0; i < 3; ++i) axes[i] = {t.axes[i].map.dst_size, t.axes[i].patch, 1};
  return Encode(p, side, pixel_bytes, t.flat, axes, map);
}

}  // namespace rrconv::wide
