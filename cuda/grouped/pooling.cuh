// Reduces the vectors of a pooling window, which are added in the order of their positions.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/vector.cuh"

namespace rrconv {

// The maximum of a vector's values over a window and, with kWinners, the first position that has
// it.
template <typename T, bool kWinners>
struct Maximum {
  uint32_t words[4] = {}, positions[4] = {};  // a position is as wide as a value
  bool empty = true;

  __device__ __forceinline__ void Add(const Packed<T, 16 / sizeof(T)>& vector, int position) {
    const uint32_t spread = sizeof(T) == 2 ? position * 0x10001u : position;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kWinners) {
        const uint32_t wins = empty ? ~0u : GreaterMask(T(), vector.words[i], words[i]);
        positions[i] = (positions[i] & ~wins) | (spread & wins);
      }
      words[i] = empty ? vector.words[i] : MaxOrNan(T(), words[i], vector.words[i]);
    }
    empty = false;
  }

  // `byte` counts from the start of the result.
  __device__ __forceinline__ void Store(const Problem&, const Buffers& b, int64_t byte,
                                        int alignment, int valid) const {
    StoreWords<sizeof(T)>(static_cast<char*>(b.y) + byte, words, alignment, valid);
    if (!kWinners) return;
    const uint32_t low = __byte_perm(positions[0], positions[1], 0x6420);
    const uint32_t high = __byte_perm(positions[2], positions[3], 0x6420);
    char* winners = reinterpret_cast<char*>(b.winners) + byte / sizeof(T);
    if constexpr (sizeof(T) == 2) {
      StoreWords<1>(winners, {low, high}, alignment / 2, valid / 2);
    } else {
      StoreWords<1>(winners, {__byte_perm(low, high, 0x6420)}, alignment / 4, valid / 4);
    }
  }
};

template <typename T>
struct Average {
  using Vector = Packed<T, 16 / sizeof(T)>;
  float sums[16 / sizeof(T)] = {};

  __device__ __forceinline__ void Add(const Vector& vector, int) {
#pragma unroll
    for (int c = 0; c < 16 / sizeof(T); ++c) sums[c] += vector[c];
  }

  __device__ __forceinline__ void Store(const Problem& p, const Buffers& b, int64_t byte,
                                        int alignment, int valid) {
    const float share = 1.f / p.pooling.taps();
    Transform<16 / sizeof(T)>(sums, [&](float sum) { return sum * share; });
    StoreWords<sizeof(T)>(static_cast<char*>(b.y) + byte, Vector::Round(sums).words, alignment,
                          valid);
  }
};

}  // namespace rrconv
