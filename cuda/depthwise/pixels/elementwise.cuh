// What the kernels of the stencil and pixel families share. They widen half values to
// float32 as they load them, so one kernel serves all three types.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/normalize.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/depthwise/pixels/elementwise.h"

namespace rrconv {

template <typename V>
struct alignas(16) Quad {
  V values[kQuad];
};

template <typename V>
__device__ __forceinline__ void ReadQuad(const V* from, V* to) {
  const Quad<V> quad = *reinterpret_cast<const Quad<V>*>(from);
#pragma unroll
  for (int i = 0; i < kQuad; ++i) to[i] = quad.values[i];
}

template <typename V>
__device__ __forceinline__ void WriteQuad(const V* from, V* to) {
  *reinterpret_cast<Quad<V>*>(to) = {{from[0], from[1], from[2], from[3]}};
}

// Steps through all 32-bit labels, in an order that no real labelling has, to find an unused one.
__device__ __forceinline__ int NextCandidate(int label) { return 1664525u * label + 1013904223u; }

__device__ __forceinline__ float WidenHalf(ValueType type, uint16_t bits) {
  float as_float16;  // volatile, so that the choice is a selection and not a branch
  asm volatile("cvt.f32.f16 %0, %1;" : "=f"(as_float16) : "h"(bits));
  return type == ValueType::kBF16 ? __uint_as_float(bits << 16) : as_float16;
}

// Whether a kernel that sums in A has been given half values.
template <typename A>
__device__ __forceinline__ bool HasHalves(const Problem& p) {
  return sizeof(A) == 4 && p.type != ValueType::kF32;
}

template <typename A>
__device__ __forceinline__ int ValueBytes(const Problem& p) {
  return HasHalves<A>(p) ? 2 : sizeof(A);
}

template <typename A>
__device__ __forceinline__ A LoadValue(const Problem& p, const void* values, int64_t index) {
  if (HasHalves<A>(p))
    return WidenHalf(p.type, __ldg(static_cast<const uint16_t*>(values) + index));
  return __ldg(static_cast<const A*>(values) + index);
}

// Starts to copy an element of the kernel to an offset in shared memory.
template <typename A, typename Plan>
__device__ __forceinline__ void StartWeight(const Plan& plan, int64_t index, int to) {
  if (HasHalves<A>(plan.p)) {
    *Shared<A>(to) = LoadValue<A>(plan.p, plan.b.kernel, index);
  } else {
    CopyAsyncTo<sizeof(A)>(SharedAddress(to), static_cast<const A*>(plan.b.kernel) + index);
  }
}

// What a tap that counts adds to the divisor.
template <typename A>
__device__ __forceinline__ A DivisorTerm(const Problem& p, A weight) {
  return p.normalize == Normalize::kCount ? A(1) : weight;
}

// Evenly spaced pixels of an image. Bit i of `stored` says that pixel i exists, and bit i of `live`
// that it does and its label is not the pad label.
struct ThreadElements {
  unsigned first, step;
  uint32_t stored, live;
};

// Up to N of the `count` pixels from `first` on. Their labels have the type L.
template <Mode kMode, typename L, int N, typename Plan>
__device__ __forceinline__ ThreadElements FindElements(const Plan& plan, int set, int image,
                                                       unsigned first, unsigned step, int count) {
  const uint32_t stored = (1u << Min(count, N)) - 1;
  ThreadElements at = {first, step, stored, stored};
  if (plan.p.has_pad_label && !SumsTaps(kMode)) {
    const L* labels = static_cast<const L*>(plan.g.dst.labels) + plan.g.dst.first_label(set, image);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const L label = __ldg(labels + (first + Min(i, count - 1) * step));
      at.live &= ~(uint32_t{label == plan.p.pad_label} << i);
    }
  }
  return at;
}

// Normalisation and the epilogue, for one channel of one image.
template <typename A>
class ElementResults {
 public:
  template <typename Plan>
  __device__ __forceinline__ ElementResults(const Plan& plan, int set, int image, int channel)
      : p_(plan.p),
        b_(plan.b),
        g_(plan.g),
        set_(set),
        image_(image),
        channel_(channel),
        has_epilogue_(plan.has_epilogue),
        result_(KeepInRegisters(Find(plan.g.result, p_.dense_steps(), ValueBytes<A>(p_), true))) {}

  template <Mode kMode, int N>
  __device__ __forceinline__ void Finish(const ThreadElements& at, A (&sums)[N][1],
                                         const A* divisors) const {
    if constexpr (kMode == Mode::kNormalizedGather) Normalize(at, sums, divisors);
    A values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = sums[i][0];
    if (!SumsTaps(kMode) && has_epilogue_) {
      rrconv::Finish(Epilogue::Of(p_, b_), Outputs<N>{{}, *this, at, values}, sums);
    }
    const auto store = [&](auto round) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        using T = decltype(round(values[i]));
        char* address = Advance(result_, at.first + i * at.step, p_.groups * sizeof(T));
        if (TestBit(at.stored, i)) *reinterpret_cast<T*>(address) = round(values[i]);
      }
    };
    if (!HasHalves<A>(p_)) return store([](A value) { return value; });
    if (p_.type == ValueType::kBF16) return store([](float value) { return __nv_bfloat16(value); });
    store([](float value) { return __half(value); });
  }

  // Divides the sums, and writes their factors if the call has that result.
  template <int N>
  __device__ __forceinline__ void Normalize(const ThreadElements& at, A (&sums)[N][1],
                                            const A* divisors) const {
    const bool counts = p_.normalize == rrconv::Normalize::kCount;
    A empty_value = 0, factors[N];
    if (p_.has_empty_value) {
      empty_value = static_cast<const A*>(b_.empty_value)[ChannelIndex(p_.steps.empty_value)];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) factors[i] = NormalizeSum(p_, sums[i][0], divisors[i], empty_value);
    if (p_.factors == Factors::kNone || (counts && channel_ > 0)) return;
    char* first = Find(b_.factors, p_.dense_steps(), sizeof(A), !counts);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      char* address = Advance(first, at.first + i * at.step, (counts ? 1 : p_.groups) * sizeof(A));
      if (TestBit(at.stored, i))
        *reinterpret_cast<A*>(address) = TestBit(at.live, i) ? factors[i] : 0;
    }
  }

 private:
  // The epilogue's view of the sums. It leaves the rounding to `Finish` above.
  template <int N>
  struct Outputs : BasicOutputs {
    struct Vector {
      A value;

      static __device__ __forceinline__ Vector Round(const A* sum) { return {*sum}; }
    };
    static constexpr bool kScales = true;

    const ElementResults& of;
    const ThreadElements& at;
    A (&values)[N];

    template <typename F>
    __device__ __forceinline__ void ReadFactors(const Operand& factors, F f) const {
      const bool by_channel = of.p_.factors == Factors::kByChannel;
      Read<A>(of.Find(factors.data, factors.steps, sizeof(A), by_channel),
              by_channel ? of.p_.groups : 1, [&](int i, A factor) { f(i, 0, factor); });
    }
    template <typename F>
    __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
      const A value = LoadValue<A>(of.p_, bias.data, of.ChannelIndex(bias.steps));
#pragma unroll
      for (int i = 0; i < N; ++i) f(i, 0, value);
    }
    template <typename F>
    __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
      const char* first = of.Find(residual.data, residual.steps, ValueBytes<A>(of.p_), true);
      if (!HasHalves<A>(of.p_))
        return Read<A>(first, of.p_.groups, [&](int i, A value) { f(i, 0, value); });
      Read<uint16_t>(first, of.p_.groups,
                     [&](int i, uint16_t bits) { f(i, 0, WidenHalf(of.p_.type, bits)); });
    }
    __device__ __forceinline__ bool AllLive() const { return !of.p_.has_pad_label; }
    __device__ __forceinline__ bool Live(int i) const { return TestBit(at.live, i); }
    __device__ __forceinline__ void Store(int i, const Vector& vector) const {
      values[i] = vector.value;
    }

    template <typename V, typename F>
    __device__ __forceinline__ void Read(const char* first, int channels, F f) const {
      V read[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const char* address = Advance(first, at.first + i * at.step, channels * sizeof(V));
        read[i] = Live(i) ? __ldg(reinterpret_cast<const V*>(address)) : V{};
      }
#pragma unroll
      for (int i = 0; i < N; ++i) f(i, read[i]);
    }
  };

  // The channel's first element in an array laid out like the destination. Few calls have any such
  // array but the result, so the compiler must not work this out ahead of the test for it.
  __device__ __forceinline__ char* Find(const void* data, BatchSteps steps, int bytes,
                                        bool by_channel) const {
    int image = image_;
    asm volatile("" : "+r"(image));
    const int64_t pixel = steps(set_, image) * g_.dst.pixels();
    return static_cast<char*>(const_cast<void*>(data)) +
           (by_channel ? pixel * p_.groups + channel_ : pixel) * bytes;
  }
  __device__ __forceinline__ int64_t ChannelIndex(BatchSteps steps) const {
    int image = image_;
    asm volatile("" : "+r"(image));
    return steps(set_, image) * p_.groups + channel_;
  }

  const Problem& p_;
  const Buffers& b_;
  const Gather& g_;
  const int set_, image_, channel_;
  const bool has_epilogue_;
  char* const result_;
};

}  // namespace rrconv
