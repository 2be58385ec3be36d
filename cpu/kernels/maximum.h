// The maximum of the taps that count, and its gradient.
//
// The forward pass records each maximum's tap, its *winner*, in a byte. The backward pass needs no
// labels: an input adds up the cotangents of those windows over it that it has won.
#pragma once

#include "cpu/kernels/image.h"
#include "cpu/taps.h"

namespace rrconv::cpu::RRCONV_ISA {

constexpr int kNoWinner = 255;

template <int N>
struct NarrowLanes {
  using Bytes [[gnu::vector_size(N)]] = uint8_t;
  using Shorts [[gnu::vector_size(2 * N)]] = uint16_t;
};

// A byte for each lane, and a number as wide as the lane.
template <typename T>
class Winners {
 public:
  using Taps = Indices<T>;

  RR_INLINE static Taps Of(int tap) { return Splat<Taps>(static_cast<LaneOf<Taps>>(tap)); }

  // Like Load and Store, these touch only the first `count` values.
  RR_INLINE static Taps Read(const uint8_t* from, int64_t count) {
    Bytes bytes = {};
    if (__builtin_expect(count >= kLanes<T>, true)) {
      std::memcpy(&bytes, from, sizeof bytes);
    } else {
      for (int i = 0; i < count; ++i) bytes[i] = from[i];
    }
    return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), Taps);
  }
  RR_INLINE static void Write(Taps taps, uint8_t* to, int64_t count) {
    const Bytes bytes = __builtin_convertvector(__builtin_convertvector(taps, Shorts), Bytes);
    std::memcpy(to, &bytes, count >= kLanes<T> ? sizeof bytes : count);
  }

 private:
  using Bytes = typename NarrowLanes<kLanes<T>>::Bytes;
  // GCC converts lane by lane if a conversion does more than double or halve their width.
  using Shorts = typename NarrowLanes<kLanes<T>>::Shorts;
};

// The first of equal values wins, and NaN beats everything. A window with no taps gives 0.
template <typename T>
RR_INLINE void FindMaxima(const Image<T> x, const Links links, T* y, uint8_t* winners) {
  const bool is_empty = links.begin == links.end;
  for (int c = 0; c < x.channels; c += kLanes<T>) {
    Vector<T> maxima = is_empty ? Vector<T>{} : x.Read(x[links.begin->source] + c, 0, 1);
    Indices<T> taps = Winners<T>::Of(is_empty ? kNoWinner : links.begin->index);
    for (const Link* link = links.begin + !is_empty; link < links.end; ++link) {
      const Vector<T> values = x.Read(x[link->source] + c, 0, 1);
      // Apart, each comparison compiles to one instruction and a mask.
      taps = values > maxima ? Winners<T>::Of(link->index) : taps;
      maxima = values > maxima ? values : maxima;
      taps = values != values ? Winners<T>::Of(link->index) : taps;
      maxima = values != values ? values : maxima;
    }
    Store(maxima, y + c, x.channels - c);
    if (winners != nullptr) Winners<T>::Write(taps, winners + c, x.channels - c);
  }
}

template <typename T>
RR_INLINE void CollectWins(const Image<T> dy, const Image<uint8_t> winners, const Links links,
                           T* dx) {
  for (int c = 0; c < dy.channels; c += kLanes<T>) {
    Vector<T> sums = {};
    for (const Link* link = links.begin; link < links.end; ++link) {
      const uint8_t* const first = winners[link->source] + c;
      const Indices<T> taps = Winners<T>::Read(first, winners.end - first);
      const Vector<T> sum = sums + dy.Read(dy[link->source] + c, 0, 1);
      sums = taps == Winners<T>::Of(link->index) ? sum : sums;
    }
    Store(sums, dx + c, dy.channels - c);
  }
}

template <typename T>
void Maximum(const Pass& pass, int64_t task) {
  const Problem& p = pass.problem;
  const int index = DivMod(task, pass.tiles), image = DivMod(task, p.images), set = task;
  const PixelTile tile(pass, set, image, index);
  const Image<T> source = Image<T>::Source(pass, set, image);
  uint8_t* const winners = pass.buffers.winners;
  const int64_t first = p.dense_steps()(set, image) * pass.pixels() + tile.first();
  TapsByPixel lists;
  for (int pixel = 0, listed = 0; pixel < tile.size(); ++pixel) {
    if (pixel == listed) listed = lists.Fill(tile, pixel);
    const int64_t at = (first + pixel) * p.groups;
    T* const result = static_cast<T*>(pass.result) + at;
    if (pass.transposed) {
      const auto given = Image<uint8_t>::Output(pass, winners, p.steps.winners(set, image));
      CollectWins(source, given, lists[pixel], result);
    } else {
      FindMaxima(source, lists[pixel], result, winners != nullptr ? winners + at : nullptr);
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
