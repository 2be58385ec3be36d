// Grouped y or dx under the folded feed. As in depthwise.h, a pixel's sums stay in registers while
// its list of taps is walked.
#pragma once

#include "cpu/kernels/gather_task.h"

namespace rrconv::cpu::RRCONV_ISA {

// One pixel's results, a lane for each of a block's kChannels. `read(source, step, is_last)`
// gives that step's vector of the group's channels.
template <typename T, int kChannels, typename Read>
RR_INLINE Vector<T> FoldedSums(const Blocking& blocking, const Links links,
                               const Vector<T>* weights, Indices<T> last_lanes, Read read) {
  const int64_t row = blocking.vectors, last = blocking.steps - 1;
  Vector<T> totals[kChannels] = {};
  for (const Link* link = links.begin; link < links.end; ++link) {
    const Vector<T>* const tap = weights + link->index * (last + 1) * row;
    // A tap has sums of its own, so that it need not wait for the one before.
    Vector<T> sums[kChannels];
    // Past the group lie other values, which may be NaN.
    const auto tail = Vector<T>(Indices<T>(read(link->source, last, true)) & last_lanes);
    RR_UNROLL
    for (int v = 0; v < kChannels; ++v) sums[v] = tail * tap[last * row + v];
    for (int64_t step = 0; step < last; ++step) {
      const Vector<T> factors = read(link->source, step, false);
      RR_UNROLL
      for (int v = 0; v < kChannels; ++v) sums[v] += factors * tap[step * row + v];
    }
    RR_UNROLL
    for (int v = 0; v < kChannels; ++v) totals[v] += sums[v];
  }
  Vector<T> folded = {};
  RR_UNROLL
  for (int v = 0; v < kChannels; ++v) {
    Indices<T> lane = {};
    lane[v] = 1;
    folded = lane != 0 ? Splat<Vector<T>>(SumOfLanes<Sum<T>>(totals[v])) : folded;
  }
  return folded;
}

template <typename T, typename S, int kChannels>
void FoldedBlock(const GatherTask<T, S>& task, const TapsByPixel& lists, int index, int begin,
                 int end) {
  const Blocking blocking = task.pass.blocking;
  Block block = blocking[index];
  block.vectors = 1;  // once they are folded
  const Image<S> source = task.source.From(0, block.source);
  const Vector<T>* const weights = task.weights(index);
  Indices<T> last_lanes = {};
  for (int i = 0; i <= (blocking.ins - 1) % kLanes<T>; ++i) last_lanes[i] = -1;
  const auto values = [&](int pixel, int64_t step, bool is_last) RR_INLINE_LAMBDA {
    const S* const from = source[pixel] + step * kLanes<T>;
    return is_last ? source.Read(from, 0, 1) : Load(from);
  };
  const auto ones = [](int, int64_t, bool) { return Broadcast<Sum<T>>(1); };

  for (int pixel = begin; pixel < end; ++pixel) {
    if (!task.tile.live(pixel)) {
      task.Zero(block, pixel);
      continue;
    }
    const Links links = lists[pixel];
    const int kept = links.end - links.begin;
    Vector<T> sums[] = {FoldedSums<T, kChannels>(blocking, links, weights, last_lanes, values)};
    if (task.scaler.scales() && !task.scaler.ScaleAlike(block, pixel, kept, sums)) {
      const Vector<T> divisors =
          task.scaler.needs_weights()
              ? FoldedSums<T, kChannels>(blocking, links, weights, last_lanes, ones)
              : Vector<T>{};
      task.scaler.Scale(block, pixel, kept, &divisors, sums);
    }
    task.epilogue.Finish(block, pixel, sums);
  }
}

template <typename T, typename S>
void Folded(const Pass& pass, int64_t index) {
  const GatherTask<T, S> task(pass, index);
  TapsByPixel lists;
  for (int begin = 0, end; begin < task.tile.size(); begin = end) {
    end = lists.Fill(task.tile, begin);
    for (int b = task.blocks.begin; b < task.blocks.end; ++b) {
      WithConstant<std::min(MostVectors(Feed::kFolded), kLanes<T> / 2)>(
          pass.blocking[b].channels,
          [&](auto channels) { FoldedBlock<T, S, channels()>(task, lists, b, begin, end); });
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
