// The geometry of the pixel method, whose vector lanes hold neighbouring pixels of a row.
//
// The sources that a tile of destinations reads, its halo, are copied into one plane a channel.
// Along each axis they are arranged so that every tap finds the sources of consecutive destinations
// at consecutive positions. Here are three taps and four destinations at stride 2:
//
//   sources     0 1 2 3 4 5 6 7 8
//   positions   0 2 4 6 8 | 1 3 5 7     two runs; the taps start at positions 0, 5 and 1
//
// So strides, dilation and rank end here, and the arithmetic sees one offset for each tap.
//
// Transposed, destinations that are a stride apart use the same taps. They form a phase, and a tile
// holds destinations of one phase only.
#pragma once

#include <array>
#include <vector>

#include "cpu/taps.h"

namespace rrconv::cpu {

// Depth, height and width.
using Point = std::array<int, 3>;

struct HaloAxis {
  // The positions from `position` on hold `count` sources that are `step` apart. For the tile at
  // the origin the first is `source`, which may lie in the padding.
  struct Run {
    int64_t source;
    int position, count;
  };
  struct Tap {
    int index, position;
  };

  std::vector<Run> runs;
  std::vector<Tap> taps;  // those of the phase, in order
  int64_t size = 0;
  int step, sources;

  HaloAxis(const AxisMap& map, int phase, int tile);
};

class Halo {
 public:
  struct Tap {
    int index, offset;
  };

  // The sources of a tile.
  static Halo OfSources(const Pass& pass, Point phase);
  // Its destinations themselves, so that one routine can copy both.
  static Halo OfDestinations(const Pass& pass, Point phase);

  int64_t size() const { return axes_[0].size * axes_[1].size * axes_[2].size; }
  int offset(int z, int y, int x) const { return (z * axes_[1].size + y) * axes_[2].size + x; }
  const std::vector<Tap>& taps() const { return taps_; }
  // Pixels between neighbouring positions of a run.
  int step() const { return axes_[2].step; }

  // `count` positions that hold the pixels from `pixel` on. The others lie outside the image.
  struct Span {
    int position, count;
    int64_t pixel;
  };
  // For the tile whose first destination is `origin`, counted within its phase.
  void ListSpans(Point origin, std::vector<Span>& spans) const;

 private:
  Halo(const std::array<AxisMap, 3>& maps, Point phase, Point tile);

  std::array<HaloAxis, 3> axes_;
  std::vector<Tap> taps_;
};

// For each axis: the phases, and the most destinations that one has.
Point Phases(const Pass& pass);
Point PhaseShape(const Pass& pass);

// The tile whose halo is smallest for its size. Its width is a multiple of the lanes.
Point ChooseTile(const Pass& pass);

}  // namespace rrconv::cpu
