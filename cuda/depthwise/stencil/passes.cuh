// The stencil family's arithmetic: a warp's passes over one halo.
#pragma once

#include "cuda/depthwise/stencil/track.cuh"

namespace rrconv::stencil {

// Rows of values in shared memory. A pitch of 0 repeats one row.
struct Rows {
  int offset, pitch;

  __device__ __forceinline__ const float* operator[](int row) const {
    return Shared<float>(offset + row * pitch);
  }
};

template <typename V, int N>
__device__ __forceinline__ void ReadQuads(const V* from, V (&to)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += kQuad) ReadQuad(from + i, to + i);
}

// Which parts of a track's halos and tiles lie in the image, as a lane sees them.
struct Borders {
  uint32_t rows, columns;  // a bit for each of the halo's rows, and of the columns that a run reads
  int own_rows, own_columns;  // of the tile, and of the lane's run
  bool halo_is_inside, tile_is_inside;

  __device__ __forceinline__ Borders(const Plan& plan, const Track& track, Shape shape) {
    rows = __ballot_sync(kAllLanes, Lane() >= plan.halo_rows || track.SourceRow(plan, Lane()) >= 0);
    const bool is_read = InRange(Lane() - shape.margin(), kRun + shape.width - 1);
    const auto of_run = [&](int first) {
      return __ballot_sync(kAllLanes, !is_read || track.SourceColumn(plan, first + Lane()) >= 0);
    };
    const uint32_t left = of_run(0), right = of_run(kRun);
    columns = Lane() < kTileRows ? left : right;
    halo_is_inside = (rows & left & right) == kAllLanes;
    own_rows = Min(plan.g.dst.height - track.y, kTileRows);
    own_columns = plan.g.dst.width - track.x - Lane() / kTileRows * kRun;
    tile_is_inside = own_rows == kTileRows && track.x + kTileColumns <= plan.g.dst.width;
  }
};

template <int kChannels, int kWidth>
class Passes {
 public:
  static constexpr Shape kShape = {kChannels, kWidth};
  static constexpr int kRunValues = kRun * kChannels, kRowTaps = kWidth * kChannels;
  static constexpr int kHaloColumns = kTileColumns + 2 * kShape.reach();
  static constexpr int kRowWeights = kShape.row_weights(), kMargin = kShape.margin();
  static constexpr int kLabelPitch = Pitch(kHaloColumns), kOwnLabelPitch = Pitch(kTileColumns);
  static constexpr int kPitch = Pitch(kHaloColumns * kChannels),
                       kOwnPitch = Pitch(kTileColumns * kChannels);

  // Whether any of a halo's labels is `label`, or with kDiffers another one.
  template <bool kDiffers>
  static __device__ __forceinline__ bool AnyLabel(const Plan& plan, int halo, int label) {
    constexpr int kRowQuads = kHaloColumns / kQuad, kAtOnce = 32 / kRowQuads;
    const int first = halo + plan.halo_labels + Lane() % kRowQuads * sizeof(Quad<int>);
    int found = 0;
#pragma unroll 4
    for (int top = 0; top < plan.halo_rows; top += kAtOnce) {
      const int row = Min(top + Min(Lane() / kRowQuads, kAtOnce - 1), plan.halo_rows - 1);
      int labels[kQuad];
      ReadQuad(Shared<int>(first + row * kLabelPitch), labels);
#pragma unroll
      for (const int seen : labels) found |= kDiffers ? seen ^ label : seen == label;
    }
    return __any_sync(kAllLanes, found != 0);
  }

  // `halo` and `own` are the offsets of the slots.
  __device__ __forceinline__ Passes(const Plan& plan, const Borders& borders, int halo, int own)
      : plan_(plan),
        borders_(borders),
        halo_(halo),
        labels_(halo + plan.halo_labels + run() * kRun * sizeof(int)),
        own_labels_(own + plan.own_labels + run() * kRun * sizeof(int)) {}

  // Until this is called, there is no work: a plane in the padding has no halo.
  __device__ __forceinline__ void LookAtLabels(bool halo_has_one_label) {
    const Plan& plan = plan_;
    const int label = *Shared<int>(halo_ + plan.halo_labels);
    int labels[kRun], differences = 0;
    ReadQuads(Shared<int>(own_labels_ + Lane() % kTileRows * kOwnLabelPitch), labels);
#pragma unroll
    for (const int seen : labels) differences |= seen ^ label;
    has_one_label_ = halo_has_one_label && __all_sync(kAllLanes, differences == 0);
    has_work_ = !(has_one_label_ && IsPad(plan.p, label));
    // The epilogue clears a forward pass's padding. Gradients give it a label that matches nothing.
    const bool may_have_padding = plan.p.has_pad_label && !has_one_label_;
    relabels_ = plan.sums_taps() && (may_have_padding || !borders_.tile_is_inside);
    while (relabels_ && AnyLabel<false>(plan, halo_, unused_ = NextCandidate(unused_))) {
    }
  }

  __device__ __forceinline__ bool has_one_label() const { return has_one_label_; }
  __device__ __forceinline__ bool has_work() const { return has_work_; }

  __device__ __forceinline__ Rows halo() const {
    return {halo_ + run() * kRunValues * int{sizeof(float)}, kPitch};
  }

  // Adds the products of the window's rows to the sums of the lane's run.
  template <bool kCompares>
  __device__ __forceinline__ void Gather(Rows source, Rows weights,
                                         float (&sums)[kRunValues]) const {
    const int y = Lane() % kTileRows;
    int own_labels[kRun];
    if (kCompares) ReadOwnLabels(y, own_labels);
#pragma unroll 1
    for (int tap = 0; tap < plan_.p.height.taps; ++tap) {
      float row[kRowWeights];
      ReadQuads(weights[tap], row);
      ForEachPair<kCompares>(source, y + tap, own_labels, [&](int own, int tap, float value) {
        sums[own] = fmaf(value, row[tap], sums[own]);
      });
    }
  }

  // Adds the products of the tile's rows to the sums of the lane's row of the window.
  template <bool kCompares>
  __device__ __forceinline__ void SumTaps(Rows own, float (&sums)[kRowTaps]) const {
    int group = Lane() % kTileRows;
    const int window_row = plan_.window_height.DivMod(group);
    const int rows = group < plan_.row_groups ? borders_.own_rows : 0;
#pragma unroll 1
    for (int y = group; y < rows; y += plan_.row_groups) {
      float run[kRunValues];
      int own_labels[kRun];
      ReadQuads(own[y], run);
      if (kCompares) ReadOwnLabels(y, own_labels);
      ForEachPair<kCompares>(halo(), y + window_row, own_labels, [&](int own, int tap, float value) {
        sums[tap] = fmaf(value, run[own], sums[tap]);
      });
    }
    __syncwarp();
  }

  // Which of a row's two runs the lane has.
  static __device__ __forceinline__ int run() { return Lane() / kTileRows; }

 private:
  __device__ __forceinline__ void ReadOwnLabels(int y, int (&labels)[kRun]) const {
    ReadQuads(Shared<int>(own_labels_ + y * kOwnLabelPitch), labels);
    if (!relabels_) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i >= borders_.own_columns || IsPad(plan_.p, labels[i])) labels[i] = unused_;
    }
  }

  // Calls `f(element of the run, element of the window's row, source value)` for the pairs that
  // count in a row of the halo. Going column by column keeps a value in the operand reuse cache.
  template <bool kCompares, typename F>
  __device__ __forceinline__ void ForEachPair(Rows source, int y, const int (&own_labels)[kRun],
                                              F f) const {
    const uint32_t columns = borders_.rows >> y & 1 ? borders_.columns : 0;
    const float* source_row = source[y];
    const int* label_row = Shared<int>(labels_ + y * kLabelPitch);
#pragma unroll
    for (int quad = 0; quad < kHaloColumns - kRun; quad += kQuad) {
      float values[kQuad * kChannels];
      int labels[kQuad];
      ReadQuads(source_row + quad * kChannels, values);
      if (kCompares) ReadQuads(label_row + quad, labels);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const bool exists = kCompares && TestBit(columns, quad + i);
#pragma unroll
        for (int pixel = 0; pixel < kRun; ++pixel) {
          const int tap = quad + i - kMargin - pixel;
          if (!InRange(tap, kWidth)) continue;
          if (!kCompares || (exists & (labels[i] == own_labels[pixel]))) {
#pragma unroll
            for (int c = 0; c < kChannels; ++c)
              f(pixel * kChannels + c, tap * kChannels + c, values[i * kChannels + c]);
          }
        }
      }
    }
  }

  const Plan& plan_;
  const Borders& borders_;
  const int halo_, labels_, own_labels_;
  bool has_one_label_ = false, has_work_ = false, relabels_ = false;
  int unused_ = 0;
};

}  // namespace rrconv::stencil
