#include "cpu/pixel/halo.h"

#include <tuple>

namespace rrconv::cpu {
namespace {

// A small tile stays in the first-level cache with its halo, codes and sums. It grows to the large
// size only while most of its halo is margin, and never so that the halo passes the last number.
constexpr double kSmallTileValues = 1024, kLargeTileValues = 8192, kHaloValues = 1 << 17;
// Starting a row of a halo costs about as much as copying this many pixels.
constexpr double kRowCost = 16;

std::array<AxisMap, 3> MapsOf(const Pass& pass) {
  const Problem& p = pass.problem;
  return {{{p.depth, pass.transposed}, {p.height, pass.transposed}, {p.width, pass.transposed}}};
}

// The positions of a run whose sources lie in the image, for one tile.
HaloAxis::Run Clip(const HaloAxis& axis, HaloAxis::Run run, int origin) {
  const int64_t first = run.source + int64_t{origin} * axis.step;
  const auto before = [&](int64_t source) {
    return static_cast<int>(std::clamp<int64_t>(CeilDiv(source - first, axis.step), 0, run.count));
  };
  const int begin = before(0), end = before(axis.sources);
  return {first + int64_t{begin} * axis.step, run.position + begin, end - begin};
}

// Calls f(position, source) for each position whose source lies in the image.
template <typename F>
void ForEachPosition(const HaloAxis& axis, int origin, F f) {
  for (const HaloAxis::Run& whole : axis.runs) {
    const HaloAxis::Run run = Clip(axis, whole, origin);
    for (int i = 0; i < run.count; ++i) f(run.position + i, run.source + int64_t{i} * axis.step);
  }
}

// The positions in the halo of a tile.
double HaloSize(const Pass& pass, Point tile) {
  const auto maps = MapsOf(pass);
  double size = 1;
  for (int i = 0; i < 3; ++i) {
    // No phase has more taps, or closer ones, than the phase of the first tap.
    const int divisor = maps[i].divisor, phase = (divisor - maps[i].offset % divisor) % divisor;
    size *= HaloAxis(maps[i], phase, tile[i]).size;
  }
  return size;
}

}  // namespace

HaloAxis::HaloAxis(const AxisMap& map, int phase, int tile) : step(map.step), sources(map.sources) {
  // Taps can share a run if their first sources leave the same remainder by the step.
  std::vector<std::tuple<int64_t, int64_t, int>> starts;
  for (int tap = 0; tap < map.taps; ++tap) {
    const int64_t scaled = int64_t{phase} * map.step + int64_t{tap} * map.tap_step + map.offset;
    if (scaled % map.divisor != 0) continue;
    const int64_t source = scaled / map.divisor;
    starts.emplace_back((source % step + step) % step, source, tap);
  }
  std::sort(starts.begin(), starts.end());
  for (const auto& [remainder, source, tap] : starts) {
    const int64_t distance = runs.empty() ? -1 : source - runs.back().source;
    if (distance < 0 || distance % step != 0 || distance / step > runs.back().count) {
      runs.push_back({source, static_cast<int>(size), 0});
    }
    Run& run = runs.back();
    const int skipped = (source - run.source) / step;
    taps.push_back({tap, run.position + skipped});
    run.count = skipped + tile;
    size = run.position + run.count;
  }
  std::sort(taps.begin(), taps.end(), [](Tap a, Tap b) { return a.index < b.index; });
}

Halo::Halo(const std::array<AxisMap, 3>& maps, Point phase, Point tile)
    : axes_{{{maps[0], phase[0], tile[0]},
             {maps[1], phase[1], tile[1]},
             {maps[2], phase[2], tile[2]}}} {
  for (const HaloAxis::Tap z : axes_[0].taps) {
    for (const HaloAxis::Tap y : axes_[1].taps) {
      for (const HaloAxis::Tap x : axes_[2].taps) {
        taps_.push_back({(z.index * maps[1].taps + y.index) * maps[2].taps + x.index,
                         offset(z.position, y.position, x.position)});
      }
    }
  }
}

Halo Halo::OfSources(const Pass& pass, Point phase) { return {MapsOf(pass), phase, pass.tile}; }

Halo Halo::OfDestinations(const Pass& pass, Point phase) {
  std::array<AxisMap, 3> maps = MapsOf(pass);
  for (int i = 0; i < 3; ++i) {
    // A window of one tap that strides over the phase.
    maps[i] = AxisMap({maps[i].destinations, 1, 1, maps[i].divisor, 1, -phase[i]}, false);
  }
  return {maps, {}, pass.tile};
}

void Halo::ListSpans(Point origin, std::vector<Span>& spans) const {
  spans.clear();
  for (const HaloAxis::Run& whole : axes_[2].runs) {
    const HaloAxis::Run run = Clip(axes_[2], whole, origin[2]);
    if (run.count == 0) continue;
    ForEachPosition(axes_[0], origin[0], [&](int z, int64_t plane) {
      ForEachPosition(axes_[1], origin[1], [&](int y, int64_t row) {
        const int64_t pixel = (plane * axes_[1].sources + row) * axes_[2].sources + run.source;
        spans.push_back({offset(z, y, run.position), run.count, pixel});
      });
    });
  }
}

Point Phases(const Pass& pass) {
  const auto maps = MapsOf(pass);
  Point phases;
  for (int i = 0; i < 3; ++i) phases[i] = std::min(maps[i].divisor, maps[i].destinations);
  return phases;
}

Point PhaseShape(const Pass& pass) {
  const auto maps = MapsOf(pass);
  Point shape;
  for (int i = 0; i < 3; ++i) shape[i] = CeilDiv(maps[i].destinations, maps[i].divisor);
  return shape;
}

Point ChooseTile(const Pass& pass) {
  const Point shape = PhaseShape(pass), units = {1, 1, pass.blocking.lanes};
  const double channels = pass.problem.out_channels();
  const auto pixels = [](Point tile) { return 1. * tile[0] * tile[1] * tile[2]; };
  Point tile = units;
  const auto is_small = [&] {
    const bool is_mostly_margin = HaloSize(pass, tile) > 2 * pixels(tile);
    return pixels(tile) * channels < (is_mostly_margin ? kLargeTileValues : kSmallTileValues);
  };
  while (is_small()) {
    Point best = tile;
    double least = 0;
    for (int i = 2; i >= 0; --i) {
      if (tile[i] >= shape[i]) continue;
      Point larger = tile;
      larger[i] *= 2;
      const double halo = HaloSize(pass, larger);
      const double cost = halo * (1 + kRowCost / larger[2]);
      if (halo * channels > kHaloValues || (best != tile && cost >= least)) continue;
      best = larger;
      least = cost;
    }
    if (best == tile) break;
    tile = best;
  }
  // As many tiles, but of even size.
  for (int i = 0; i < 3; ++i) {
    tile[i] = CeilDiv(CeilDiv(shape[i], CeilDiv(shape[i], tile[i])), units[i]) * units[i];
  }
  return tile;
}

}  // namespace rrconv::cpu
