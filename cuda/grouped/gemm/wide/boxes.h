// How boxes are laid out for the tensor memory accelerator (TMA), which copies them.
//
// One instruction copies a *piece*: slots of one plane that are a stride apart along each axis,
// with zeros for those outside the array. So the taps of a chunk fall into *runs*, which read the
// same slots at their own offsets. A 3x3 window has one run, and at stride 2 it has four:
//
//   a b a      a's four taps read the even columns of the even rows
//   c d c      b's two taps read the odd columns of the even rows, and so on
//   a b a
//
// A box holds one run. It is a single piece, unless it is a line too long for that.
#pragma once

#include <cuda.h>

#include <optional>

#include "cuda/grouped/gemm/gemm.h"

namespace rrconv::wide {

using namespace gemm;

constexpr int kPlaneVectors = 8, kPlaneAlignment = 1024;
constexpr int kSlotBytes = kPlaneVectors * kVectorBytes;

struct Run {
  uint32_t taps;
  int shift[3];  // from the source position of the chunk's first tap to that of the run's
};

struct Boxes {
  Run runs[kMaxChunkTaps];  // that each tap is in
  int run_count;
  FastDivisor pieces;  // of a patch's box
  int piece_slots;     // along the last axis
};

// Lays the tiling's boxes out anew, each with one run and no padding. Null if TMA cannot copy them.
std::optional<Boxes> LayBoxes(Tiling& tiling);

// An array of (images, depth, height, width, bytes) as TMA sees it, and the shape of its pieces.
struct TensorMap {
  CUtensorMap map;
  BatchSteps steps;  // to its images
};

cudaError_t MapSource(const Problem& p, const Side& side, int pixel_bytes, const Tiling& tiling,
                      const Boxes& boxes, TensorMap& map);
// Its pieces are patches.
cudaError_t MapDestination(const Problem& p, const Side& side, int pixel_bytes,
                           const Tiling& tiling, TensorMap& map);

}  // namespace rrconv::wide
