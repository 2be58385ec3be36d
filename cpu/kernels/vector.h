// Vectors of the instruction set that this compilation is for, in the compiler's own vector types.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define RR_INLINE [[gnu::always_inline]] inline
#define RR_INLINE_LAMBDA __attribute__((always_inline))
#define RR_UNROLL _Pragma("GCC unroll 16")
#define RR_UNROLL_4 _Pragma("GCC unroll 4")

namespace rrconv::cpu::RRCONV_ISA {

constexpr int kVectorBytes = RRCONV_VECTOR_BYTES;

using Floats [[gnu::vector_size(kVectorBytes)]] = float;
using Doubles [[gnu::vector_size(kVectorBytes)]] = double;
using Words [[gnu::vector_size(kVectorBytes)]] = uint32_t;
using LongWords [[gnu::vector_size(kVectorBytes)]] = uint64_t;
using HalfWords [[gnu::vector_size(kVectorBytes / 2)]] = uint16_t;

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// The vector that values of type T are summed in, and a vector of indices of its lanes.
template <typename T>
using Vector = std::conditional_t<sizeof(T) == 8, Doubles, Floats>;
template <typename T>
using Indices = std::conditional_t<sizeof(T) == 8, LongWords, Words>;
template <typename V>
using LaneOf = std::decay_t<decltype(V()[0])>;
template <typename T>
using Sum = LaneOf<Vector<T>>;
template <typename T>
constexpr int kLanes = kVectorBytes / (sizeof(T) == 8 ? 8 : 4);

template <typename V, typename S>
RR_INLINE V Splat(S value) {
  return value - V{};  // unlike a sum, this keeps the sign of a zero and so costs nothing
}

// Each lane of the result is the lane of `values` that `indices` names.
template <typename V, typename I>
RR_INLINE V Shuffle(V values, I indices) {
#ifdef __clang__
  V result;
  for (size_t i = 0; i < sizeof(V) / sizeof(values[0]); ++i) result[i] = values[indices[i]];
  return result;
#else
  return __builtin_shuffle(values, indices);
#endif
}

// The sum of all lanes, by halves.
template <typename S, int kBytes = kVectorBytes, typename V>
RR_INLINE S SumOfLanes(V values) {
  if constexpr (kBytes == 2 * sizeof(S)) {
    return values[0] + values[1];
  } else {
    typedef S Half [[gnu::vector_size(kBytes / 2)]];
    Half halves[2];
    std::memcpy(halves, &values, kBytes);
    return SumOfLanes<S, kBytes / 2>(halves[0] + halves[1]);
  }
}

RR_INLINE Floats Widen(HalfWords bits, BFloat16) {
  return Floats(__builtin_convertvector(bits, Words) << 16);
}

RR_INLINE HalfWords Narrow(Floats values, BFloat16) {
  const Words bits = Words(values), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? rounded : bits | 0x400000) >> 16, HalfWords);
}

#if defined(__AVX512F__)
RR_INLINE Floats Widen(HalfWords bits, Float16) {
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
}
RR_INLINE HalfWords Narrow(Floats values, Float16) {
  return HalfWords(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__) && RRCONV_VECTOR_BYTES == 32
RR_INLINE Floats Widen(HalfWords bits, Float16) { return _mm256_cvtph_ps(__m128i(bits)); }
RR_INLINE HalfWords Narrow(Floats values, Float16) {
  return HalfWords(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
#else
// Neither conversion passes through a subnormal float32, which XLA's threads flush to zero.
constexpr uint32_t kExponentShift = (127 - 15) << 23;

RR_INLINE Floats Widen(HalfWords bits, Float16) {
  const Words wide = __builtin_convertvector(bits, Words), exponent = wide & 0x7c00;
  const Words normal = ((wide & 0x7fff) << 13) + kExponentShift;
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  const Words size = exponent == 0        ? subnormal
                     : exponent == 0x7c00 ? normal + kExponentShift
                                          : normal;
  return Floats(size | (wide & 0x8000) << 16);
}

RR_INLINE HalfWords Narrow(Floats values, Float16) {
  const Words bits = Words(values) & 0x7fffffff;
  const Floats size = Floats(bits);
  const Words normal = (bits - kExponentShift + 0xfff + (bits >> 13 & 1)) >> 13;
  // The last place of 0.5 is that of a subnormal float16, so the sum does the rounding.
  const Words subnormal = Words(size + 0.5f) - Words(Splat<Floats>(0.5f));
  const Words special = size == size ? Splat<Words>(0x7c00u) : Splat<Words>(0x7e00u);
  const Words narrow = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return __builtin_convertvector(narrow | (Words(values) >> 16 & 0x8000), HalfWords);
}
#endif

// A vector's worth of values as they lie in memory.
template <typename T>
using Stored = std::conditional_t<sizeof(T) == 2, HalfWords, Vector<T>>;

template <typename T>
RR_INLINE Vector<T> Load(const T* values) {
  Stored<T> stored;
  std::memcpy(&stored, values, sizeof stored);
  if constexpr (sizeof(T) == 2) {
    return Widen(stored, T());
  } else {
    return stored;
  }
}

template <typename T>
RR_INLINE void Store(Vector<T> values, T* to) {
  if constexpr (sizeof(T) == 2) {
    const HalfWords bits = Narrow(values, T());
    std::memcpy(to, &bits, sizeof bits);
  } else {
    std::memcpy(to, &values, sizeof values);
  }
}

// What storing the values and loading them again would give.
template <typename T>
RR_INLINE Vector<T> Rounded(Vector<T> values) {
  if constexpr (sizeof(T) == 2) {
    return Widen(Narrow(values, T()), T());
  } else {
    return values;
  }
}

template <typename T>
RR_INLINE Vector<T> Broadcast(T value) {
  if constexpr (sizeof(T) == 2) {
    return Widen(Splat<HalfWords>(static_cast<uint16_t>(value)), T());
  } else {
    return Splat<Vector<T>>(value);
  }
}

// These touch only the first `count` values, if those are fewer than the lanes. Other lanes load 0.
// Neither makes a call, which would cost the loop around it all its vector registers.
template <typename T>
RR_INLINE Vector<T> Load(const T* values, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, true)) return Load(values);
  T padded[kLanes<T>];
  for (int i = 0; i < kLanes<T>; ++i) padded[i] = i < count ? values[i] : T();
  return Load(padded);
}

template <typename T>
RR_INLINE void Store(Vector<T> values, T* to, int64_t count) {
  if (__builtin_expect(count >= kLanes<T>, true)) return Store(values, to);
  T padded[kLanes<T>];
  Store(values, padded);
  RR_UNROLL
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) to[i] = padded[i];
  }
}

// Calls f with `count`, which is from 1 to kMost, as a constant.
template <int kMost, typename F>
RR_INLINE void WithConstant(int count, F f) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, f);
  }
  f(std::integral_constant<int, kMost>());
}

}  // namespace rrconv::cpu::RRCONV_ISA
