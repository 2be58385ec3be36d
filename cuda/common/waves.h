// The one search for how to cut work into pieces, given that blocks run in waves.
#pragma once

#include "cuda/common/index.h"

namespace rrconv {

// A line of rows or tiles, cut into `count` runs of at most `length`.
struct Cut {
  int64_t count, length;
  double steps;  // of all waves together
};

// The cut that ends soonest. Short runs fill the GPU evenly, but each takes `set_up` more steps.
// `waves(count)` says in how many waves the blocks run if each line has that many runs.
template <typename Waves>
Cut CutIntoRuns(int64_t line, int64_t longest, int64_t most, double set_up, Waves waves) {
  Cut best = {};
  for (int64_t length = std::min(line, longest); length > 0; --length) {
    const int64_t count = CeilDiv(line, length);
    if (best.count > 0 && count > most) break;
    length = CeilDiv(line, count);
    const double steps = waves(count) * (length + set_up);
    if (best.count == 0 || steps < best.steps) best = {count, length, steps};
  }
  return best;
}

}  // namespace rrconv
