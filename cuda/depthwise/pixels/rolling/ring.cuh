// Where a track lies, and how its rows get to the ring in shared memory.
#pragma once

#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/depthwise/pixels/elementwise.cuh"
#include "cuda/depthwise/pixels/rolling/rolling.h"

namespace rrconv::rolling {

template <typename V>
__device__ __forceinline__ V* At(uint32_t shared_address) {
  return static_cast<V*>(__cvta_shared_to_generic(shared_address));
}

// A lane's place in its warp. An idle lane repeats the last quad, and writes nothing.
struct Lane {
  int quad, plane;
  bool active;

  __device__ __forceinline__ explicit Lane(const Plan& plan) : quad(threadIdx.x) {
    plane = plan.channels.DivMod(quad);
    active = quad < plan.quads;
    quad = Min(quad, plan.quads - 1);
  }
};

struct Track {
  int set, image, z, y, x, rows;
  int first_pixel;

  __device__ __forceinline__ Track(const Plan& plan, int set, int index) : set(set) {
    const Side& dst = plan.g.dst;
    x = plan.strips.DivMod(index) * plan.quads * kQuad;
    z = plan.depth.DivMod(index);
    y = plan.bands.DivMod(index) * plan.band_rows;
    image = index;
    rows = Min(dst.height - y, plan.band_rows);
    first_pixel = (unsigned(z) * dst.height + y) * dst.width + x;
  }

  // A bit for each of the strip's columns `first + i * step` that lies in the image.
  __device__ __forceinline__ uint32_t Inside(const Plan& plan, int first, int step) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      bits |= uint32_t{x + first + i * step < plan.g.dst.width} << i;
    }
    return bits;
  }
  __device__ __forceinline__ int SourceColumn(const Plan& plan, int column) const {
    const Axis& axis = plan.p.width;
    return Unpadded(axis.mode, FirstSource(plan.g, axis, x) + column, plan.g.src.width);
  }
  __device__ __forceinline__ int SourceRow(const Plan& plan, int step) const {
    const Axis& axis = plan.p.height;
    return Unpadded(axis.mode, FirstSource(plan.g, axis, y) + step, plan.g.src.height);
  }
  __device__ __forceinline__ int SourcePlane(const Plan& plan, int tap) const {
    const Axis& axis = plan.p.depth;
    return Unpadded(axis.mode, FirstSource(plan.g, axis, z) + tap, plan.g.src.depth);
  }
};

// A lane takes whole rows of taps.
template <Mode kMode, typename A, int kDepth, int kSide>
__device__ __forceinline__ void LoadWeights(const Plan& plan, const Lane& lane, int set) {
  constexpr Window kWindow = {kDepth, kSide};
  const Problem& p = plan.p;
  const int64_t first = p.steps.kernel(set, 0) * kWindow.taps() * p.groups + lane.plane;
#pragma unroll 1
  for (int row = lane.quad; row < kDepth * kSide; row += plan.quads) {
    A* weights =
        Shared<A>(plan.weights) + (lane.plane * kDepth + row / kSide) * kWindow.plane_weights();
    A row_sum = 0;
#pragma unroll
    for (int k = 0; k < kSide; ++k) {
      const int tap = plan.g.transposed ? kWindow.taps() - 1 - (row * kSide + k) : row * kSide + k;
      const A weight = LoadValue<A>(p, plan.b.kernel, first + tap * p.groups);
      weights[row % kSide * kSide + k] = weight;
      if constexpr (kMode == Mode::kNormalizedGather) {
        row_sum += weights[plan.terms + row % kSide * kSide + k] = DivisorTerm(p, weight);
      }
    }
    if constexpr (kMode == Mode::kNormalizedGather) weights[2 * plan.terms + row % kSide] = row_sum;
  }
}

// Copies rows as they lie in memory, 32 elements or quads at a time, and sorts them into lines.
// What lies in the padding or past the edge is not written, and nothing may use it.
template <Mode kMode, typename A, typename L, int kDepth, int kSide>
class RowLoader {
 public:
  __device__ __forceinline__ RowLoader(const Plan& plan, const Track& track)
      : plan_(plan), track_(track) {
    const Problem& p = plan.p;
    const Side &src = plan.g.src, &dst = plan.g.dst;
    const int width = plan.copies_quads ? kQuad : 1, lane = threadIdx.x * width;
    const int skipped = plan.copies_quads ? 0 : kMargin, strip = plan.quads * kQuad;
    const int left = FirstSource(plan.g, p.width, track.x) + skipped - kMargin;
    const int end = strip + kSide - 1 + kMargin - skipped;
    const auto find = [&](const void* data, int64_t pixel, int channels, int bytes) {
      return KeepInRegisters(static_cast<const char*>(data) + (pixel * channels + lane) * bytes);
    };
    const int set = track.set, image = track.image, bytes = ValueBytes<A>(p);
    values_ = find(src.values, src.first_value(set, image) + left, p.groups, bytes);
    labels_ = find(src.labels, src.first_label(set, image) + left, 1, sizeof(L));
    own_labels_ = find(dst.labels, dst.first_label(set, image) + track.first_pixel, 1, sizeof(L));
    if constexpr (SumsTaps(kMode)) {
      own_values_ =
          find(dst.values, dst.first_value(set, image) + track.first_pixel, p.groups, bytes);
    }
    if constexpr (kMode >= Mode::kBackward) {
      factors_ = find(plan.b.factors, p.steps.factors(set, image) * src.pixels() + left,
                      FactorChannels(), sizeof(A));
    }
    if constexpr (kMode == Mode::kQuotientBackward) {
      quotients_ = find(plan.b.quotients, p.steps.quotients(set, image) * src.pixels() + left,
                        p.groups, bytes);
    }

#pragma unroll
    for (int j = 0; j < kCopies; ++j) {
      const int pixel = lane + 32 * width * j;
      int column = pixel;
      const int plane = plan.channels.DivMod(column);
      places_[j] = plane * plan.line_bytes + column * sizeof(A);
      const auto in_source = [&](int i) { return i < end && InRange(left + i, src.width); };
      const auto in_own = [&](int i) { return i < strip && track.x + i < dst.width; };
      wanted_ |= (in_source(column) << kValues | in_source(pixel) << kPixels |
                  in_own(column) << kOwnValues | in_own(pixel) << kOwnPixels)
                 << j;
    }
    const int z = track.SourcePlane(plan, kDepth == 1 ? 0 : Min(threadIdx.x, kDepth - 1));
    plane_row_ = z < 0 ? -1 : z * src.height;
    has_copies_ = p.width.mode != Padding::kZeros && (left < 0 || left + end > src.width);
  }

  // Starts to fill the stage at the shared address with the rows of a step. Returns a bit for each
  // depth that has a source row.
  __device__ __forceinline__ uint32_t Start(int step, uint32_t stage) const {
    return plan_.copies_quads ? Start<true>(step, stage) : Start<false>(step, stage);
  }

 private:
  static constexpr int kMargin = Window{kDepth, kSide}.margin();
  static constexpr int kCopies = kQuad + CeilDiv((kSide - 1) * kMostChannels, 32);
  // Where `wanted_` has the bits for the copies of each kind of row.
  static constexpr int kValues = 0, kPixels = 8, kOwnValues = 16, kOwnPixels = 24;

  __device__ __forceinline__ int FactorChannels() const {
    return plan_.p.factors == Factors::kByChannel ? plan_.p.groups : 1;
  }

  template <bool kQuads>
  __device__ __forceinline__ uint32_t Start(int step, uint32_t stage) const {
    const Problem& p = plan_.p;
    const int pixel_bytes = p.groups * ValueBytes<A>(p);
    if (step < track_.rows) {
      const int pixel = step * plan_.g.dst.width;
      if (p.labelled()) Copy<kQuads, L, kOwnPixels>(Advance(own_labels_, pixel, sizeof(L)), stage);
      if constexpr (SumsTaps(kMode)) {
        CopyValues<kQuads, kOwnValues>(Advance(own_values_, pixel, pixel_bytes),
                                       stage + plan_.own_values);
      }
    }
    const int y = track_.SourceRow(plan_, step);
    if (y < 0 || step >= track_.rows + kSide - 1) return 0;
    uint32_t row = stage + plan_.first_row;
#pragma unroll 1
    for (int tap = 0; tap < kDepth; ++tap, row += plan_.row_bytes) {
      const int plane_row = kDepth == 1 ? plane_row_ : __shfl_sync(kAllLanes, plane_row_, tap);
      if (plane_row < 0) continue;
      const int pixel = (plane_row + y) * plan_.g.src.width;
      constexpr int kSkipped = kQuads ? 0 : kMargin;
      const uint32_t values = row + kSkipped * sizeof(A);
      if (p.labelled()) {
        Copy<kQuads, L, kPixels>(Advance(labels_, pixel, sizeof(L)),
                                 row + plan_.labels + kSkipped * sizeof(L));
      }
      if (kMode >= Mode::kBackward && p.given_factors()) {
        const char* from = Advance(factors_, pixel, FactorChannels() * sizeof(A));
        if (kQuads || p.factors == Factors::kByChannel) {
          Copy<kQuads, A, kValues>(from, values + plan_.factors);
        } else {
          Copy<kQuads, A, kPixels>(from, values + plan_.factors);
        }
      }
      CopyValues<kQuads, kValues>(Advance(values_, pixel, pixel_bytes), values);
      if constexpr (kMode == Mode::kQuotientBackward) {
        CopyValues<kQuads, kValues>(Advance(quotients_, pixel, pixel_bytes),
                                    values + plan_.quotients);
      }
      if (!kQuads && has_copies_) CopyPadding(pixel, row);
    }
    return kDepth == 1 ? plane_row_ >= 0
                       : __ballot_sync(kAllLanes, plane_row_ >= 0) & (1 << kDepth) - 1;
  }

  template <int kKind>
  static constexpr int kCount = kKind >= kOwnValues ? kQuad
                                : kKind == kPixels  ? kQuad + 1
                                                    : kCopies;

  template <bool kQuads, typename V, int kKind>
  __device__ __forceinline__ void Copy(const char* from, uint32_t to) const {
    constexpr int kBytes = kQuads ? kQuad * sizeof(V) : sizeof(V), kPiece = Min(kBytes, 16);
    constexpr bool kSorts = !kQuads && (kKind == kValues || kKind == kOwnValues);
#pragma unroll
    for (int j = 0; j < (kQuads ? CeilDiv(kCount<kKind>, kQuad) : kCount<kKind>); ++j) {
      const uint32_t place = to + (kSorts ? places_[j] : (lane_ + 32 * j) * kBytes);
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += kPiece) {
        if (TestBit(wanted_, kKind + j))
          CopyAsyncTo<kPiece>(place + byte, from + 32 * j * kBytes + byte);
      }
    }
  }

  // Half values are too short for an asynchronous copy.
  template <bool kQuads, int kKind>
  __device__ __forceinline__ void CopyValues(const char* from, uint32_t to) const {
    if constexpr (!kQuads && sizeof(A) == 4) {
      if (HasHalves<A>(plan_.p)) {
        const Side& side = kKind == kValues ? plan_.g.src : plan_.g.dst;
        // The lanes spread over a later row, so that its loads will find it in the cache.
        Prefetch(Advance(from + 10 * lane_, 2 * side.width, 2 * plan_.p.groups));
        uint16_t bits[kCount<kKind>];
#pragma unroll
        for (int j = 0; j < kCount<kKind>; ++j) {
          bits[j] = TestBit(wanted_, kKind + j)
                        ? __ldg(reinterpret_cast<const uint16_t*>(from) + 32 * j)
                        : 0;
        }
#pragma unroll
        for (int j = 0; j < kCount<kKind>; ++j) {
          const float value = WidenHalf(plan_.p.type, bits[j]);
          if (TestBit(wanted_, kKind + j)) *At<float>(to + places_[j]) = value;
        }
        return;
      }
    }
    Copy<kQuads, A, kKind>(from, to);
  }

  // Adds the copies that the padding holds, for the strips at the image's sides. `pixel` is the
  // first of the source row.
  __device__ __forceinline__ void CopyPadding(int pixel, uint32_t row) const {
    const Problem& p = plan_.p;
    const int left = FirstSource(plan_.g, p.width, track_.x),
              strip = plan_.quads * kQuad + kSide - 1;
    const int before = Min(Max(-left, 0), strip),
              inside = Max(Min(plan_.g.src.width - left, strip) - before, 0);
#pragma unroll 1
    for (int i = threadIdx.x; i < (strip - inside) * p.groups; i += 32) {
      int column = i;
      const int plane = plan_.channels.DivMod(column);
      if (column >= before) column += inside;
      const int x = track_.SourceColumn(plan_, column);
      if (x < 0) continue;
      // The pointers already count the strip's first column and the lane.
      const int64_t apart = pixel + x - left;
      const int64_t element = apart * p.groups + plane - int(threadIdx.x),
                    own = apart - int(threadIdx.x);
      const uint32_t place = row + (kMargin + column) * sizeof(A),
                     sorted = place + plane * plan_.line_bytes;
      *At<A>(sorted) = LoadValue<A>(p, values_, element);
      if (kMode == Mode::kQuotientBackward)
        *At<A>(sorted + plan_.quotients) = LoadValue<A>(p, quotients_, element);
      if (kMode >= Mode::kBackward && p.given_factors() && plane < FactorChannels()) {
        *At<A>(sorted + plan_.factors) =
            reinterpret_cast<const A*>(factors_)[FactorChannels() > 1 ? element : own];
      }
      if (p.labelled() && plane == 0) {
        *At<L>(row + plan_.labels + (kMargin + column) * sizeof(L)) =
            reinterpret_cast<const L*>(labels_)[own];
      }
    }
  }

  const Plan& plan_;
  const Track& track_;
  const int lane_ = __shfl_sync(kAllLanes, threadIdx.x, threadIdx.x);  // stays in a register
  const char *values_, *labels_, *factors_, *quotients_, *own_values_, *own_labels_;
  int places_[kCopies];  // of the lane's values, within a row of lines
  uint32_t wanted_ = 0;
  int plane_row_;  // the first row of the plane for the lane's depth tap, or -1
  bool has_copies_;
};

}  // namespace rrconv::rolling
