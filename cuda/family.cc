#include "cuda/family.h"

namespace rrconv {

extern const Family kSequenceFamily, kTinyFamily, kSmallFamily, kBandedFamily, kStripFamily,
    kStemFamily, kWideFamily, kGemmFamily, kGeneralFamily;

const std::vector<const Family*>& Families() {
  static const std::vector<const Family*> families = {
      &kSequenceFamily, &kTinyFamily, &kSmallFamily, &kBandedFamily, &kStripFamily,
      &kStemFamily,     &kWideFamily, &kGemmFamily,  &kGeneralFamily};
  return families;
}

Choice Choose(const Problem& problem, std::string_view only) {
  Choice choice;
  for (const Family* family : Families()) {
    if (!only.empty() && only != family->name) continue;
    const char* refusal = family->refusal(problem);
    if (refusal == nullptr) {
      const size_t bytes = family->scratch_bytes(problem);
      if (bytes <= problem.scratch_limit) {
        choice.family = family;
        choice.scratch_bytes = bytes;
        break;
      }
      refusal = "needs more scratch memory than the program reserved";
    }
    choice.refusals.emplace_back(family->name, refusal);
  }
  return choice;
}

}  // namespace rrconv
