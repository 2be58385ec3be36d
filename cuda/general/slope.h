// The start of a backward pass, as a call of its own: dz = dy * the activation's slope, and the
// sum of that, dbias. XLA takes two or three times as long for the pair as the memory does.
#pragma once

#include "cuda/family.h"

namespace rrconv {

// For a problem that `stops_at_dz`.
Offer OfferSlope(const Problem& p, const Gpu& gpu);

}  // namespace rrconv
