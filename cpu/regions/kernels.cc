// The steps of statistics, compiled once for each instruction set like cpu/kernels/kernels.cc.
#include "cpu/regions/tile.h"

namespace rrconv::cpu::RRCONV_ISA {
namespace {

// The planes of a region's coefficients.
enum Plane { kPivot, kGain, kShift, kSlope, kIntercept, kPlanes };

template <typename A>
void FindCoefficients(const StatisticPlan& p, Share entries) {
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    Place at = {int(entry / p.regions), int(entry % p.regions)};
    if (OfGroup<Moments<A>>(p, p.moments, at).count == 0) continue;
    A* planes = p.Scratch<A>(0) + entry * kPlanes * p.channels;
    for (const int group_channels = p.channels / p.groups; at.group < p.groups; ++at.group) {
      const auto group = p.step == Step::kInputGrad
                             ? Coefficients<A>::template ForGroup<true>(p, at)
                             : Coefficients<A>::template ForGroup<false>(p, at);
      for (int i = 0; i < group_channels; ++i, ++at.channel) {
        const auto c =
            group.Scaled(p.scale.At<A>(at.row, at.channel, 1), p.bias.At<A>(at.row, at.channel, 0));
        const A values[kPlanes] = {c.pivot, c.gain, c.shift, c.slope, c.intercept};
        for (int64_t k = 0; k < kPlanes; ++k) planes[k * p.channels + at.channel] = values[k];
      }
    }
  }
}

// What a norm's steps share: the values on either side of the activation.
template <typename T>
struct Norm {
  using A = Sum<T>;
  using V = Vector<T>;

  Buffer<A> d, z, other;  // x - pivot; y, or in a backward pass dz; and room for one more

  template <typename F>
  RR_INLINE static void WithCoefficients(const StatisticPlan& p, const Tile<T>& tile, F f) {
    const A* table = p.Scratch<A>(0);
    const int64_t channels = p.channels;
    tile.ForEachVector(kPlanes * channels, [&](int i, int64_t entry) RR_INLINE_LAMBDA {
      f(i, [&](Plane k) RR_INLINE_LAMBDA { return Load(table + entry + k * channels); });
    });
  }

  void Evaluate(const StatisticPlan& p, Tile<T>& tile) {
    tile.Read(p.x, other);
    WithCoefficients(p, tile, [&](int i, auto of) RR_INLINE_LAMBDA {
      const V centered = Load(other + i) - of(kPivot);
      Store(centered, d + i), Store(centered * of(kGain) + of(kShift), z + i);
    });
    if (p.residual) {
      tile.Read(p.residual, other);
      for (int i = 0; i < tile.size(); i += kLanes<A>) Store(Load(z + i) + Load(other + i), z + i);
    }
    if (p.dy) tile.Read(p.dy, other);
    Activate(p.activation, p.dy != nullptr, tile.size());
  }

 private:
  void Activate(Activation activation, bool is_backward, int size) {
    for (int first = 0; first < size; first += kActivatedVectors * kLanes<A>) {
      V v[kActivatedVectors];
      RR_UNROLL
      for (int j = 0; j < kActivatedVectors; ++j) v[j] = Load(z + first + j * kLanes<A>);
      is_backward ? Differentiate(activation, v) : RRCONV_ISA::Activate(activation, v);
      RR_UNROLL
      for (int j = 0, i = first; j < kActivatedVectors; ++j, i += kLanes<A>) {
        Store(is_backward ? TimesSlope(activation, Load(other + i), v[j]) : v[j], z + i);
      }
    }
  }
};

template <typename T>
void Map(const StatisticPlan& p, int64_t task) {
  using A = Sum<T>;
  Norm<T> norm;
  Buffer<A>& result = p.step == Step::kNormalize ? norm.z : norm.other;
  for (Tile<T> tile(p, task); tile.Advance();) {
    if (p.step == Step::kBroadcast) {
      const A* values = static_cast<const A*>(p.values);
      const int64_t count = p.Entry(p.rows, 0, p.channels);
      tile.ForEachVector(p.channels, [&](int i, int64_t entry) RR_INLINE_LAMBDA {
        Store(Load(values + entry, count - entry), result + i);
      });
    } else if (tile.HasRegion()) {
      norm.Evaluate(p, tile);
    }
    if (p.step == Step::kInputGrad) {
      norm.WithCoefficients(p, tile, [&](int i, auto of) RR_INLINE_LAMBDA {
        const auto through_moments = Load(norm.d + i) * of(kSlope) + of(kIntercept);
        Store(Load(norm.z + i) * of(kGain) + through_moments, result + i);
      });
      if (p.dresidual) tile.Write(norm.z, p.dresidual);
    }
    tile.Write(result, p.y);
  }
}

RR_INLINE Doubles LoadDoubles(const double* values) { return Load(values); }
RR_INLINE Doubles LoadDoubles(const float* values) {
  Doubles wide;
  RR_UNROLL
  for (int i = 0; i < kLanes<double>; ++i) wide[i] = values[i];
  return wide;
}

// A chunk's tallies of one region, in vectors of channels, and how many positions a strip found.
template <template <typename> typename Tally>
Tally<Doubles>* TalliesOf(const StatisticPlan& p, int row, int chunk, int region) {
  const int64_t table = (int64_t{row} * p.chunks + chunk) * p.regions + region;
  return p.Scratch<Tally<Doubles>>(p.tallies_offset) + table * (p.padded_channels / kLanes<double>);
}
int* SizesOf(const StatisticPlan& p, int row, int chunk, int strip) {
  const int64_t task = (int64_t{row} * p.chunks + chunk) * p.strips + strip;
  return p.Scratch<int>(p.sizes_offset) + task * p.regions;
}

template <typename T, template <typename> typename Tally>
void Reduce(const StatisticPlan& p, int64_t task) {
  using Tallies = Tally<Doubles>;
  constexpr bool kMoments = std::is_same_v<Tallies, MomentTally<Doubles>>;
  constexpr bool kGradients = std::is_same_v<Tallies, GradientTally<Doubles>>;
  const double sign = p.step == Step::kMin ? -1 : 1;
  Norm<T> norm;
  const auto add = [&](Tallies& tally, int i) RR_INLINE_LAMBDA {
    const Doubles value = LoadDoubles(norm.z + i);
    if constexpr (kMoments) {
      tally.Add(value);
    } else if constexpr (kGradients) {
      tally.Merge({value, value * LoadDoubles(norm.d + i)}, Doubles{}, Doubles{});
    } else {
      tally.Merge({sign * value}, Doubles{}, Doubles{});
    }
  };

  Tile<T> tile(p, task);
  int* sizes = SizesOf(p, tile.row, tile.chunk, tile.strip);
  std::fill_n(sizes, p.regions, 0);
  // A plain sum is too little work to hide a copy. Where channels fill a vector, runs are short
  // enough to be summed in the accumulator's type, straight from x.
  const bool sums_in_place =
      std::is_same_v<Tallies, SumTally<Doubles>> && !p.channels_first && p.strip >= kLanes<T>;
  while (tile.Advance(!sums_in_place)) {
    if (!tile.HasRegion()) continue;
    if (kGradients) {
      norm.Evaluate(p, tile);
    } else if (!sums_in_place) {
      tile.Read(p.x, norm.z);
    }
    // A run of positions with one label keeps each tally in registers.
    for (int begin = 0, end = 0; begin < tile.positions; begin = end) {
      const int label = tile.labels[begin], channels = tile.channels, pitch = tile.pitch;
      while (end < tile.positions && tile.labels[end] == label) ++end;
      if (!p.IsRegion(label)) continue;
      Tallies* tallies = TalliesOf<Tally>(p, tile.row, tile.chunk, label);
      tallies += tile.first_channel / kLanes<double>;
      const bool is_first = sizes[label] == 0;
      if (sums_in_place) tile.SumRun(p.x, begin, end, norm.z);
      const int first = sums_in_place ? 0 : begin, last = sums_in_place ? 0 : end - 1;
      for (int c = 0; c < channels; c += kLanes<double>, ++tallies) {
        Tallies tally = is_first ? Tallies{} : *tallies;
        if constexpr (kMoments) {
          if (is_first) tally.pivot = LoadDoubles(norm.z + begin * pitch + c);
        }
        for (int i = first; i <= last; ++i) add(tally, i * pitch + c);
        *tallies = tally;
      }
      sizes[label] += end - begin;
    }
  }
}

// The tally of one channel.
template <template <typename> typename Tally>
Tally<double> Lane(const Tally<Doubles>* tallies, int channel) {
  constexpr int kNumbers = sizeof(Tally<double>) / sizeof(double);
  const auto* vectors = reinterpret_cast<const Doubles*>(tallies + channel / kLanes<double>);
  double numbers[kNumbers];
  for (int i = 0; i < kNumbers; ++i) numbers[i] = vectors[i][channel % kLanes<double>];
  Tally<double> tally;
  std::memcpy(static_cast<void*>(&tally), numbers, sizeof tally);
  return tally;
}

template <typename A, template <typename> typename Tally>
void Finish(const StatisticPlan& p, Share entries) {
  for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
    Place at = {int(entry / p.regions), int(entry % p.regions)};
    // The first chunk with the region takes in the others.
    Tally<Doubles>* whole = nullptr;
    int size = 0;
    for (int chunk = 0; chunk < p.chunks; ++chunk) {
      const int more = SizesOf(p, at.row, chunk, 0)[at.region];
      if (more == 0) continue;
      Tally<Doubles>* piece = TalliesOf<Tally>(p, at.row, chunk, at.region);
      for (int v = 0; whole && v * kLanes<double> < p.channels; ++v) {
        whole[v].Merge(piece[v], Splat<Doubles>(1. * size), Splat<Doubles>(1. * more));
      }
      whole = whole ? whole : piece, size += more;
    }
    for (const int group_channels = p.channels / p.groups; at.group < p.groups; ++at.group) {
      Counted<Tally<double>, double> group;
      for (int i = 0; i < group_channels; ++i, ++at.channel) {
        const auto channel = whole ? Lane(whole, at.channel) : Tally<double>{};
        group.Merge({{channel.template FinishChannel<A>(p, at, size)}, 1. * size});
      }
      if constexpr (Tally<double>::kHasGroups)
        group.of[0].template FinishGroup<A>(p, at, group.count);
    }
  }
}

template <typename T, template <typename> typename Tally>
constexpr StatisticKernels kReduction = {FindCoefficients<Sum<T>>, Reduce<T, Tally>,
                                         Finish<Sum<T>, Tally>};

template <typename T>
StatisticKernels KernelsFor(Step step) {
  if (step == Step::kSum) return kReduction<T, SumTally>;
  if (step == Step::kMax || step == Step::kMin) return kReduction<T, MaxTally>;
  if (step == Step::kMoments) return kReduction<T, MomentTally>;
  if (step == Step::kGradientMeans) return kReduction<T, GradientTally>;
  return {FindCoefficients<Sum<T>>, Map<T>, nullptr};
}

}  // namespace

StatisticKernels StatisticKernelsFor(const Statistic& s) {
  if (s.type == ValueType::kF16) return KernelsFor<Float16>(s.step);
  if (s.type == ValueType::kBF16) return KernelsFor<BFloat16>(s.step);
  return s.type == ValueType::kF64 ? KernelsFor<double>(s.step) : KernelsFor<float>(s.step);
}

}  // namespace rrconv::cpu::RRCONV_ISA
