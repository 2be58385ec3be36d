// Normalisation in the pixel method, on planes.
#pragma once

#include "cpu/kernels/normalize.h"
#include "cpu/pixel/products.h"

namespace rrconv::cpu::RRCONV_ISA {

// The factors that a call is given, for one side of a tile.
template <typename T>
class FactorPlanes {
 public:
  FactorPlanes(const Pass& pass, const Halo& halo)
      : pass_(pass),
        count_(pass.problem.given_factors() ? FactorsOf<T>(pass, 0, 0).channels : 0),
        halo_(halo),
        planes_(count_, halo.size()) {}

  bool exist() const { return count_ > 0; }

  void MoveTo(int set, int image, const std::vector<Halo::Span>& spans) const {
    SplitChannels(FactorsOf<T>(pass_, set, image), spans, halo_.step(), planes_);
  }

  RR_INLINE Vector<T> at(int channel, int64_t position) const {
    return LoadLanes<Vector<T>>(planes_[count_ > 1 ? channel : 0] + position);
  }

  void ScaleCotangents(int set, int image, const std::vector<Halo::Span>& spans,
                       const Planes<Vector<T>>& dy) const {
    MoveTo(set, image, spans);
    Apply(dy, [](Vector<T> values, Vector<T> factors) { return ScaleCotangent(values, factors); });
  }

  // The quotient of an empty window may be NaN.
  void ClearEmpty(const Planes<Vector<T>>& quotients) const {
    Apply(quotients, [](Vector<T> q, Vector<T> factors) { return factors == 0 ? Vector<T>{} : q; });
  }

 private:
  // Replaces each vector of the planes with f(vector, its factors).
  template <typename F>
  void Apply(const Planes<Vector<T>>& values, F f) const {
    const int64_t size = halo_.size();
    for (int c = 0; c < pass_.problem.out_channels(); ++c) {
      for (int64_t i = 0; i < size; i += kLanes<T>) {
        const Vector<T> result = f(LoadLanes<Vector<T>>(values[c] + i), at(c, i));
        std::memcpy(values[c] + i, &result, sizeof result);
      }
    }
  }

  const Pass& pass_;
  const int count_;
  const Halo& halo_;
  const Planes<Vector<T>> planes_;
};

// The stage between a tile's sums and the epilogue.
template <typename T>
class TileScaler {
 public:
  using S = Sum<T>;

  // A tap's weights are `row` lanes apart.
  TileScaler(const Pass& pass, const StagedTile<S>& tile, const S* weights, int64_t row)
      : pass_(pass),
        tile_(tile),
        weighs_(pass.problem.normalize == Normalize::kWeight),
        weights_(weighs_ ? weights : &kOne),
        row_(weighs_ ? row : 0),
        channels_(weighs_ ? tile.channels : 1),
        given_(pass, tile.codes.destinations.halo),
        join_(channels_),
        factors_(tile.origins.size() * channels_),
        joined_(pass.tile[2] / kLanes<T> * channels_) {
    for (const Halo::Tap tap : tile.codes.sources.halo.taps()) {
      for (int c = 0; c < channels_; ++c) whole_[c] += weights_[tap.index * row_ + c];
    }
  }

  // For the tile where it now is. The sums of one that is not live are left alone.
  void operator()(int set, int image, Vector<T>* sums) {
    if (!tile_.codes.any_live) {
      std::fill(factors_.begin(), factors_.end(), Vector<T>{});
    } else if (given_.exist()) {
      given_.MoveTo(set, image, tile_.codes.destinations.spans);
      for (int v = 0; v < tile_.vectors; ++v) {
        for (int c = 0; c < tile_.channels; ++c) *sums++ *= given_.at(c, v * kLanes<T>);
      }
    } else {
      DivideSums(EmptyValuesOf<T>(pass_, set, image), sums);
    }
    if (!given_.exist() && pass_.problem.factors != Factors::kNone) WriteFactors(set, image);
  }

 private:
  // A destination with the pad label keeps no taps, so its factor is 0.
  void DivideSums(const S* empty_values, Vector<T>* sums) {
    const bool uniform = tile_.codes.uniform;
    if (!uniform) GatherDivisors(tile_, channels_, weights_, row_, factors_.data());
    for (int v = 0; v < tile_.vectors; ++v) {
      Vector<T> divisors = {};
      for (int c = 0; c < tile_.channels; ++c) {
        const int own = weighs_ ? c : 0;
        Vector<T>& factors = factors_[v * channels_ + own];
        if (own == c) divisors = uniform ? Broadcast(whole_[c]) : factors;
        const Vector<T> empty = Broadcast<S>(empty_values ? empty_values[c] : 0);
        factors = Divide(pass_.problem, *sums++, divisors, empty);
      }
    }
  }

  void WriteFactors(int set, int image) {
    const Image<S> result = FactorsOf<T>(pass_, set, image);
    for (const Halo::Span span : tile_.codes.destinations.spans) {
      join_(&factors_[span.position / kLanes<T> * channels_], CeilDiv(span.count, kLanes<T>),
            joined_.data());
      std::memcpy(const_cast<S*>(result[span.pixel]), joined_.data(),
                  span.count * channels_ * sizeof(S));
    }
  }

  static constexpr S kOne = 1;

  const Pass& pass_;
  const StagedTile<S>& tile_;
  // Counting taps is weighing one channel whose weights are all 1.
  const bool weighs_;
  const S* const weights_;
  const int64_t row_;
  const int channels_;
  S whole_[kMostPixelChannels] = {};  // the divisors where every tap counts
  const FactorPlanes<T> given_;
  const ChannelJoiner<S> join_;
  std::vector<Vector<T>> factors_, joined_;  // factors_ first holds the divisors
};

}  // namespace rrconv::cpu::RRCONV_ISA
