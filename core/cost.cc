#include "core/cost.h"

#include <algorithm>
#include <cmath>

#include "core/activation.h"

namespace rrconv {
namespace {

constexpr double kUnfitted = 1e12;
// From about this size on, a GPU's cache holds nothing of a call when it starts.
constexpr double kCachedBytes = 1e8;

double Bytes(const Problem& p) {
  const double in = p.in_pixels(), out = p.pooled() ? p.pooling.pixels() : p.out_pixels();
  const int inputs = 1 + (p.direction == Direction::kBackward && !p.gives_dz);
  const int outputs = 1 + p.has_residual + p.keeps_sums + p.has_output + p.has_quotients;
  const double values = in * p.in_channels() * inputs + out * p.out_channels() * outputs +
                        1. * p.out_pixels() * p.out_channels() * p.gives_dz;
  const int factors = p.factors == Factors::kByChannel ? p.out_channels() : 0;
  const double words = (in + out) * p.labelled() + out * factors;
  return p.batch() * (values * SizeOf(p.type) + 4 * words) +
         1. * p.sets * p.kernel_size() * SizeOf(p.type);
}

const Figures* FindRates(const std::string& kernel, int architecture) {
  const auto& fitted = FittedCosts();
  const auto nearest = std::min_element(fitted.begin(), fitted.end(), [&](auto& a, auto& b) {
    return std::abs(a.first - architecture) < std::abs(b.first - architecture);
  });
  return nearest != fitted.end() && nearest->second.count(kernel) ? &nearest->second.at(kernel)
                                                                  : nullptr;
}

}  // namespace

std::map<int, Costs>& FittedCosts() {
  static auto& fitted = *new std::map<int, Costs>;  // XLA's threads may outlive the statics
  return fitted;
}

std::string KernelName(const std::string& family, bool sums_over_batch) {
  return family.substr(0, family.find('-')) + (sums_over_batch ? " sums" : " gather");
}

Work WithCommonWork(const Problem& p, size_t scratch_bytes, Work work) {
  work.counts.insert({{"start", 1}, {"bytes", Bytes(p)}, {"scratch", scratch_bytes}});
  // The labels are not known. With a dozen regions, this share of an image's tiles has a boundary.
  const double crossed =
      std::min(7. * (24 + p.width.taps) / std::sqrt(p.height.out * 1. * p.width.out), 1.);
  if (p.labelled() && !p.height.trivial())
    work.counts["comparisons"] = crossed * work.counts["products"];
  const int sources = p.direction == Direction::kInputGrad ? p.out_channels() : p.in_channels();
  work.traits.insert({
      {"transposed", p.direction == Direction::kInputGrad},
      {"fused", p.direction == Direction::kBackward},
      {"int8", SizeOf(p.type) == 1},
      {"half", SizeOf(p.type) == 2},
      {"double", SizeOf(p.type) == 8},
      {"labels", p.labelled()},
      {"strides", std::log2(1. * p.depth.stride * p.height.stride * p.width.stride)},
      {"dilated", std::max({p.depth.dilation, p.height.dilation, p.width.dilation}) > 1},
      {"signal", p.height.trivial()},
      {"volume", !p.depth.trivial()},
      {"epilogue", p.has_bias || p.has_residual || p.activation != Activation::kNone},
      {"smooth", SlopeNeedsSums(p.activation)},
      {"kept", p.keeps_sums},
      {"scaled", p.normalize != Normalize::kNone || p.given_factors()},
      {"uncached", std::min(Bytes(p) / kCachedBytes, 1.)},
      {"pad", p.has_pad_label},
      {"pooled", p.pooled()},
      {"unaligned", p.result_channels() * SizeOf(p.type) % 16 != 0},
      {"unaligned-source", sources * SizeOf(p.type) % 16 != 0},
  });
  return work;
}

// Memory, arithmetic and the wait of the slowest thread overlap, but not wholly.
double Estimate(const std::string& kernel, const Work& work, int architecture, int processors) {
  const Figures* rates = FindRates(kernel, architecture);
  if (rates == nullptr) return kUnfitted;
  double start = 0, steps = 0, memory = 0, arithmetic = 0;
  for (const auto& [name, count] : work.counts) {
    double time = rates->count(name) ? count * rates->at(name) : 0;
    for (const auto& [trait, power] : work.traits) {
      const auto factor = rates->find(name + " " + trait);
      if (factor != rates->end()) time *= std::pow(factor->second, power);
    }
    (name == "start"   ? start
     : name == "steps" ? steps
     : name == "bytes" ? memory
                       : arithmetic) += time;
  }
  return start + std::hypot(steps, memory / processors, arithmetic / processors);
}

}  // namespace rrconv
