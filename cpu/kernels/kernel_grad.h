// Partial sums of dkernel and dbias. A tap's sums stay in registers while the pixels of a tile that
// it reaches are walked, and are then added to those of earlier tiles. D is the type of dy.
#pragma once

#include "cpu/kernels/normalize.h"
#include "cpu/taps.h"

namespace rrconv::cpu::RRCONV_ISA {

// Adds to the gradients of one tap for the blocking's steps from `in` on, kRows at a time.
// Groups read dy many times over, and do so from `copy`, whose pixels are adjacent in the cache.
template <typename T, typename D, Feed kFeed, int kVectors, int kRows>
void AddGradients(const Image<T> x, const Image<D> dy, const Vector<T>* copy, const Links links,
                  const Blocking& blocking, Indices<T> starts, int in, Vector<T>* totals) {
  for (; in + kRows <= blocking.steps; in += kRows) {
    Vector<T> sums[kRows][kVectors] = {};
    for (const Link* link = links.begin; link < links.end; ++link) {
      const T* values = x[link->source];
      if constexpr (kFeed == Feed::kLanewise) {
        RR_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[0][v] += x.Read(values, v, kVectors) * dy.Read(dy[link->index], v, kVectors);
        }
      } else {
        Vector<T> cotangent[kVectors], loaded = {};
        RR_UNROLL
        for (int v = 0; v < kVectors; ++v) cotangent[v] = copy[link->index * kVectors + v];
        if constexpr (kFeed == Feed::kShuffled) loaded = x.Read(values, 0, 1);
        RR_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vector<T> factor =
              kFeed == Feed::kShuffled ? Shuffle(loaded, starts + static_cast<uint32_t>(in + r))
              : kFeed == Feed::kFolded ? x.Read(values + int64_t{in} * kLanes<T>, r, kRows)
                                       : Broadcast((values + in)[r]);
          RR_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * cotangent[v];
        }
      }
    }
    RR_UNROLL
    for (int r = 0; r < kRows; ++r) {
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v)
        totals[int64_t{in + r} * blocking.vectors + v] += sums[r][v];
    }
  }
  if constexpr (kRows > 1) {
    AddGradients<T, D, kFeed, kVectors, kRows / 2>(x, dy, copy, links, blocking, starts, in,
                                                   totals);
  }
}

template <typename T>
void AddBiasGradients(const Image<T> dy, const PixelTile& tile, Feed feed, int vectors,
                      Vector<T>* totals) {
  Vector<T> sums[MostVectors(Feed::kLanewise)] = {};
  for (int pixel = 0; pixel < tile.size(); ++pixel) {
    if (!tile.live(pixel)) continue;
    for (int v = 0; v < vectors; ++v) sums[v] += dy.Read(feed, pixel, v, vectors);
  }
  for (int v = 0; v < vectors; ++v) totals[v] += sums[v];
}

// With Normalize::kWeight, a weight is part of the divisors too. That takes dy * quotient from the
// gradient of every weight of a tap. Here dy has its factors, so it is 0 in an empty window, whose
// quotient may be NaN.
template <typename T, typename D>
[[gnu::noinline]] void SubtractQuotients(const Image<D> dy, const Image<T> quotients, int pixels,
                                         const PixelsByTap& lists, Share taps,
                                         const Blocking& blocking, int vectors, Vector<T>* totals) {
  constexpr int kChains = 4;
  Vector<T> terms[kTilePixels];
  for (int v = 0; v < vectors; ++v) {
    for (int i = 0; i < pixels; ++i) {
      terms[i] = ScaleCotangent(quotients.Read(blocking.feed, i, v, vectors),
                                dy.Read(blocking.feed, i, v, vectors));
    }
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      const Links links = lists[tap];
      const Link* link = links.begin;
      Vector<T> sums[kChains] = {};
      for (; links.end - link >= kChains; link += kChains) {
        RR_UNROLL
        for (int chain = 0; chain < kChains; ++chain) sums[chain] += terms[link[chain].index];
      }
      for (; link < links.end; ++link) sums[0] += terms[link->index];
      const Vector<T> sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      for (int64_t c = 0; c < blocking.steps; ++c) {
        totals[(tap * blocking.steps + c) * blocking.vectors + v] -= sum;
      }
    }
  }
}

template <typename T, typename D>
auto GradientAdder(Feed feed, int vectors) {
  auto adder = AddGradients<T, D, Feed::kShuffled, 1, 4>;
  if (feed == Feed::kLanewise) {
    WithConstant<MostVectors(Feed::kLanewise)>(
        vectors, [&](auto n) { adder = AddGradients<T, D, Feed::kLanewise, n(), 1>; });
  } else if (feed == Feed::kBroadcast) {
    WithConstant<MostVectors(Feed::kBroadcast)>(vectors, [&](auto n) {
      adder = AddGradients<T, D, Feed::kBroadcast, n(), (n() == 1 ? 8 : 4)>;
    });
  } else if (feed == Feed::kFolded) {
    WithConstant<MostVectors(Feed::kFolded)>(vectors, [&](auto n) {
      adder = AddGradients<T, D, Feed::kFolded, n(), (n() == 4 ? 2 : 4)>;
    });
  }
  return adder;
}

template <typename T, typename D>
void PartialSums(const Pass& pass, int64_t task) {
  const Problem& p = pass.problem;
  const Blocking& blocking = pass.blocking;
  const int batch = DivMod(task, pass.batches), range = DivMod(task, pass.ranges);
  const int split = DivMod(task, pass.splits), set = task;
  const Share blocks(blocking.count, pass.ranges, range);
  const Share tiles(p.images * pass.tiles, pass.splits, split);
  const bool has_bias_row = pass.buffers.dbias != nullptr;
  const Share taps(pass.rows - has_bias_row, pass.batches, batch);
  const bool sums_bias = has_bias_row && batch + 1 == pass.batches;

  const auto totals = [&](int block, int64_t row) {
    return static_cast<Vector<T>*>(pass.packed) + pass.packed_offset(set, split, block) +
           row * pass.row_vectors();
  };
  for (int b = blocks.begin; b < blocks.end; ++b) {
    const int64_t rows = taps.end - taps.begin + sums_bias;
    std::memset(totals(b, taps.begin), 0, rows * pass.row_vectors() * kVectorBytes);
  }

  const Indices<T> starts = GroupStarts<T>(blocking);
  PixelsByTap lists;
  Vector<T> copy[kTilePixels * MostVectors(Feed::kFolded)];
  for (int64_t t = tiles.begin; t < tiles.end; ++t) {
    const int image = t / pass.tiles;
    const PixelTile tile(pass, set, image, t % pass.tiles);
    if (!tile.any_live()) continue;
    lists.Fill(tile, taps.begin, taps.end);
    const Image<T> inputs = Image<T>::Source(pass, set, image);
    const Image<D> cotangents = Image<D>::Output(pass, pass.buffers.dy, p.steps.dy(set, image));
    for (int b = blocks.begin; b < blocks.end; ++b) {
      const Block block = blocking[b];
      const Image<T> x = inputs.From(0, block.source);
      const Image<D> dy = cotangents.From(tile.first(), block.channel);
      for (int i = 0; blocking.feed != Feed::kLanewise && i < tile.size(); ++i) {
        for (int v = 0; v < block.vectors; ++v)
          copy[i * block.vectors + v] = dy.Read(blocking.feed, i, v, block.vectors);
      }
      if (blocking.feed == Feed::kLanewise && p.taps() <= kSmallWindow) {
        // A block reads a little of each pixel, which the processor's prefetcher does not follow.
        const int64_t part = int64_t{tile.size()} * blocking.channels,
                      next = tile.first() + tile.size();
        inputs.Prefetch(next * inputs.channels + b * part, part);
        cotangents.Prefetch(next * cotangents.channels + b * part, part);
      }
      const auto add = GradientAdder<T, D>(blocking.feed, block.vectors);
      for (int tap = taps.begin; tap < taps.end; ++tap) {
        const Links links = lists[tap];
        if (links.begin != links.end) add(x, dy, copy, links, blocking, starts, 0, totals(b, tap));
      }
      if (p.has_quotients) {
        const Image<T> quotients =
            Image<T>::Output(pass, pass.buffers.quotients, p.steps.quotients(set, image));
        SubtractQuotients(dy, quotients.From(tile.first(), block.channel), tile.size(), lists, taps,
                          blocking, block.vectors, totals(b, 0));
      }
      if (sums_bias) AddBiasGradients(dy, tile, blocking.feed, block.vectors, totals(b, taps.end));
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
