// Labels as codes, which are as wide as a lane and hold within one tile.
//
// A tap counts exactly where its source's code equals its destination's. Two codes that equal no
// other stand for the padding and for the pad label, so no label has to be reserved.
#pragma once

#include "cpu/pixel/planes.h"

namespace rrconv::cpu::RRCONV_ISA {

template <typename I>
class TileCodes {
 public:
  using Code = LaneOf<I>;
  // Of a destination that has the pad label or lies outside the image; and of a source that lies
  // outside it or has no destination's label.
  // They differ in the last bit alone, and are otherwise any number that labels seldom are.
  static constexpr Code kAbsent = 0x6b3f'59a2, kDead = kAbsent + 1;

  struct Side {
    const Halo halo;
    std::vector<Halo::Span> spans = {};
    const Planes<I> codes = {1, halo.size()};

    // Whether the spans fill the halo.
    bool is_whole() const {
      int64_t inside = 0;
      for (const Halo::Span span : spans) inside += span.count;
      return inside == halo.size();
    }
  };
  Side sources, destinations;
  // Whether some destination is live, and if so whether all their taps count. Codes are written
  // only for a tile that is live but not uniform.
  bool any_live = false, uniform = false;

  TileCodes(const Pass& pass, Point phase)
      : sources{Halo::OfSources(pass, phase)},
        destinations{Halo::OfDestinations(pass, phase)},
        pass_(pass) {}

  void MoveTo(int set, int image, Point origin) {
    sources.halo.ListSpans(origin, sources.spans);
    destinations.halo.ListSpans(origin, destinations.spans);
    any_live = !destinations.spans.empty();
    if (!any_live) return;
    const bool has_all_sources = sources.is_whole(), has_all_destinations = destinations.is_whole();
    uniform = has_all_sources && has_all_destinations;
    if (!has_all_sources) Fill(sources.codes[0], sources.halo.size(), kAbsent);
    if (!has_all_destinations) Fill(destinations.codes[0], destinations.halo.size(), kDead);
    if (pass_.problem.labels == LabelType::kInt32) return Encode<int32_t>(set, image);
    if (pass_.problem.labels == LabelType::kInt64) return Encode<int64_t>(set, image);
    if (uniform) return;
    for (const Side* side : {&sources, &destinations}) {
      for (const Halo::Span span : side->spans) Fill(side->codes[0] + span.position, span.count, 0);
    }
  }

 private:
  static void Fill(Code* codes, int64_t count, Code code) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) codes[i] = code;
  }

  // Calls f(labels, step, span) for each span. The usual step, 1, comes as a constant.
  template <typename L, typename F>
  RR_INLINE static void ForEachSpan(const Side& side, const L* labels, F f) {
    for (const Halo::Span span : side.spans) {
      if (side.halo.step() == 1) {
        f(labels + span.pixel, std::integral_constant<int, 1>(), span);
      } else {
        f(labels + span.pixel, int64_t{side.halo.step()}, span);
      }
    }
  }

  // What a pass over labels found out on the way.
  struct Survey {
    bool varied, miscoded;
  };

  // A label is its own code, which is right unless it is too wide or equals a special code.
  template <typename L>
  static Survey Copy(const Side& side, const L* labels, L usual) {
    constexpr int kWidth = sizeof(I) / sizeof(Code);
    using Labels [[gnu::vector_size(kWidth * sizeof(L))]] = L;
    using Signed [[gnu::vector_size(sizeof(I))]] = std::make_signed_t<Code>;
    Labels differences = {}, losses = {};
    Signed clashes = {};
    const int64_t step = side.halo.step();
    for (const Halo::Span& listed : side.spans) {
      const Halo::Span span = listed;
      const L* const next = labels + std::min(&listed + 1, &side.spans.back())->pixel;
      Code* const to = side.codes[0] + span.position;
      const L* const row = labels + span.pixel;
      const auto copy = [&](const Labels& loaded, int at, int count) RR_INLINE_LAMBDA {
        const Signed codes = __builtin_convertvector(loaded, Signed);
        std::memcpy(to + at, &codes, count * sizeof(Code));
        differences |= loaded ^ usual;
        losses |= loaded ^ __builtin_convertvector(codes, Labels);
        clashes |= (I(codes) | 1) == kDead;
      };
      Labels loaded;
      if (span.count < kWidth) {
        for (int i = 0; i < kWidth; ++i) loaded[i] = row[std::min(i, span.count - 1) * step];
        copy(loaded, 0, span.count);
        continue;
      }
      // A last, partial vector is moved back to overlap the one before it.
      for (int i = 0; i < span.count; i += kWidth) {
        const int at = std::min(i, span.count - kWidth);
        if (step == 1) {
          std::memcpy(&loaded, row + at, sizeof loaded);
          __builtin_prefetch(next + at);
        } else {
          for (int j = 0; j < kWidth; ++j) loaded[j] = row[(at + j) * step];
        }
        copy(loaded, at, kWidth);
      }
    }
    Survey survey = {false, false};
    for (int i = 0; i < kWidth; ++i) {
      survey.varied |= differences[i] != 0;
      survey.miscoded |= (losses[i] | clashes[i]) != 0;
    }
    return survey;
  }

  // The way that works for any labels: a code is a rank among the destinations' labels.
  template <typename L>
  void Rank(const L* from, const L* to) const {
    std::vector<L> sorted;
    ForEachSpan(destinations, to, [&](const L* row, int64_t step, Halo::Span span) {
      for (int i = 0; i < span.count; ++i) {
        if (sorted.empty() || sorted.back() != row[i * step]) sorted.push_back(row[i * step]);
      }
    });
    std::sort(sorted.begin(), sorted.end());
    sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
    for (const auto& [side, labels] : {std::pair(&sources, from), {&destinations, to}}) {
      Code* const codes = side->codes[0];
      ForEachSpan(*side, labels, [&](const L* row, int64_t step, Halo::Span span) {
        Code code = kAbsent;
        for (int i = 0; i < span.count; ++i) {
          if (const L label = row[i * step]; i == 0 || label != row[(i - 1) * step]) {
            const auto found = std::lower_bound(sorted.begin(), sorted.end(), label);
            code = found != sorted.end() && *found == label ? found - sorted.begin() : kAbsent;
          }
          codes[span.position + i] = code;
        }
      });
    }
  }

  template <typename L>
  void Encode(int set, int image) {
    const Problem& p = pass_.problem;
    const L* ins =
        static_cast<const L*>(pass_.buffers.regions) + p.steps.regions(set, image) * p.in_pixels();
    const L* outs = static_cast<const L*>(pass_.buffers.out_regions) +
                    p.steps.out_regions(set, image) * p.out_pixels();
    const L *from = pass_.transposed ? outs : ins, *to = pass_.transposed ? ins : outs;
    const L first = to[destinations.spans[0].pixel], pad = static_cast<L>(p.pad_label);
    const bool has_pad = p.has_pad_label && pad == p.pad_label;

    const Survey here = Copy(destinations, to, first);
    any_live = here.varied || !has_pad || first != pad;
    if (!any_live) return;
    const Survey there = Copy(sources, from, first);
    uniform = uniform && !here.varied && !there.varied;
    if (uniform) return;
    if (here.miscoded || there.miscoded) Rank(from, to);
    if (!has_pad) return;
    ForEachSpan(destinations, to, [&](const L* row, auto step, Halo::Span span) {
      Code* const codes = destinations.codes[0] + span.position;
#pragma omp simd
      for (int i = 0; i < span.count; ++i) codes[i] = row[i * step] == pad ? kDead : codes[i];
    });
  }

  const Pass& pass_;
};

}  // namespace rrconv::cpu::RRCONV_ISA
