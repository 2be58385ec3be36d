// The tasks of the pixel method: depthwise convolution of images with few channels.
//
// With a channel multiplier, the arithmetic is that of a depthwise call on the output channels. The
// planes of x are repeated before it, and the sums of dx are added up after it.
#pragma once

#include <optional>

#include "cpu/kernels/epilogue.h"
#include "cpu/pixel/normalize.h"

namespace rrconv::cpu::RRCONV_ISA {

// Calls f(image, origin) for a share of the tiles of a set.
template <typename F>
void ForEachTile(const Pass& pass, int share, F f) {
  const Point shape = PhaseShape(pass);
  const Share tiles(pass.problem.images * pass.tiles, pass.ranges, share);
  for (int64_t index = tiles.begin; index < tiles.end; ++index) {
    int64_t rest = index;
    Point origin;
    for (int i = 2; i >= 0; --i) {
      origin[i] = DivMod(rest, CeilDiv(shape[i], pass.tile[i])) * pass.tile[i];
    }
    f(static_cast<int>(rest), origin);
  }
}

// Takes the sums of a tile through the epilogue and into the result.
template <typename T>
class TileWriter {
 public:
  TileWriter(const Pass& pass, int set) : pass_(pass), set_(set), join_(pass.channels()) {}

  void operator()(const StagedTile<Sum<T>>& tile, int image, const Vector<T>* sums) {
    const auto& destinations = tile.codes.destinations;
    const int channels = pass_.channels(), step = destinations.halo.step();
    const Block pixel = {0, channels, 0, 1};
    const Epilogue<T> epilogue(pass_, set_, image, 0);
    epilogue.RepeatBias(pass_.tile[2], bias_);
    for (const Halo::Span span : destinations.spans) {
      if (!tile.codes.any_live) {
        for (int i = 0; i < span.count; ++i) epilogue.Zero(pixel, span.pixel + int64_t{i} * step);
        continue;
      }
      const Vector<T>* row = sums + span.position / kLanes<T> * channels;
      if (channels > 1) {
        join_(row, CeilDiv(span.count, kLanes<T>), joined_.data());
        row = joined_.data();
      }
      epilogue.FinishRow(span.pixel, span.count, step, row, bias_.data());
      const bool keeps_zeros = epilogue.plain() && !pass_.scales_sums();
      if (tile.codes.uniform || !pass_.problem.has_pad_label || keeps_zeros) continue;
      for (int i = 0; i < span.count; ++i) {
        if (destinations.codes[0][span.position + i] != tile.codes.kDead) continue;
        epilogue.Zero(pixel, span.pixel + int64_t{i} * step);
      }
    }
  }

 private:
  const Pass& pass_;
  const int set_;
  const ChannelJoiner<T> join_;
  std::vector<Vector<T>> joined_ =
      std::vector<Vector<T>>(pass_.tile[2] / kLanes<T> * pass_.channels());
  std::vector<T> bias_;
};

// Copies the tile's halo of x, or of dy if the pass is transposed.
template <typename T>
void StageSources(const Pass& pass, int set, int image, const StagedTile<Sum<T>>& tile) {
  const auto& sources = tile.codes.sources;
  SplitChannels(Image<T>::Source(pass, set, image), sources.spans, sources.halo.step(),
                tile.values);
  const int multiplier = pass.transposed ? 1 : pass.problem.out_per_group;
  for (int c = tile.channels - 1; c > c / multiplier; --c) {
    std::copy_n(tile.values[c / multiplier], sources.halo.size(), tile.values[c]);
  }
}

// Replaces the sums with those of each run of `multiplier`.
template <typename V>
void AddRuns(std::vector<V>& sums, int multiplier) {
  for (size_t from = 0, to = 0; from < sums.size(); from += multiplier, ++to) {
    V total = sums[from];
    for (int i = 1; i < multiplier; ++i) total += sums[from + i];
    sums[to] = total;
  }
}

template <typename T>
void PixelGather(const Pass& pass, int64_t task) {
  using S = Sum<T>;
  const int share = DivMod(task, pass.ranges), set = task;
  const S* weights = static_cast<const S*>(pass.packed) + pass.packed_offset(set, 0, 0) * kLanes<T>;
  const int64_t row = pass.row_vectors() * kLanes<T>;
  TileWriter<T> write(pass, set);
  const Point phases = Phases(pass);
  for (int index = 0; index < phases[0] * phases[1] * phases[2]; ++index) {
    int64_t rest = index;
    Point phase;
    for (int i = 2; i >= 0; --i) phase[i] = DivMod(rest, phases[i]);
    StagedTile<S> tile(pass, phase);
    std::vector<Vector<T>> sums(tile.origins.size() * tile.channels);
    const auto& sources = tile.codes.sources;
    std::optional<TileScaler<T>> scale;
    std::optional<FactorPlanes<T>> factors;
    if (pass.scales_sums()) scale.emplace(pass, tile, weights, row);
    if (pass.transposed && pass.problem.given_factors()) factors.emplace(pass, sources.halo);
    ForEachTile(pass, share, [&](int image, Point origin) {
      tile.codes.MoveTo(set, image, origin);
      if (tile.codes.any_live) {
        StageSources<T>(pass, set, image, tile);
        if (factors) factors->ScaleCotangents(set, image, sources.spans, tile.values);
        GatherSums(tile, weights, row, sums.data());
        if (tile.channels > pass.channels()) AddRuns(sums, pass.problem.out_per_group);
      }
      if (scale) (*scale)(set, image, sums.data());
      write(tile, image, sums.data());
    });
  }
}

// Each lane keeps its own sums until the task ends.
template <typename T>
void PixelPartialSums(const Pass& pass, int64_t task) {
  using S = Sum<T>;
  const Problem& p = pass.problem;
  const int split = DivMod(task, pass.splits), set = task, channels = pass.channels();
  StagedTile<S> tile(pass, {});
  const auto& destinations = tile.codes.destinations;
  const Planes<Vector<T>> dy(channels, destinations.halo.size());
  const Planes<Vector<T>> quotients(p.has_quotients ? channels : 0, destinations.halo.size());
  const FactorPlanes<T> factors(pass, destinations.halo);
  std::vector<Vector<T>> sums(pass.rows * channels);
  ForEachTile(pass, split, [&](int image, Point origin) {
    tile.codes.MoveTo(set, image, origin);
    if (!tile.codes.any_live) return;
    const auto copy = [&](const void* array, BatchSteps steps, const Planes<Vector<T>>& planes) {
      SplitChannels(Image<T>::Output(pass, array, steps(set, image)), destinations.spans, 1,
                    planes);
    };
    copy(pass.buffers.dy, p.steps.dy, dy);
    if (factors.exist()) factors.ScaleCotangents(set, image, destinations.spans, dy);
    if (pass.buffers.dbias != nullptr) AddBiasSums(tile, dy, &sums[(pass.rows - 1) * channels]);
    if (pass.buffers.dkernel == nullptr) return;
    StageSources<T>(pass, set, image, tile);
    if (!p.has_quotients) return AddTapSums<false>(tile, dy, quotients, sums.data());
    copy(pass.buffers.quotients, p.steps.quotients, quotients);
    factors.ClearEmpty(quotients);
    AddTapSums<true>(tile, dy, quotients, sums.data());
  });

  Vector<T>* partials = static_cast<Vector<T>*>(pass.packed) + pass.packed_offset(set, split, 0);
  for (int64_t row = 0; row < pass.rows; ++row, partials += pass.row_vectors()) {
    std::fill_n(partials, pass.row_vectors(), Vector<T>{});
    for (int c = 0; c < channels; ++c) {
      S total = 0;
      for (int i = 0; i < kLanes<T>; ++i) total += sums[row * channels + c][i];
      partials[c / kLanes<T>][c % kLanes<T>] = total;
    }
  }
}

}  // namespace rrconv::cpu::RRCONV_ISA
