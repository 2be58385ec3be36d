#include "cpu/family.h"

#include <climits>

#include "cpu/taps.h"

namespace rrconv::cpu {

namespace baseline {
extern const InstructionSet kInstructions;
}
namespace avx2 {
extern const InstructionSet kInstructions;
}
namespace avx512 {
extern const InstructionSet kInstructions;
}

namespace {

const char* Limits(const Problem& p, Method method) {
  if (p.type == ValueType::kI8) return "has no int8 kernel";
  if (p.pooled()) return "does not fuse a pool";
  if (p.has_output) return "has no backward pass from the output";
  const auto too_many = [&](int Axis::* size) {
    return 1. * (p.depth.*size) * (p.height.*size) * (p.width.*size) > INT_MAX / 2 + 1;
  };
  if (too_many(&Axis::in) || too_many(&Axis::out) || too_many(&Axis::taps)) {
    return "needs images and windows of at most 2^30 positions";
  }
  if (method == Method::kGrouped) {
    return p.direction == Direction::kBackward ? "has no fused backward pass" : nullptr;
  }
  if (!p.depthwise()) return "needs one channel a group, in and out";
  static_assert(TapsByPixel::kCapacity == 8192);
  return p.taps() > TapsByPixel::kCapacity ? "needs a window of at most 8192 taps" : nullptr;
}

auto Offers(Method method, const InstructionSet& instructions) {
  return [method, &instructions](const Problem& p, const Processor&) -> Family::Offer {
    if (const char* limit = Limits(p, method)) return Family::Offer::Cannot(limit);
    return {ScratchBytes(p, method),
            [=, &instructions](const Buffers& b) { return MakeJob(p, b, method, instructions); }};
  };
}

const Family kBaseline[] = {
    {"depthwise-baseline", Offers(Method::kDepthwise, baseline::kInstructions)},
    {"grouped-baseline", Offers(Method::kGrouped, baseline::kInstructions)}};
#ifdef RRCONV_X86
const Family kAvx2[] = {{"depthwise-avx2", Offers(Method::kDepthwise, avx2::kInstructions)},
                        {"grouped-avx2", Offers(Method::kGrouped, avx2::kInstructions)}};
const Family kAvx512[] = {{"depthwise-avx512", Offers(Method::kDepthwise, avx512::kInstructions)},
                          {"grouped-avx512", Offers(Method::kGrouped, avx512::kInstructions)}};
#endif

std::vector<const Family*> SupportedFamilies() {
  std::vector<const Family*> families;
  const auto add = [&](const auto& more) {
    for (const Family& family : more) families.push_back(&family);
  };
#ifdef RRCONV_X86
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) add(kAvx512);
    add(kAvx2);
  }
#endif
  add(kBaseline);
  return families;
}

}  // namespace

const std::vector<const Family*>& Families() {
  static const std::vector<const Family*> families = SupportedFamilies();
  return families;
}

Choice Choose(const Problem& problem, std::string_view only) {
  // Every instruction set takes the same problems, so only the best one is asked.
  std::vector<const Family*> candidates = Families();
  if (only.empty()) candidates.resize(std::size(kBaseline));
  return ChooseAmong(candidates, problem, Processor{}, only);
}

}  // namespace rrconv::cpu
