// The CUDA kernel families, the parts from which they put an offer together, and their ranking.
#pragma once

#include "core/choice.h"
#include "cuda/common/gather.h"
#include "cuda/common/gpu.h"

namespace rrconv {

// It only enqueues work on the stream (no allocation, no waiting), writes every element of every
// result, and sums in a fixed order.
using Launcher = std::function<cudaError_t(const Buffers&, cudaStream_t)>;
using Family = BasicFamily<Gpu, Launcher>;
using Offer = Family::Offer;
using Ranking = std::vector<BasicChoice<Family>>;

// An offer to call `launch(plan, stream)`, once the plan has the call's buffers.
template <typename Plan, typename Launch>
Offer OfferToLaunch(const Plan& plan, Launch launch, Work work, size_t scratch_bytes = 0) {
  const auto with_buffers = [=](const Buffers& b, cudaStream_t stream) {
    return launch(WithBuffers(plan, b), stream);
  };
  return {scratch_bytes, with_buffers, work};
}

// In a kernel gradient, blocks write *partial sums* of shape (sets, splits, kernel size + biases)
// after the offer's own scratch memory. This reserves them and adds them up.
Offer WithPartialSums(const Problem& p, int64_t splits, Offer offer, int64_t biases = 0);

// The most splits whose partial sums have room, and at least one. Other directions have no limit.
int64_t MostSplits(const Problem& p, int64_t biases = 0);

// For kernels that multiply by zero where they should skip, and call `ReportNan`. Their results are
// then right for values that are not finite too; cuda/repair/repair.h says how.
Offer WithRepair(const Problem& p, const Gpu& gpu, Offer offer);

// A family with `kPixelFactors`, which then also finds those of Normalize::kCount itself.
Family WithCounts(const Family& family);

// A family with a kernel gradient, which then also takes the backward pass of Normalize::kWeight.
Family WithDivisorGrad(const Family& family);

const std::vector<const Family*>& Families();

// A nonempty `only` names the one candidate.
Ranking Rank(const Problem& problem, const Gpu& gpu, std::string_view only);

// The most scratch memory that the cheapest offer for any known GPU takes.
size_t WorstScratchBytes(const Problem& problem, std::string_view only);

}  // namespace rrconv
