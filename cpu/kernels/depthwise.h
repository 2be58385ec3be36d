// Depthwise y or dx. A pixel's sums stay in registers while its list of taps is walked.
#pragma once

#include "cpu/kernels/gather_task.h"

namespace rrconv::cpu::RRCONV_ISA {

constexpr int kAheadBytes = 4096;

template <typename T, typename S, int kVectors>
[[gnu::noinline]] void ScaleAndFinish(const GatherTask<T, S>& task, const Block& block, int pixel,
                                      const Links links, const Vector<T>* weights,
                                      Vector<T> (&sums)[kVectors]) {
  const int kept = links.end - links.begin;
  if (!task.scaler.ScaleAlike(block, pixel, kept, sums)) {
    Vector<T> totals[kVectors] = {}, spilled[kVectors];
    const int64_t row = task.pass.row_vectors();
    for (const Link* link = links.begin; task.scaler.needs_weights() && link < links.end; ++link) {
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[v] += weights[link->index * row + v];
    }
    RR_UNROLL
    for (int v = 0; v < kVectors; ++v) spilled[v] = totals[v];
    task.scaler.Scale(block, pixel, kept, spilled, sums);
  }
  task.epilogue.Finish(block, pixel, sums);
}

template <typename T, typename S, int kVectors>
void DepthwiseBlock(const GatherTask<T, S>& task, const TapsByPixel& lists, const Block block,
                    const Vector<T>* weights, int begin, int end) {
  // Narrow blocks deal their taps to several sums, so that one need not wait for the last.
  constexpr int kChains = kVectors == 1 ? 4 : kVectors <= 3 ? 2 : 1;
  const Image<S> source = task.source.From(0, block.source);
  const int64_t row = task.pass.row_vectors();
  // Taps that revisit the last few pixels hide the stream from the processor's prefetcher.
  const bool streams = task.pass.rows <= kSmallWindow;
  for (int pixel = begin; pixel < end; ++pixel) {
    if (!task.tile.live(pixel)) {
      task.Zero(block, pixel);
      continue;
    }
    Vector<T> sums[kChains][kVectors] = {};
    const auto add = [&](Link link, int chain) RR_INLINE_LAMBDA {
      const S* values = source[link.source];
      const Vector<T>* tap = weights + link.index * row;
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[chain][v] += source.Read(values, v, kVectors) * tap[v];
    };
    const Links links = lists[pixel];
    const Link* link = links.begin;
    if (streams && link < links.end) {
      const int newest = std::max(link->source, links.end[-1].source);
      source.Prefetch(newest * source.channels + kAheadBytes / sizeof(S), kVectors * kLanes<T>);
    }
    for (; links.end - link >= kChains; link += kChains) {
      RR_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(link[chain], chain);
    }
    if constexpr (kChains > 1) {
      for (; link < links.end; ++link) add(*link, 0);
      RR_UNROLL
      for (int chain = 1; chain < kChains; ++chain) {
        RR_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[0][v] += sums[chain][v];
      }
    }
    if (!task.scaler.scales()) {
      task.epilogue.Finish(block, pixel, sums[0]);
      continue;
    }
    Vector<T> spilled[kVectors];  // a copy, so that the sums themselves can stay in registers
    RR_UNROLL
    for (int v = 0; v < kVectors; ++v) spilled[v] = sums[0][v];
    ScaleAndFinish(task, block, pixel, links, weights, spilled);
  }
}

template <typename T, typename S>
void Depthwise(const Pass& pass, int64_t index) {
  // A small window is bound by memory, which is fastest in order: all channels of a pixel at once.
  // A larger one is bound by the cache, and keeps one block's weights there for many pixels.
  const int run = pass.rows <= kSmallWindow && pass.blocking.count > 1 ? 1 : kTilePixels;
  const GatherTask<T, S> task(pass, index);
  const Vector<T>* const weights = task.weights(0);
  const int64_t block_vectors = pass.packed_offset(0, 0, 1);
  TapsByPixel lists;
  for (int begin = 0, listed = 0, end; begin < task.tile.size(); begin = end) {
    if (begin == listed) listed = lists.Fill(task.tile, begin);
    end = std::min(begin + run, listed);
    for (int b = task.blocks.begin; b < task.blocks.end; ++b) {
      const Block block = pass.blocking[b];
      WithConstant<MostVectors(Feed::kLanewise)>(block.vectors, [&](auto vectors) {
        DepthwiseBlock<T, S, vectors()>(task, lists, block, weights + b * block_vectors, begin,
                                        end);
      });
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
