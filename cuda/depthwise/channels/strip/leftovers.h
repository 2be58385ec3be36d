// How another family hands the strip family the tiles of a 2-D problem that it did not take.
#pragma once

#include <functional>

#include "cuda/common/gpu.h"
#include "cuda/common/index.h"

namespace rrconv::strip {

enum Share : int { kNoTiles = 0, kMarkedTiles, kAllTiles };

// The choice is made on the device, so the strip kernels always launch, and end at once where there
// is nothing for them. The default value hands over the whole problem.
struct Leftovers {
  const Share* share = nullptr;
  // For each tile (set, image, down, across) of the destination: negative if it is left.
  const int* marks = nullptr;
  FastDivisor tile_height, tile_width;  // the width is a whole number of strips
  int tiles_down = 0, tiles_across = 0;
  // The kernel gradient of the other tiles, (sets, splits, kernel size), to add to the result.
  // With no splits, the other family has stored the whole result if it left no tile.
  const float* partials = nullptr;
  int splits = 0;

  RR_HOST_DEVICE bool none() const { return share != nullptr && *share == kNoTiles; }

  RR_HOST_DEVICE bool Include(int image, int y, int x) const {
    if (share == nullptr || *share == kAllTiles) return true;
    tile_height.DivMod(y);
    tile_width.DivMod(x);
    return marks[(image * tiles_down + y) * tiles_across + x] < 0;
  }
};

struct LeftoverPlan {
  size_t scratch_bytes = 0;
  std::function<cudaError_t(const Buffers&, const Leftovers&, cudaStream_t)> launch;
  double products = 0;  // if every tile were left
};

// `layout` is what the launch will be given, without the pointers.
LeftoverPlan PlanLeftovers(const Problem& p, const Gpu& gpu, const Leftovers& layout);

}  // namespace rrconv::strip
