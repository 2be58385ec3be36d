// The operands of the epilogue: all that happens to a sum on its way to the result.
#pragma once

#include "cuda/common/problem.h"

namespace rrconv {

// `data` is null if the call has no such operand.
struct Operand {
  const void* data;
  BatchSteps steps;
};

struct Epilogue {
  Activation activation;
  Operand bias, residual, factors;
  void* kept_sums;

  static RR_HOST_DEVICE Epilogue Of(const Problem& p, const Buffers& b) {
    return {p.activation,
            {b.bias, p.steps.bias},
            {b.residual, p.steps.residual},
            {p.given_factors() ? b.factors : nullptr, p.steps.factors},
            b.sums};
  }
};

}  // namespace rrconv
