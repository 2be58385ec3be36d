// Between the layout of a convolution's kernel and the packed layout of a Pass.
#pragma once

#include "cpu/kernels/vector.h"
#include "cpu/pass.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T>
void PackWeights(const Pass& pass, int64_t task) {
  const Problem& p = pass.problem;
  const Blocking& blocking = pass.blocking;
  const int index = DivMod(task, blocking.count), set = task;
  const Block block = blocking[index];
  const T* kernel =
      static_cast<const T*>(pass.buffers.kernel) + p.steps.kernel(set, 0) * p.kernel_size();
  const int64_t tap_size = int64_t{p.in_per_group} * p.out_channels();
  Vector<T>* packed = static_cast<Vector<T>*>(pass.packed) + pass.packed_offset(set, 0, index);

  // Transposed, the lanes are input channels, whose weights are not adjacent.
  constexpr int kMostChannels = MostVectors(Feed::kLanewise) * kLanes<T>;
  const bool scattered = pass.transposed && !p.depthwise();
  int64_t offsets[kMostChannels];
  T gathered[kMostChannels];
  for (int64_t i = 0; scattered && i < block.channels; ++i) {
    int64_t group = block.channel + i;
    const int64_t in = DivMod(group, p.in_per_group);
    offsets[i] = in * p.out_channels() + group * p.out_per_group;
  }

  for (int64_t tap = 0; tap < pass.rows; ++tap, kernel += tap_size) {
    for (int64_t c = 0; c < blocking.ins; ++c, packed += blocking.vectors) {
      for (int i = 0; scattered && i < block.channels; ++i) gathered[i] = kernel[offsets[i] + c];
      const T* row = scattered ? gathered : kernel + c * p.out_channels() + block.channel;
      for (int v = 0; v < block.vectors; ++v) {
        packed[v] = Load(row + v * kLanes<T>, block.channels - v * kLanes<T>);
      }
    }
  }
}

// Adds up the partial sums, in order, into dkernel and dbias.
template <typename T>
void Reduce(const Pass& pass, int64_t task) {
  const Problem& p = pass.problem;
  const Buffers& b = pass.buffers;
  const int index = DivMod(task, pass.blocking.count), set = task;
  const Block block = pass.blocking[index];
  const Vector<T>* partials =
      static_cast<const Vector<T>*>(pass.packed) + pass.packed_offset(set, 0, index);
  const int64_t split_step = pass.packed_offset(0, 1, 0);

  const auto reduce_rows = [&](void* result, int64_t rows) {
    if (result == nullptr) return;
    for (int64_t row = 0; row < rows; ++row, partials += pass.blocking.vectors) {
      const int64_t first = (set * rows + row) * p.out_channels() + block.channel;
      for (int v = 0; v < block.vectors; ++v) {
        Vector<T> sum = partials[v];
        for (int split = 1; split < pass.splits; ++split) sum += partials[split * split_step + v];
        const int64_t at = first + v * kLanes<T>, count = block.channels - v * kLanes<T>;
        if (p.wide_gradients) {
          Store(sum, static_cast<Sum<T>*>(result) + at, count);
        } else {
          Store(sum, static_cast<T*>(result) + at, count);
        }
      }
    }
  };
  reduce_rows(b.dkernel, p.taps() * p.in_per_group);
  reduce_rows(b.dbias, 1);
}

}  // namespace rrconv::cpu::RRCONV_ISA
