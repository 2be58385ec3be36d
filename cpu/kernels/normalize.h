// Normalisation: sums times factors, which a forward pass finds or is given, and which a backward
// pass applies to dy. core/problem.h defines them.
#pragma once

#include <limits>

#include "cpu/kernels/image.h"

namespace rrconv::cpu::RRCONV_ISA {

// Scales sums by how much of the window they kept, and returns the factors. `divisors` are the
// numbers of taps that counted, or the sums of their weights. One that is too small to have a
// reciprocal counts as 0.
template <typename V>
RR_INLINE V Divide(const Problem& p, V& sums, V divisors, V empty_value) {
  using S = LaneOf<V>;
  constexpr S kLeast = std::numeric_limits<S>::min();
  const bool counts = p.normalize == Normalize::kCount;
  const auto empty = (divisors < kLeast) & (divisors > -kLeast);
  const V factors = (counts ? static_cast<S>(p.taps()) : 1) / divisors;
  // A weighted mean of equal values should be that value, which takes a true division.
  const V quotients = counts ? sums * factors : sums / divisors;
  sums = empty ? empty_value : quotients;
  return empty ? V{} : factors;
}

// What the cotangent of an empty window holds, even NaN, goes nowhere.
template <typename V>
RR_INLINE V ScaleCotangent(V dy, V factors) {
  return factors == 0 ? V{} : dy * factors;
}

// The factors of one image, with one channel or all. Its values are null if the call has none.
template <typename T>
Image<Sum<T>> FactorsOf(const Pass& pass, int set, int image) {
  const Problem& p = pass.problem;
  if (p.factors == Factors::kNone) return {nullptr, 0, 0, 0};
  const BatchSteps steps = p.given_factors() ? p.steps.factors : p.dense_steps();
  return {pass.buffers.factors, steps(set, image), p.out_pixels(),
          p.factors == Factors::kByChannel ? p.out_channels() : 1};
}

// Those of `count` channels of a pixel, from `channel` on.
template <typename S>
RR_INLINE Vector<S> ReadFactors(const Image<S>& factors, int64_t pixel, int channel, int count) {
  return factors.channels == 1 ? Broadcast(*factors[pixel]) : Load(factors[pixel] + channel, count);
}

// One for each channel of an image, or null.
template <typename T>
const Sum<T>* EmptyValuesOf(const Pass& pass, int set, int image) {
  const Problem& p = pass.problem;
  if (!p.has_empty_value) return nullptr;
  return static_cast<const Sum<T>*>(pass.buffers.empty_value) +
         p.steps.empty_value(set, image) * p.out_channels();
}

// The stage before the epilogue, where lanes hold channels. Pixels are counted from `first`.
template <typename T>
class BlockScaler {
 public:
  BlockScaler(const Pass& pass, int set, int image, int64_t first)
      : p_(pass.problem),
        scales_(pass.scales_sums()),
        taps_(p_.taps()),
        factors_(FactorsOf<T>(pass, set, image).From(first, 0)),
        empty_values_(EmptyValuesOf<T>(pass, set, image)) {}

  bool scales() const { return scales_; }
  bool needs_weights() const { return p_.normalize == Normalize::kWeight; }

  // Scales the sums, if one factor does for all channels. That is the quick way.
  template <int kVectors>
  RR_INLINE bool ScaleAlike(const Block& block, int pixel, int kept,
                            Vector<T> (&sums)[kVectors]) const {
    const bool counts = p_.normalize == Normalize::kCount;
    if (counts ? kept == 0 : p_.factors != Factors::kByPixel) return false;
    const Sum<T> factor = counts ? taps_ / kept : *factors_[pixel];
    if (counts && p_.factors != Factors::kNone && block.channel == 0) *Writable(pixel) = factor;
    RR_UNROLL
    for (Vector<T>& sum : sums) sum *= factor;
    return true;
  }

  // `kept` taps counted, and if needed `weights` has the sums of theirs.
  [[gnu::noinline]] void Scale(const Block block, int pixel, int kept, const Vector<T>* weights,
                               Vector<T>* sums) const {
    for (int v = 0; v < block.vectors; ++v) {
      const int channel = block.channel + v * kLanes<T>, count = block.channels - v * kLanes<T>;
      if (p_.given_factors()) {
        sums[v] *= ReadFactors(factors_, pixel, channel, count);
        continue;
      }
      const Vector<T> divisors = needs_weights() ? weights[v] : Broadcast<Sum<T>>(kept);
      const Vector<T> empty = empty_values_ ? Load(empty_values_ + channel, count) : Vector<T>{};
      Write(Divide(p_, sums[v], divisors, empty), pixel, channel, count);
    }
  }

  // For a pixel that has the pad label.
  void Zero(const Block block, int pixel) const {
    for (int c = 0; p_.normalize != Normalize::kNone && c < block.channels; c += kLanes<T>) {
      Write(Vector<T>{}, pixel, block.channel + c, block.channels - c);
    }
  }

 private:
  Sum<T>* Writable(int pixel) const { return const_cast<Sum<T>*>(factors_[pixel]); }

  RR_INLINE void Write(Vector<T> factors, int pixel, int channel, int count) const {
    Sum<T>* const to = Writable(pixel);
    if (p_.factors == Factors::kByChannel) Store(factors, to + channel, count);
    if (p_.factors == Factors::kByPixel && channel == 0) *to = factors[0];
  }

  const Problem& p_;
  const bool scales_;
  const Sum<T> taps_;
  const Image<Sum<T>> factors_;
  const Sum<T>* const empty_values_;
};

// Writes dy times its factors as type D, for a tile.
template <typename T, typename D>
void ScaleCotangents(const Pass& pass, int64_t task) {
  const Problem& p = pass.problem;
  const int tile = DivMod(task, pass.tiles), image = DivMod(task, p.images), set = task;
  const int channels = p.out_channels();
  const Image<T> dy = Image<T>::Output(pass, pass.buffers.dy, p.steps.dy(set, image));
  const Image<Sum<T>> factors = FactorsOf<T>(pass, set, image);
  D* const result =
      static_cast<D*>(pass.result) + p.dense_steps()(set, image) * p.out_pixels() * channels;
  const Share pixels(p.out_pixels(), pass.tiles, tile);
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    for (int c = 0; c < channels; c += kLanes<T>) {
      const Vector<T> scaled = ScaleCotangent(dy.Read(dy[pixel] + c, 0, 1),
                                              ReadFactors(factors, pixel, c, channels - c));
      Store(scaled, result + pixel * channels + c, channels - c);
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
