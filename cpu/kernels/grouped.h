// Grouped y or dx. Each tap is a small matrix product of the pixels that it reaches with its
// weights, added to the tile's sums in the cache.
#pragma once

#include "cpu/kernels/gather_task.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename T, Feed kFeed, int kVectors>
void AddTap(const Image<T> source, const Links links, const Vector<T>* weights,
            const Blocking& blocking, Indices<T> starts, Vector<T> (*totals)[kVectors]) {
  // As many pixels as 16 registers hold.
  constexpr int kPixels = kFeed == Feed::kShuffled ? 4 : kVectors == 1 ? 8 : 12 / kVectors;
  const int ins = blocking.ins, step = blocking.vectors, count = links.end - links.begin;
  for (int first = 0; first < count; first += kPixels) {
    // A short last group repeats its last pixel, which then stores the same sums again.
    const auto link = [&](int i) { return links.begin[std::min(first + i, count - 1)]; };
    const T* values[kPixels];
    Vector<T> sums[kPixels][kVectors], loaded[kPixels];
    RR_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      values[i] = source[link(i).source];
      if constexpr (kFeed == Feed::kShuffled) loaded[i] = source.Read(values[i], 0, 1);
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = totals[link(i).index][v];
    }
    const Vector<T>* row = weights;
    Indices<T> lanes = starts;
    for (int64_t c = 0; c < ins; ++c, row += step, lanes += 1) {
      RR_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        const Vector<T> factor =
            kFeed == Feed::kShuffled ? Shuffle(loaded[i], lanes) : Broadcast(values[i][c]);
        RR_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * row[v];
      }
    }
    RR_UNROLL
    for (int i = 0; i < kPixels; ++i) {
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v) totals[link(i).index][v] = sums[i][v];
    }
  }
}

// What each pixel of a tile has kept of its window, for one block.
template <typename T>
struct Divisors {
  int taps[kTilePixels];
  Vector<T> weights[kTilePixels][MostVectors(Feed::kBroadcast)];

  [[gnu::noinline]] void Add(const BlockScaler<T>& scaler, const Blocking& blocking,
                             const Links links, const Vector<T>* tap, int vectors) {
    if (!scaler.needs_weights()) {
      for (const Link* link = links.begin; link < links.end; ++link) ++taps[link->index];
      return;
    }
    for (int v = 0; v < vectors; ++v) {
      Vector<T> sum = {};
      for (int64_t c = 0; c < blocking.ins; ++c) sum += tap[c * blocking.vectors + v];
      for (const Link* link = links.begin; link < links.end; ++link) weights[link->index][v] += sum;
    }
  }
};

template <typename T, typename S, Feed kFeed, int kVectors>
[[gnu::noinline]] void GroupedBlock(const GatherTask<T, S>& task, PixelsByTap& lists,
                                    Divisors<T>& kept, int index) {
  const Pass& pass = task.pass;
  const Block block = pass.blocking[index];
  const Indices<T> starts = GroupStarts<T>(pass.blocking);
  const int taps = task.tile.any_live() ? pass.rows : 0;
  Vector<T> totals[kTilePixels][kVectors];
  std::memset(totals, 0, task.tile.size() * sizeof totals[0]);
  const BlockScaler<T>& scaler = task.scaler;
  // Every block keeps the same taps, but has its own weights.
  const bool finds_divisors =
      scaler.needs_weights() || (scaler.scales() && index == task.blocks.begin);
  if (finds_divisors) std::memset(kept.taps, 0, sizeof kept.taps);
  if (scaler.needs_weights()) std::memset(kept.weights, 0, sizeof kept.weights);
  for (int tap = 0; tap < taps; ++tap) {
    // A window that fits one batch is listed once for all blocks.
    if (tap % kBatchTaps == 0 && (taps > kBatchTaps || index == task.blocks.begin)) {
      lists.Fill(task.tile, tap, std::min(tap + kBatchTaps, taps));
    }
    const Vector<T>* const weights = task.weights(index) + tap * pass.row_vectors();
    AddTap<S, kFeed, kVectors>(task.source.From(0, block.source), lists[tap], weights,
                               pass.blocking, starts, totals);
    if (finds_divisors) kept.Add(scaler, pass.blocking, lists[tap], weights, kVectors);
  }
  for (int pixel = 0; pixel < task.tile.size(); ++pixel) {
    if (!task.tile.live(pixel)) {
      task.Zero(block, pixel);
      continue;
    }
    if (scaler.scales() && !scaler.ScaleAlike(block, pixel, kept.taps[pixel], totals[pixel])) {
      scaler.Scale(block, pixel, kept.taps[pixel], kept.weights[pixel], totals[pixel]);
    }
    task.epilogue.Finish(block, pixel, totals[pixel]);
  }
}

template <typename T, typename S>
void Grouped(const Pass& pass, int64_t index) {
  const GatherTask<T, S> task(pass, index);
  PixelsByTap lists;
  Divisors<T> kept;
  for (int b = task.blocks.begin; b < task.blocks.end; ++b) {
    if (pass.blocking.feed == Feed::kShuffled) {
      GroupedBlock<T, S, Feed::kShuffled, 1>(task, lists, kept, b);
    } else {
      WithConstant<MostVectors(Feed::kBroadcast)>(pass.blocking[b].vectors, [&](auto vectors) {
        GroupedBlock<T, S, Feed::kBroadcast, vectors()>(task, lists, kept, b);
      });
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
