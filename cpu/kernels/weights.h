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
  const bool scattered = pass.transposed && blocking.feed != Feed::kLanewise;
  int64_t offsets[kMostChannels];
  T gathered[kMostChannels];
  for (int64_t i = 0; scattered && i < block.channels; ++i) {
    int64_t group = block.channel + i;
    const int64_t in = DivMod(group, p.in_per_group);
    offsets[i] = in * p.out_channels() + group * p.out_per_group;
  }

  if (blocking.feed == Feed::kFolded) {
    std::fill_n(packed, pass.rows * pass.row_vectors(), Vector<T>{});
    const int64_t source_step = scattered ? 1 : p.out_channels();
    for (int64_t tap = 0; tap < pass.rows; ++tap) {
      for (int v = 0; v < block.channels; ++v) {
        const T* column = kernel + tap * tap_size + (scattered ? offsets[v] : block.channel + v);
        for (int64_t c = 0; c < blocking.ins; ++c) {
          const int64_t step = tap * blocking.steps + c / kLanes<T>;
          packed[step * blocking.vectors + v][c % kLanes<T>] =
              Broadcast(column[c * source_step])[0];
        }
      }
    }
    return;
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
  const Blocking& blocking = pass.blocking;

  // Each of the `taps` has a row of the result for each of `ins` channels.
  const auto reduce = [&](void* result, int64_t taps, int ins) {
    const auto store = [&](Vector<T> sum, int64_t row, int channel, int count) {
      const int64_t at = (set * taps * ins + row) * p.out_channels() + block.channel + channel;
      if (p.wide_gradients) {
        Store(sum, static_cast<Sum<T>*>(result) + at, count);
      } else {
        Store(sum, static_cast<T*>(result) + at, count);
      }
    };
    const int step_channels = blocking.feed == Feed::kFolded ? kLanes<T> : 1;
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int in = 0; in < ins; in += step_channels, partials += blocking.vectors) {
        for (int v = 0; v < block.vectors; ++v) {
          Vector<T> sum = partials[v];
          for (int split = 1; split < pass.splits; ++split) sum += partials[split * split_step + v];
          if (blocking.feed != Feed::kFolded) {
            store(sum, tap * ins + in, v * kLanes<T>, block.channels - v * kLanes<T>);
            continue;
          }
          for (int lane = 0; lane < std::min(kLanes<T>, ins - in); ++lane) {
            store(Splat<Vector<T>>(sum[lane]), tap * ins + in + lane, v, 1);
          }
        }
      }
    }
  };
  if (b.dkernel != nullptr) reduce(b.dkernel, p.taps(), p.in_per_group);
  if (b.dbias != nullptr) reduce(b.dbias, 1, 1);
}

}  // namespace rrconv::cpu::RRCONV_ISA
