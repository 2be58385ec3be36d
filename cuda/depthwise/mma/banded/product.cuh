// One warp's product of a filter and a plane: the inner loop of the banded family.
#pragma once

#include "cuda/common/ptx/mma.cuh"
#include "cuda/depthwise/mma/banded/block.cuh"

namespace rrconv::banded {

// Ones in the low half if the top bit of byte `low_byte` is set, and likewise in the high half.
// Bytes 0 to 3 are those of `a`, and 4 to 7 those of `b`.
__device__ __forceinline__ uint32_t HalfMasks(uint32_t a, uint32_t b, int low_byte, int high_byte) {
  uint32_t masks;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(masks)
      : "r"(a), "r"(b), "r"(0x8888 + 0x11 * low_byte + 0x1100 * high_byte));
  return masks;
}

// The same for bits `bit` and `bit + 1` of a word.
__device__ __forceinline__ uint32_t PairMasks(uint32_t word, int bit) {
  return HalfMasks(word << 7 - bit % 8, word << 6 - bit % 8, bit / 8, 4 + bit / 8);
}

template <int kBands>
using Sums = float[kBands][kTileGroups][4];

// Calls `f(band, group, i)` for each of a lane's sums.
template <int kBands, typename F>
__device__ __forceinline__ void ForEachSum(F f) {
#pragma unroll
  for (int i = 0; i < kBands * kTileGroups * 4; ++i)
    f(i / 4 / kTileGroups, i / 4 % kTileGroups, i % 4);
}

// Where element i of a lane's sums [band][group] lies.
struct SumPosition {
  int row, column;

  __device__ __forceinline__ SumPosition(int bands, int band, int group, int i)
      : row(4 * bands * (threadIdx.x % 4) + SumRow(bands, band, i)),
        column(8 * group + threadIdx.x % 32 / 4) {}
};

// One channel's plane and filter, as a lane addresses them.
template <int kBands>
struct Operands {
  const Plan& plan;
  const uint32_t* filter;  // the plane ends here
  int origin;              // the lane's row of an `ldmatrix` at pair 0 and group 0

  __device__ __forceinline__ Operands(const Plan& plan, const Block& block, int tile, int channel)
      : plan(plan), filter(block.Filter(channel)) {
    const int lane = threadIdx.x % 32;
    origin = PlaneOrigin(plan, block.TileAt(tile).Source(plan)) +
             PlanePair(kBands, plan.plane_pitch, lane % 8 * kBands) + lane / 8 * 4;
    asm volatile("" : "+r"(origin));  // one register, and not its terms
  }
};

// Reads kGroups groups of eight pairs of a plane, with the pixels of other labels cleared, and one
// pair further down each time.
template <int kBands, int kGroups>
class PlaneReader {
 public:
  __device__ __forceinline__ PlaneReader(const Operands<kBands>& operands, const LabelRecord& label,
                                         const Job& job)
      : start_(__cvta_generic_to_shared(operands.filter - operands.plan.plane_words)),
        bytes_(4 * (operands.plan.plane_words - 16)),
        group_(job.group) {
    const int lane = threadIdx.x % 32, pitch = operands.plan.plane_pitch;
    offset_ = 4 * (operands.origin + PlanePair(kBands, pitch, job.first_step) + 8 * group_);
    step_ = 4 * (pitch + (kBands == 1 || job.first_step % 2 ? 4 : 0));
    masks_ = &label.src[job.first_step + lane / 4 * kBands][lane % 4];
  }

  __device__ __forceinline__ void Read(uint32_t (&words)[2 * kGroups]) {
    const uint32_t bits = *masks_ << group_;
    // What lies outside the kept part of the plane is masked, so any address in the same bank will
    // do.
    const uint32_t address = start_ + (offset_ < bytes_ ? offset_ : offset_ % 128);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i += 4) LoadMatricesAt<4>(words + i, address + 16 * i);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      words[i] &= HalfMasks(bits << i / 2, 0, i % 2 * 2, i % 2 * 2 + 1);
    masks_ += 4;
    offset_ += step_;
    if (kBands == 2) step_ ^= 16;  // the skew grows at every other pair
  }

 private:
  uint32_t start_, bytes_, offset_, step_;
  const uint32_t* masks_;
  int group_;
};

template <typename T, int kBands, int kShapeIndex>
__device__ __forceinline__ void RunJob(const Operands<kBands>& operands, const LabelRecord& label,
                                       const Job& job, Sums<kBands>& sums) {
  constexpr Shape kShape = ShapeOf(kShapeIndex);
  constexpr int kDiagonals = kShape.high - kShape.low + 1;
  using Sources = uint32_t[2 * kShape.groups];
  const int lane = threadIdx.x % 32;
  PlaneReader<kBands, kShape.groups> reader(operands, label, job);
  // The weight between a source column and a sum's column is the filter's at their difference.
  const uint32_t* filter = operands.filter + FilterPair(job.first_step) +
                           8 * (job.group + kShape.low) + lane % 4 - lane / 4;
  uint32_t previous[2 * kDiagonals];
#pragma unroll
  for (int i = 0; i < 2 * kDiagonals; ++i) previous[i] = filter[4 * i - kFilterPitch];

  // The last band's sources are new, and those of a band before it are the last step's.
  const auto step = [&](const Sources& old, Sources& fresh) {
    reader.Read(fresh);
#pragma unroll
    for (int d = 0; d < kDiagonals; ++d) {
      // The sums' odd rows see the filter one row later.
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        weights[2 * i] = filter[8 * d + 4 * i];
        weights[2 * i + 1] = __byte_perm(previous[2 * d + i], weights[2 * i], 0x5432);
        previous[2 * d + i] = weights[2 * i];
      }
#pragma unroll
      for (int i = 0; i < kBands * kShape.groups; ++i) {
        const int band = i / kShape.groups, v = i % kShape.groups, u = v - kShape.low - d;
        const uint32_t* sources = band == kBands - 1 ? fresh : old;
        if (kShape.Has(v, u)) Mma</*kOrdered=*/true>(T(), sums[band][u], weights, sources + 2 * v);
      }
    }
    filter += kFilterPitch;
  };
  Sources even, odd;
  if (kBands == 2) reader.Read(even);
  int steps = job.end_step - job.first_step;
#pragma unroll 1
  for (; steps >= 2; steps -= 2) {
    step(even, odd);
    step(odd, even);
  }
  if (steps) step(even, odd);
}

// A binary search for the job's shape among [kFirst, kEnd).
template <typename T, int kBands, int kFirst, int kEnd, typename... Args>
__device__ __forceinline__ void RunShape(int shape, Args&... args) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kFirst == kMiddle) {
    RunJob<T, kBands, kFirst>(args...);
  } else if (shape < kMiddle) {
    RunShape<T, kBands, kFirst, kMiddle>(shape, args...);
  } else {
    RunShape<T, kBands, kMiddle, kEnd>(shape, args...);
  }
}

// Adds one label's product to `sums`.
template <typename T, int kBands>
__device__ __forceinline__ void AddProduct(const Operands<kBands>& operands,
                                           const LabelRecord& label, Sums<kBands>& sums) {
#pragma unroll 1
  for (const Job* next = label.jobs; next->end_step != 0; ++next) {
    const Job job = *next;
    RunShape<T, kBands, 0, kShapes>(job.shape, operands, label, job, sums);
  }
}

}  // namespace rrconv::banded
