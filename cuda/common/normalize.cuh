// The division of a normalised sum.
#pragma once

#include <cfloat>

#include "cuda/common/problem.h"

namespace rrconv {

// Returns dividend / divisor, and sets the divisor's reciprocal. One Newton step rounds the
// quotient as a division would, without that operation's slow path for a dividend of zero.
__device__ __forceinline__ float Divide(float dividend, float divisor, float& reciprocal) {
  asm("rcp.approx.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
  const float rough = dividend * reciprocal;
  const float refined = fmaf(fmaf(-rough, divisor, dividend), reciprocal, rough);
  return isnan(refined) ? rough : refined;
}
__device__ __forceinline__ double Divide(double dividend, double divisor, double& reciprocal) {
  reciprocal = 1 / divisor;
  return dividend / divisor;
}

// Replaces a sum with sum * scale / divisor, and returns its factor. A divisor too small to have a
// reciprocal counts as 0.
template <typename A>
__device__ __forceinline__ A NormalizeSum(A scale, A& sum, A divisor, A empty_value) {
  A reciprocal;
  const A quotient = Divide(sum * scale, divisor, reciprocal);
  const bool empty = fabs(divisor) < A(sizeof(A) == 8 ? DBL_MIN : FLT_MIN);
  sum = empty ? empty_value : quotient;
  return empty ? 0 : scale * reciprocal;
}

template <typename A>
__device__ __forceinline__ A NormalizeSum(const Problem& p, A& sum, A divisor, A empty_value) {
  const A scale =
      p.normalize == Normalize::kCount ? p.depth.taps * p.height.taps * p.width.taps : 1;
  return NormalizeSum(scale, sum, divisor, empty_value);
}

}  // namespace rrconv
