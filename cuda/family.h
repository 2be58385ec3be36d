// The CUDA kernel families, and the choice between them.
#pragma once

#include "core/choice.h"
#include "cuda/common/gpu.h"

namespace rrconv {

// It only enqueues work on the stream (no allocation, no waiting), writes every element of every
// result, and sums in a fixed order.
using Launcher = std::function<cudaError_t(const Buffers&, cudaStream_t)>;
using Family = BasicFamily<Gpu, Launcher>;
using Offer = Family::Offer;
using Choice = BasicChoice<Family>;

// For kernels that multiply by zero where they should skip, and call `ReportNan`. Their results are
// then right for values that are not finite too; cuda/repair/repair.h says how.
Offer WithRepair(const Problem& p, const Gpu& gpu, Offer offer);

// A family with `kPixelFactors`, which then also finds those of Normalize::kCount itself.
Family WithCounts(const Family& family);

// A family with a kernel gradient, which then also takes the backward pass of Normalize::kWeight.
Family WithDivisorGrad(const Family& family);

// Every family, fastest first.
const std::vector<const Family*>& Families();

// A nonempty `only` names the one candidate.
Choice Choose(const Problem& problem, const Gpu& gpu, std::string_view only);

// The most scratch memory that the choice for any known GPU takes.
size_t WorstScratchBytes(const Problem& problem, std::string_view only);

}  // namespace rrconv
