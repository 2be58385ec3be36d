// The arithmetic of the pixel method, on planes. A tap that does not count leaves a sum as it was,
// so the result has the same bits whether or not codes are compared.
#pragma once

#include "cpu/pixel/codes.h"

namespace rrconv::cpu::RRCONV_ISA {

// Channels that share one comparison of codes. With the vectors or taps that go with them, they
// give enough independent sums to hide the latency of a multiply-add, and still fit in registers.
constexpr int kChannelsTogether = 4, kMostTogether = 8;
constexpr int Together(int channels) { return channels == 1 ? 8 : channels == 2 ? 4 : 2; }

// Calls f(first channel, channels), with the latter as a constant.
template <typename F>
void InBlocks(int channels, F f) {
  for (int first = 0; first < channels; first += kChannelsTogether) {
    WithConstant<kChannelsTogether>(std::min(kChannelsTogether, channels - first),
                                    [&](auto n) { f(first, n); });
  }
}

// A tile whose halo has been copied, into a plane for each output channel. S is the accumulator's
// type.
template <typename S>
struct StagedTile {
  TileCodes<Indices<S>> codes;
  const int channels;
  const Planes<Vector<S>> values = {channels, codes.sources.halo.size()};
  // For each vector of destinations, the position of its sources under a tap at offset 0. The list
  // is padded to a multiple of kMostTogether.
  std::vector<int> origins = {};
  int vectors = 0;

  StagedTile(const Pass& pass, Point phase)
      : codes(pass, phase), channels(pass.problem.out_channels()) {
    for (int z = 0; z < pass.tile[0]; ++z) {
      for (int y = 0; y < pass.tile[1]; ++y) {
        for (int x = 0; x < pass.tile[2]; x += kLanes<S>) {
          origins.push_back(codes.sources.halo.offset(z, y, x));
        }
      }
    }
    vectors = origins.size();
    origins.resize(CeilDiv(vectors, kMostTogether) * kMostTogether);
  }

  RR_INLINE Indices<S> destination_codes(int vector) const {
    return LoadLanes<Indices<S>>(codes.destinations.codes[0] + vector * kLanes<S>);
  }

  // Calls f(first channel, channels, whether to compare codes), with the last two as constants.
  template <typename F>
  void ForEachChannelBlock(F f) const {
    InBlocks(channels, [&](int first, auto n) {
      codes.uniform ? f(first, n, std::false_type()) : f(first, n, std::true_type());
    });
  }
};

// Writes sums[vector * stride + channel], for the padded list of vectors. They sum each tap's
// weight times value(channel, position). A tap's weights are `row` lanes apart.
template <int kChannels, bool kCompares, typename S, typename F>
RR_INLINE void SumTaps(const StagedTile<S>& tile, const S* weights, int64_t row, F value,
                       Vector<S>* sums, int stride) {
  using V = Vector<S>;
  constexpr int kVectors = Together(kChannels);
  const auto* const codes = tile.codes.sources.codes[0];
  for (int begin = 0; begin < tile.vectors; begin += kVectors) {
    V totals[kVectors][kChannels] = {};
    int64_t origins[kVectors];
    Indices<S> wanted[kVectors];
    RR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      origins[v] = tile.origins[begin + v];
      if constexpr (kCompares) {
        wanted[v] = tile.destination_codes(std::min(begin + v, tile.vectors - 1));
      }
    }
    for (const Halo::Tap tap : tile.codes.sources.halo.taps()) {
      const S* const weight = weights + tap.index * row;
      RR_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        RR_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          const V sum = totals[v][c] + value(c, tap.offset + origins[v]) * weight[c];
          if constexpr (kCompares) {
            const auto counts = LoadLanes<Indices<S>>(codes + tap.offset + origins[v]) == wanted[v];
            totals[v][c] = counts ? sum : totals[v][c];
          } else {
            totals[v][c] = sum;
          }
        }
      }
    }
    RR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      RR_UNROLL
      for (int c = 0; c < kChannels; ++c) sums[(begin + v) * stride + c] = totals[v][c];
    }
  }
}

template <typename S>
[[gnu::noinline]] void GatherSums(const StagedTile<S>& tile, const S* weights, int64_t row,
                                  Vector<S>* sums) {
  tile.ForEachChannelBlock([&](int first, auto channels, auto compares) {
    const S* const values = tile.values[first];
    const int64_t plane = tile.values[1] - tile.values[0];
    const auto value = [=](int c, int64_t at) {
      return LoadLanes<Vector<S>>(values + c * plane + at);
    };
    SumTaps<channels(), compares()>(tile, weights + first, row, value, sums + first, tile.channels);
  });
}

// The same for sources that are all 1, in a tile that is not uniform.
template <typename S>
[[gnu::noinline]] void GatherDivisors(const StagedTile<S>& tile, int channels, const S* weights,
                                      int64_t row, Vector<S>* divisors) {
  InBlocks(channels, [&](int first, auto n) {
    const auto one = [](int, int64_t) { return S{1}; };
    SumTaps<n(), true>(tile, weights + first, row, one, divisors + first, channels);
  });
}

// Adds the tile's products of x and dy to sums[tap * channels + channel]. With kCentres, each x
// first loses its destination's quotient.
template <bool kCentres, typename S>
[[gnu::noinline]] void AddTapSums(const StagedTile<S>& tile, const Planes<Vector<S>>& dy,
                                  const Planes<Vector<S>>& quotients, Vector<S>* sums) {
  using V = Vector<S>;
  const std::vector<Halo::Tap>& taps = tile.codes.sources.halo.taps();
  const int count = taps.size();
  tile.ForEachChannelBlock([&](int first, auto channels, auto compares) {
    // Odd windows are the usual ones, and three taps at a time divide more of them than two.
    constexpr int kChannels = channels(), kTaps = kChannels == 1 ? 5 : 3;
    const auto* const codes = tile.codes.sources.codes[0];
    const S *const values = tile.values[first], *const cotangents = dy[first];
    const S* const centres = kCentres ? quotients[first] : nullptr;
    const int64_t plane = tile.values[1] - tile.values[0], dy_plane = dy[1] - dy[0];
    for (int begin = 0; begin < count; begin += kTaps) {
      V totals[kTaps][kChannels] = {};
      int64_t offsets[kTaps];
      RR_UNROLL
      for (int t = 0; t < kTaps; ++t) offsets[t] = taps[std::min(begin + t, count - 1)].offset;
      for (int v = 0; v < tile.vectors; ++v) {
        const int64_t origin = tile.origins[v];
        RR_UNROLL
        for (int t = 0; t < kTaps; ++t) {
          RR_UNROLL
          for (int c = 0; c < kChannels; ++c) {
            const int64_t destination = c * dy_plane + v * kLanes<S>;
            V value = LoadLanes<V>(values + origin + c * plane + offsets[t]);
            if constexpr (kCentres) value -= LoadLanes<V>(centres + destination);
            const V sum = totals[t][c] + value * LoadLanes<V>(cotangents + destination);
            if constexpr (compares) {
              const auto counts =
                  LoadLanes<Indices<S>>(codes + origin + offsets[t]) == tile.destination_codes(v);
              totals[t][c] = counts ? sum : totals[t][c];
            } else {
              totals[t][c] = sum;
            }
          }
        }
      }
      RR_UNROLL
      for (int t = 0; t < kTaps; ++t) {
        if (begin + t >= count) break;
        RR_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          sums[(begin + t) * tile.channels + first + c] += totals[t][c];
        }
      }
    }
  });
}

// Adds dy at the tile's live destinations to sums[channel].
template <typename S>
void AddBiasSums(const StagedTile<S>& tile, const Planes<Vector<S>>& dy, Vector<S>* sums) {
  for (int c = 0; c < tile.channels; ++c) {
    Vector<S> total = {};
    for (int v = 0; v < tile.vectors; ++v) {
      const Vector<S> sum = total + LoadLanes<Vector<S>>(dy[c] + v * kLanes<S>);
      const auto live = tile.destination_codes(v) != tile.codes.kDead;
      total = tile.codes.uniform ? sum : live ? sum : total;
    }
    sums[c] += total;
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
