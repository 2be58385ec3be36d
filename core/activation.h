// What the activations' code for CPUs and for GPUs has in common.
#pragma once

#include "core/problem.h"

namespace rrconv {

// Whether a backward pass takes the slope from the sums. That of a ReLU follows from its output.
constexpr bool SlopeNeedsSums(Activation activation) {
  return activation != Activation::kNone && activation != Activation::kRelu;
}

// The tanh form of GELU is v * sigmoid(v * (kGeluLinear + kGeluCubic * v * v)).
constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

// The exact form is v times the normal distribution function. In float32 that is the sigmoid of
// this polynomial, a minimax fit that keeps GELU within 2.2e-7 and, unlike erf, has no branch.
template <typename V>
RR_HOST_DEVICE V NormalLogit(V v) {
  const V s = v * v;
  const V high = ((2.5848825e-9f * s - 2.2507089e-7f) * s + 7.33019e-6f) * s - 1.0656622e-4f;
  return v * (((high * s - 7.745546e-5f) * s + 7.2680816e-2f) * s + 1.5957655f);
}

constexpr double kRootHalf = 0.7071067811865476, kNormalPeak = 0.3989422804014327;

}  // namespace rrconv
