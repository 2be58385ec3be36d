// One pass over an array for statistics within regions, and its arithmetic, on a CPU or a GPU.
//
// A *reduction* turns positions into a table with an entry for each region, and a *map* turns such
// a table back into positions. A norm is one of each, and so is its backward pass.
#pragma once

#include <cmath>

#include "core/problem.h"

namespace rrconv {

enum class Step {
  kSum,            // `values` and `sizes` from x
  kMax,            // the same; an empty region has minus infinity
  kMin,            // and here infinity
  kMoments,        // `moments` from x
  kGradientMeans,  // `gradient_means`, `dscale` and `dbias` from dy and the operands of kNormalize
  kBroadcast,      // y from `values`
  kNormalize,      // y from x and `moments`, with scale, bias, residual and activation
  kInputGrad,      // dx, in y's place, and `dresidual` from those, dy and `gradient_means`
};

constexpr bool IsOfNorm(Step step) { return step >= Step::kMoments && step != Step::kBroadcast; }

// Those of a group of channels in a region. The mean is `pivot + offset`, which together have more
// digits than x. A norm that does not center has the mean square for the variance, and a mean of 0.
template <typename A>
struct alignas(16) Moments {
  A pivot, offset, variance, count;
};

// Over a group of channels in a region, with dz the cotangent before the activation: the means of
// dz * scale, and of that times the normalised x.
template <typename A>
struct alignas(8) GradientMeans {
  A plain, weighted;
};

// Arrays that a step does not use are null. Tables and parameters have the accumulator's type.
struct Statistic {
  Step step = Step::kSum;
  ValueType type = ValueType::kF32;
  int rows = 0, positions = 0, channels = 0, regions = 0;
  int groups = 0;  // as many as channels, except in a norm
  bool channels_first = false, center = true;
  double epsilon = 0;
  Activation activation = Activation::kNone;

  // (rows, positions, channels), or with those two swapped
  const void *x = nullptr, *residual = nullptr, *dy = nullptr;
  void *y = nullptr, *dresidual = nullptr;
  // (rows, positions). A label that is not below `regions`, or is negative, belongs to no region.
  // With `order` each row's labels are sorted, and that has their positions. Neither is checked.
  const int32_t *labels = nullptr, *order = nullptr;
  // (rows, channels), or one row for all
  struct Parameter {
    const void* data = nullptr;
    int64_t pitch = 0;

    template <typename A>
    RR_HOST_DEVICE A At(int row, int channel, A otherwise) const {
      return data ? (static_cast<const A*>(data) + row * pitch)[channel] : otherwise;
    }
  } scale, bias;
  void *values = nullptr, *dscale = nullptr, *dbias = nullptr;  // (rows, regions, channels)
  void *moments = nullptr, *gradient_means = nullptr;           // (rows, regions, groups)
  int32_t* sizes = nullptr;                                     // (rows, regions)
  void* scratch = nullptr;
  size_t scratch_bytes = 0;

  bool reduces() const { return step < Step::kBroadcast; }
  RR_HOST_DEVICE int64_t position_pitch() const { return channels_first ? 1 : channels; }
  RR_HOST_DEVICE int64_t channel_pitch() const { return channels_first ? positions : 1; }
  RR_HOST_DEVICE int64_t row_pitch() const { return int64_t{positions} * channels; }
  RR_HOST_DEVICE bool IsRegion(int label) const { return unsigned(label) < unsigned(regions); }
  // The index of a row's region in a table with `width` entries for each.
  RR_HOST_DEVICE int64_t Entry(int row, int region, int width) const {
    return (int64_t{row} * regions + region) * width;
  }
};

// A channel of one row and region.
struct Place {
  int row, region, group, channel;
};

// The entry of a table with one for each channel, and of one with an entry for each group.
template <typename E>
RR_HOST_DEVICE E& OfChannel(const Statistic& s, void* table, const Place& at) {
  return (static_cast<E*>(table) + s.Entry(at.row, at.region, s.channels))[at.channel];
}
template <typename E>
RR_HOST_DEVICE E& OfGroup(const Statistic& s, void* table, const Place& at) {
  return (static_cast<E*>(table) + s.Entry(at.row, at.region, s.groups))[at.group];
}

template <typename A>
RR_HOST_DEVICE A InverseDeviation(const Statistic& s, const Moments<A>& moments) {
#ifdef __CUDA_ARCH__
  return rsqrt(moments.variance + A(s.epsilon));
#else
  return 1 / std::sqrt(moments.variance + A(s.epsilon));
#endif
}

// With d = x - pivot, the norm before its residual is d * gain + shift. Given the gradient's means,
// dx is dz * gain + d * slope + intercept.
template <typename A>
struct Coefficients {
  A pivot, gain, shift, slope, intercept;

  // Before scale and bias, so the same for each channel of a group.
  template <bool kForInputGrad>
  static RR_HOST_DEVICE Coefficients ForGroup(const Statistic& s, const Place& at) {
    const Moments<A> m = OfGroup<Moments<A>>(s, s.moments, at);
    const A inverse = InverseDeviation(s, m);
    Coefficients c = {m.pivot, inverse, -m.offset * inverse, 0, 0};
    if constexpr (kForInputGrad) {
      const auto means = OfGroup<GradientMeans<A>>(s, s.gradient_means, at);
      c.slope = -means.weighted * inverse * inverse;
      c.intercept = -means.plain * inverse - m.offset * c.slope;
    }
    return c;
  }

  RR_HOST_DEVICE Coefficients Scaled(A scale, A bias) const {
    return {pivot, gain * scale, shift * scale + bias, slope, intercept};
  }
};

// A reduction keeps a *tally* for each channel, in numbers of type S. `Merge` takes in another,
// given how many values each has seen. In the end `FinishChannel` writes what there is to write for
// a whole region, and returns the channel's part in its group, whose merged parts go to
// any `FinishGroup`. Both write the type A.

template <typename S>
struct SumTally {
  static constexpr bool kHasGroups = false;
  S sum{};

  RR_HOST_DEVICE void Merge(const SumTally& other, S, S) { sum += other.sum; }
  template <typename A>
  RR_HOST_DEVICE SumTally FinishChannel(const Statistic& s, const Place& at, int size) const {
    OfChannel<A>(s, s.values, at) = s.step == Step::kMin ? -sum : sum;
    if (at.channel == 0) s.sizes[s.Entry(at.row, at.region, 1)] = size;
    return *this;
  }
};

// For a minimum it is given the values' negatives. A NaN wins.
template <typename S>
struct MaxTally {
  static constexpr bool kHasGroups = false;
  S most = S{} - INFINITY;

  RR_HOST_DEVICE void Merge(const MaxTally& other, S, S) {
    most = (most > other.most) | (most != most) ? most : other.most;
  }
  template <typename A>
  RR_HOST_DEVICE MaxTally FinishChannel(const Statistic& s, const Place& at, int size) const {
    return {SumTally<S>{most}.template FinishChannel<A>(s, at, size).sum};
  }
};

// The sums of x - pivot and of its square. While the pivot is near the mean, nothing cancels.
template <typename S>
struct MomentTally {
  static constexpr bool kHasGroups = true;
  S pivot{}, sum{}, squares{};

  RR_HOST_DEVICE void Add(S x) { sum += x - pivot, squares += (x - pivot) * (x - pivot); }
  RR_HOST_DEVICE void MovePivot(S to, S count) {
    const S move = to - pivot, moved_sum = sum - count * move;
    *this = {to, moved_sum, squares - move * (sum + moved_sum)};
  }
  RR_HOST_DEVICE void Merge(MomentTally other, S count, S other_count) {
    const S joint_sum = sum + other.sum + other_count * (other.pivot - pivot);
    MovePivot(pivot + joint_sum * (1 / (count + other_count)), count);
    other.MovePivot(pivot, other_count);
    sum += other.sum, squares += other.squares;
  }
  template <typename A>
  RR_HOST_DEVICE MomentTally FinishChannel(const Statistic&, const Place&, int) const {
    return *this;
  }
  template <typename A>
  RR_HOST_DEVICE void FinishGroup(const Statistic& s, const Place& at, S count) const {
    const S offset = count ? sum / count : 0, spread = count ? squares / count : 0;
    const S variance = spread < offset * offset ? 0 : spread - offset * offset;
    const S mean = pivot + offset;
    OfGroup<Moments<A>>(s, s.moments, at) =
        s.center ? Moments<A>{A(mean), A(pivot - A(mean) + offset), A(variance), A(count)}
                 : Moments<A>{0, 0, A(variance + mean * mean), A(count)};
  }
};

// The sums of dz, and of dz * (x - pivot) with the pivot of the region's moments.
template <typename S>
struct GradientTally {
  static constexpr bool kHasGroups = true;
  S plain{}, weighted{};

  RR_HOST_DEVICE void Merge(const GradientTally& other, S, S) {
    plain += other.plain, weighted += other.weighted;
  }
  template <typename A>
  RR_HOST_DEVICE GradientTally FinishChannel(const Statistic& s, const Place& at, int size) const {
    const Moments<A> m = OfGroup<Moments<A>>(s, s.moments, at);
    const S dscale = size ? (weighted - m.offset * plain) * InverseDeviation(s, m) : 0;
    if (s.dscale) OfChannel<A>(s, s.dscale, at) = dscale;
    if (s.dbias) OfChannel<A>(s, s.dbias, at) = plain;
    const S scale = s.scale.At<A>(at.row, at.channel, 1);
    return {scale * plain, scale * dscale};
  }
  template <typename A>
  RR_HOST_DEVICE void FinishGroup(const Statistic& s, const Place& at, S) const {
    // On a shard, the moments count the whole region's values.
    const S count = OfGroup<Moments<A>>(s, s.moments, at).count, share = count ? 1 / count : 0;
    OfGroup<GradientMeans<A>>(s, s.gradient_means, at) = {s.center ? A(plain * share) : 0,
                                                          A(weighted * share)};
  }
};

// The tallies of N channels, and how many values each has seen.
template <typename Tally, typename Count, int N = 1>
struct Counted {
  Tally of[N];
  Count count = 0;

  RR_HOST_DEVICE void Merge(const Counted& other) {
    if (other.count == 0) return;
    if (count == 0) return void(*this = other);
    for (int i = 0; i < N; ++i) of[i].Merge(other.of[i], count, other.count);
    count += other.count;
  }
};

// The numbers in a reduction's tally.
constexpr int TallySize(Step step) {
  return step == Step::kMoments ? 3 : step == Step::kGradientMeans ? 2 : 1;
}

}  // namespace rrconv
