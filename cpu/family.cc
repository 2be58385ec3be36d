#include "cpu/family.h"

#include <climits>
#include <deque>
#include <tuple>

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
  const auto too_many = [&](int Axis::* size) {
    return 1. * (p.depth.*size) * (p.height.*size) * (p.width.*size) > INT_MAX / 2 + 1;
  };
  if (too_many(&Axis::in) || too_many(&Axis::out) || too_many(&Axis::taps)) {
    return "needs images and windows of at most 2^30 positions";
  }
  if (method == Method::kMaximum && !p.maximum) return "takes only maxima";
  if (method == Method::kGrouped) {
    const bool is_fused = p.direction == Direction::kBackward && !p.given_factors();
    return is_fused ? "has no fused backward pass" : nullptr;
  }
  if (method == Method::kPixel) {
    if (p.in_per_group > 1) return "needs one input channel a group";
    static_assert(kMostPixelChannels == 16);
    if (p.out_channels() > kMostPixelChannels) return "needs at most 16 channels";
  } else if (!p.depthwise()) {
    return "needs one channel a group, in and out";
  }
  static_assert(kMostListedTaps == 8192);
  return p.taps() > kMostListedTaps ? "needs a window of at most 8192 taps" : nullptr;
}

// The pixel method fills its lanes with any number of channels, but first copies its sources. The
// others first list the taps of each pixel.
Work WorkOf(const Problem& p, Method method) {
  const bool transposed = p.direction == Direction::kInputGrad;
  const Blocking blocking = BlockingOf(p, method, transposed, /*vector_bytes=*/32);
  const int lanes = blocking.lanes;
  const double pixels = 1. * p.batch() * p.out_pixels();
  const double results = transposed ? 1. * p.batch() * p.in_pixels() : pixels;
  if (method == Method::kPixel) {
    const double filled = 1. * p.width.out / (CeilDiv(p.width.out, 2 * lanes) * 2 * lanes);
    const double vectors = pixels * p.out_channels() / lanes / filled;
    return {{{"loads", 1. * p.batch() * p.in_pixels() * p.in_channels()},
             {"values", results * p.result_channels()},
             {"products", vectors * p.taps()}},
            {{"channels", std::log2(p.groups)}}};
  }
  const double vectors = 1. * blocking.count * blocking.vectors;
  return {
      {{"taps", pixels * p.taps()},
       {"values", results * vectors},
       {"blocks", pixels * p.taps() * blocking.count},
       {"products", pixels * p.taps() * vectors * blocking.steps}},
      {{"shuffled", blocking.feed == Feed::kShuffled}, {"folded", blocking.feed == Feed::kFolded}}};
}

auto Offers(Method method, const InstructionSet& instructions) {
  return [method, &instructions](const Problem& p, const Processor&) -> Family::Offer {
    if (const char* limit = Limits(p, method)) return Family::Offer::Cannot(limit);
    return {ScratchBytes(p, method),
            [=, &instructions](const Buffers& b) { return MakeJob(p, b, method, instructions); },
            WorkOf(p, method)};
  };
}

constexpr unsigned kScaling = kNormalizing | kPixelFactors | kChannelFactors;
constexpr std::tuple<const char*, Method, unsigned> kMethods[] = {
    {"pixel", Method::kPixel, kScaling | kImagesFirst},
    {"depthwise", Method::kDepthwise, kScaling | kInputGradEpilogue},
    {"grouped", Method::kGrouped, kScaling | kInputGradEpilogue},
    {"pool", Method::kMaximum, kMaximum},
};

std::vector<SupportedSet> DetectSets() {
  std::vector<SupportedSet> sets;
#ifdef RRCONV_X86
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) sets.push_back({"-avx512", &avx512::kInstructions});
    sets.push_back({"-avx2", &avx2::kInstructions});
  }
#endif
  sets.push_back({"-baseline", &baseline::kInstructions});
  return sets;
}

}  // namespace

const std::vector<SupportedSet>& SupportedSets() {
  static const std::vector<SupportedSet> sets = DetectSets();
  return sets;
}

const std::vector<const Family*>& Families() {
  static std::deque<std::string> names;
  static std::deque<Family> owned;
  static const std::vector<const Family*> families = [] {
    std::vector<const Family*> listed;
    for (const auto& [suffix, instructions] : SupportedSets()) {
      for (const auto& [name, method, options] : kMethods) {
        owned.push_back(
            {names.emplace_back(name + suffix).c_str(), Offers(method, *instructions), options});
        listed.push_back(&owned.back());
      }
    }
    return listed;
  }();
  return families;
}

Ranking Rank(const Problem& problem, std::string_view only) {
  // Every instruction set takes the same problems, so only the best one is asked.
  std::vector<const Family*> candidates = Families();
  if (only.empty()) candidates.resize(std::size(kMethods));
  return RankAmong(candidates, problem, Processor{}, only);
}

}  // namespace rrconv::cpu
