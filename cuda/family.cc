#include "cuda/family.h"

#include "cuda/common/index.h"
#include "cuda/common/reduce.h"

namespace rrconv {

extern const Family kStencilFamily, kPixelFamily, kSequenceFamily, kToeplitzFamily, kTinyFamily,
    kSmallFamily, kDiagonalFamily, kBandedFamily, kStripFamily, kStemFamily, kDp4aFamily,
    kBundleFamily, kWideFamily, kGemmFamily, kGeneralFamily, kPoolFamily;

const std::vector<const Family*>& Families() {
  static const Family diagonal = WithCounts(kDiagonalFamily), strip = WithCounts(kStripFamily),
                      stem = WithCounts(kStemFamily),
                      wide = WithDivisorGrad(WithCounts(kWideFamily)),
                      gemm = WithDivisorGrad(WithCounts(kGemmFamily));
  static const std::vector<const Family*> families = {
      &kStencilFamily, &kPixelFamily, &kSequenceFamily, &kToeplitzFamily,
      &kTinyFamily,    &kSmallFamily, &diagonal,        &kBandedFamily,
      &strip,          &stem,         &kDp4aFamily,     &kBundleFamily,
      &wide,           &gemm,         &kGeneralFamily,  &kPoolFamily};
  return families;
}

namespace {

int64_t SplitBytes(const Problem& p, int64_t biases) {
  return p.sets * (p.kernel_size() + biases) * std::max(SizeOf(p.type), sizeof(float));
}

}  // namespace

Offer WithPartialSums(const Problem& p, int64_t splits, Offer offer, int64_t biases) {
  if (offer.cannot || !p.sums_over_batch()) return offer;
  offer.launch = [=, launch = offer.launch, offset = offer.scratch_bytes](const Buffers& b,
                                                                          cudaStream_t stream) {
    RR_RETURN_IF_ERROR(launch(b, stream));
    if (b.dkernel == nullptr && b.dbias == nullptr) return cudaSuccess;
    const char* sums = static_cast<char*>(b.scratch) + offset;
    return ReducePartials({p.gradient_type(), sums, p.sets, splits, p.kernel_size(), biases},
                          b.dkernel, b.dbias, stream);
  };
  offer.scratch_bytes += splits * SplitBytes(p, biases);
  return offer;
}

int64_t MostSplits(const Problem& p, int64_t biases) {
  if (!p.sums_over_batch()) return INT32_MAX;
  const int64_t bytes = std::min<size_t>(p.scratch_limit, kPartialSumBytes);
  return std::max<int64_t>(bytes / SplitBytes(p, biases), 1);
}

Ranking Rank(const Problem& problem, const Gpu& gpu, std::string_view only) {
  Problem unlimited = problem;
  unlimited.scratch_limit = SIZE_MAX;
  const Ranking ranking = RankAmong(Families(), unlimited, gpu, only);
  if (ranking.empty() || ranking[0].offer.scratch_bytes <= problem.scratch_limit) return ranking;
  // The program was exported by an earlier release, or before this GPU was known. Every release
  // reserves what some plan for the H100 needs, and such a plan is right here too.
  return RankAmong(Families(), problem, kH100.Within(gpu), only);
}

size_t WorstScratchBytes(const Problem& problem, std::string_view only) {
  size_t bytes = 0;
  for (const Gpu& gpu : KnownGpus()) {
    bytes = std::max(bytes, Rank(problem, gpu, only).at(0).offer.scratch_bytes);
  }
  return bytes;
}

}  // namespace rrconv
