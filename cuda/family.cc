#include "cuda/family.h"

namespace rrconv {

extern const Family kStencilFamily, kRollingFamily, kPixelFamily, kSequenceFamily, kToeplitzFamily,
    kTinyFamily, kSmallFamily, kDiagonalFamily, kBandedFamily, kStripFamily, kStemFamily,
    kDp4aFamily, kBundleFamily, kWideFamily, kGemmFamily, kGeneralFamily, kPoolFamily;

const std::vector<const Family*>& Families() {
  static const Family diagonal = WithCounts(kDiagonalFamily), strip = WithCounts(kStripFamily),
                      stem = WithCounts(kStemFamily),
                      wide = WithDivisorGrad(WithCounts(kWideFamily)),
                      gemm = WithDivisorGrad(WithCounts(kGemmFamily));
  static const std::vector<const Family*> families = {
      &kStencilFamily,  &kRollingFamily, &kPixelFamily, &kSequenceFamily,
      &kToeplitzFamily, &kTinyFamily,    &kSmallFamily, &diagonal,
      &kBandedFamily,   &strip,          &stem,         &kDp4aFamily,
      &kBundleFamily,   &wide,           &gemm,         &kGeneralFamily,
      &kPoolFamily};
  return families;
}

Choice Choose(const Problem& problem, const Gpu& gpu, std::string_view only) {
  Choice choice = ChooseAmong(Families(), problem, gpu, only);
  const auto lacks_scratch = [](const Refusal& r) { return r.kind == Refusal::kNoScratch; };
  const auto& refusals = choice.refusals;
  if (choice.family && std::none_of(refusals.begin(), refusals.end(), lacks_scratch)) return choice;
  // The program was exported before this GPU was known. Every release reserves what a plan for the
  // H100 needs, and such a plan is right here too.
  return ChooseAmong(Families(), problem, kH100.Within(gpu), only);
}

size_t WorstScratchBytes(const Problem& problem, std::string_view only) {
  size_t bytes = 0;
  for (const Gpu& gpu : KnownGpus()) {
    bytes = std::max(bytes, Choose(problem, gpu, only).offer.scratch_bytes);
  }
  return bytes;
}

}  // namespace rrconv
