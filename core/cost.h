// Estimates how long a call takes, from what its plan has to do and from fitted rates.
#pragma once

#include <map>
#include <string>

#include "core/problem.h"

namespace rrconv {

using Figures = std::map<std::string, double>;

// Whoever makes an offer says what it has to do, and `python -m benchmarks.fit` finds out what that
// costs. So a new count or trait needs no other code, only a new fit.
struct Work {
  // Tiles count in full, however little of them lies in the image. "start" counts launches, and
  // "steps" what the slowest thread does one after another. All processors share the other counts.
  Figures counts;
  // How far a trait holds, from 0 to 1, or the logarithm of a size.
  Figures traits;
};

// For each kernel, the microseconds that one of each count takes. An entry such as "products
// labels" is a factor on that rate, which is raised to the power of the trait.
using Costs = std::map<std::string, Figures>;

// Those of each architecture that was fitted. Python sets them once, as it loads the module.
std::map<int, Costs>& FittedCosts();

// What the rates of a family's kernel are filed under, such as "strip sums". A CPU's families share
// them across instruction sets.
std::string KernelName(const std::string& family, bool sums_over_batch);

// Adds what holds for any family that runs the problem.
Work WithCommonWork(const Problem& p, size_t scratch_bytes, Work work);

// In microseconds, by the costs of the nearest architecture. A kernel without rates takes longer
// than any other.
double Estimate(const std::string& kernel, const Work& work, int architecture, int processors);

}  // namespace rrconv
