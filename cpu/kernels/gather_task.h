// What the kernels that write y or dx have in common: a tile of pixels and a range of blocks.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/normalize.h"
#include "cpu/taps.h"

namespace rrconv::cpu::RRCONV_ISA {

// S is the type of the source.
template <typename T, typename S>
struct GatherTask {
  const Pass& pass;
  const int tile_index, range, image, set;
  const Share blocks = {pass.blocking.count, pass.ranges, range};
  const PixelTile tile = {pass, set, image, tile_index};
  const Image<S> source = Image<S>::Source(pass, set, image);
  const BlockScaler<T> scaler = {pass, set, image, tile.first()};
  const Epilogue<T> epilogue = {pass, set, image, tile.first()};

  GatherTask(const Pass& pass, int64_t task)
      : pass(pass),
        tile_index(DivMod(task, pass.tiles)),
        range(DivMod(task, pass.ranges)),
        image(DivMod(task, pass.problem.images)),
        set(task) {}

  // For a pixel that has the pad label.
  void Zero(const Block& block, int pixel) const {
    scaler.Zero(block, pixel);
    epilogue.Zero(block, pixel);
  }

  const Vector<T>* weights(int block) const {
    return static_cast<const Vector<T>*>(pass.packed) + pass.packed_offset(set, 0, block);
  }
};

}  // namespace rrconv::cpu::RRCONV_ISA
