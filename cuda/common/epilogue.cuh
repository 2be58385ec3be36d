// The one epilogue of all families. It takes the sums in a thread's registers through these stages:
//
//   sums -> * factor or / divisor -> + bias -> + residual -> activation -> round ->
//   0 under the pad label -> store
//
// The arithmetic and its order are here. Where a thread's sums lie in the arrays differs from
// family to family, so each describes that with an `Outputs` type. A new stage is a line in
// `Finish`, an operand in `Epilogue`, and a reader like `ReadResidual` in the families that take
// it.
#pragma once

#include "cuda/common/activation.cuh"
#include "cuda/common/epilogue.h"
#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/common/report_nan.cuh"
#include "cuda/common/vector.cuh"

namespace rrconv {

// The base of an `Outputs` type, with the defaults. A thread's sums are [i][c]: vectors i, of
// values c that are stored together. The derived type adds:
//
//   Vector                       the rounded form of a vector, with a static Round(sums)
//   ReadBias(operand, f)         calls f(i, c, value) for each sum; only if kAddsBias or kScales
//   ReadFactors(operand, f)      likewise; only if kScales
//   ReadResidual(operand, f)     likewise; only if kAddsResidual
//   Divide(sums)                 normalises them in place; only if kDivides
//   Keep(array, sums)            stores them before the activation; only if kKeepsSums
//   Store(i, vector)
struct BasicOutputs {
  // False where the sums started from the bias, or the family refuses the operand.
  static constexpr bool kAddsBias = true, kAddsResidual = true;
  // Whether the family takes factors. Given any, its sums must not start from the bias.
  static constexpr bool kScales = false;
  // Whether the kernel finds divisors itself.
  static constexpr bool kDivides = false;
  // Whether it can also write what the activation takes, for a backward pass.
  static constexpr bool kKeepsSums = false;
  // For the many sums of a tensor-core kernel. Each activation then has its own loop, in which a
  // vector is stored, and frees its registers, before the next is activated.
  static constexpr bool kOneAtATime = false;
  // Rounding commutes with ReLU, which afterwards takes one instruction for two half values.
  static constexpr bool kReluLast = false;

  // Whether the whole warp's vector i lies past the last channel. Only with kOneAtATime.
  __device__ __forceinline__ bool IsAbsent(int) const { return false; }
  // Whether no vector, and whether not vector i, lies under the pad label.
  __device__ __forceinline__ bool AllLive() const { return true; }
  __device__ __forceinline__ bool Live(int) const { return true; }
};

// Returns true if any result is NaN, and rarely otherwise. A kernel that multiplies by zero where
// it should skip must then call `ReportNan`.
template <typename Outputs, typename A, int kCount, int kWidth>
__device__ __forceinline__ bool Finish(const Epilogue& e, Outputs&& outputs,
                                       A (&sums)[kCount][kWidth]) {
  using Traits = std::decay_t<Outputs>;
  using Vector = typename Traits::Vector;
  const auto add = [&](int i, int c, A value) { sums[i][c] += value; };
  if constexpr (Traits::kDivides) outputs.Divide(sums);
  if constexpr (Traits::kScales) {
    if (e.factors.data) {
      outputs.ReadFactors(e.factors, [&](int i, int c, A factor) { sums[i][c] *= factor; });
      if (!Traits::kAddsBias && e.bias.data) outputs.ReadBias(e.bias, add);
    }
  }
  if constexpr (Traits::kAddsBias) {
    if (e.bias.data) outputs.ReadBias(e.bias, add);
  }
  if constexpr (Traits::kAddsResidual) {
    if (e.residual.data) outputs.ReadResidual(e.residual, add);
  }
  if constexpr (Traits::kKeepsSums) {
    if (e.kept_sums) outputs.Keep(e.kept_sums, sums);
  }

  // Activations keep NaN, and one multiply-add looks at two values for it. A caller that ignores
  // the answer does not pay for this.
  A probes[4] = {};
  const auto finish = [&](Activation activation) {
    constexpr int kAtOnce = Traits::kOneAtATime ? 1 : kCount;
    const bool relu_last = Traits::kReluLast && activation == Activation::kRelu;
#pragma unroll
    for (int first = 0; first < kCount; first += kAtOnce) {
      const bool is_costly = activation != Activation::kNone && activation != Activation::kRelu;
      if (Traits::kOneAtATime && is_costly && outputs.IsAbsent(first)) continue;
      if (!relu_last) Activate<kAtOnce * kWidth>(activation, sums[first]);
      Vector vectors[kAtOnce];
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
#pragma unroll
        for (int c = 0; c < kWidth; c += 2) {
          probes[i % 4] = fma(sums[i][c], sums[i][(c + 1) % kWidth], probes[i % 4]);
        }
        vectors[i - first] = Vector::Round(sums[i]);
      }
      if constexpr (Traits::kReluLast) {
        // Where the activation is not a constant, a maximum with -inf is cheaper than a branch.
        const float floors[2] = {relu_last ? 0 : -INFINITY, relu_last ? 0 : -INFINITY};
        using T = typename Vector::Value;
        const uint32_t floor = Packed<T, 2>::Round(floors).words[0];
#pragma unroll
        for (Vector& vector : vectors) {
          if (!relu_last && Traits::kOneAtATime) break;
          for (uint32_t& word : vector.words) word = MaxOrNan(T(), word, floor);
        }
      }
      if (!outputs.AllLive()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          vectors[i] = outputs.Live(first + i) ? vectors[i] : Vector{};
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) outputs.Store(first + i, vectors[i]);
    }
  };
  if constexpr (Traits::kOneAtATime) {
    WithActivation(e.activation, finish);
  } else {
    finish(e.activation);
  }
  return isnan(probes[0] + probes[1] + probes[2] + probes[3]);
}

}  // namespace rrconv
