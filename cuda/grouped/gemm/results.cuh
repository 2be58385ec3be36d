// Turns a block's sums into finished values, laid out row by row in shared memory.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/grouped/gemm/divisors.cuh"
#include "cuda/grouped/gemm/gather_product.cuh"
#include "cuda/grouped/gemm/slice.cuh"

namespace rrconv::gemm {

// The bias of the calling thread's columns, which its sums start from unless they are scaled
// or integers.
template <int kAll>
struct ThreadBias {
  uint2 pairs[kAll] = {};

  __device__ __forceinline__ ThreadBias(const GatherArgs& args, const Slice& slice, bool wanted) {
    if (!args.p.has_bias || !wanted) return;
    const int64_t number = args.p.steps.bias(slice.set, 0) * args.plan.slices + slice.number;
    const uint2* mine =
        reinterpret_cast<const uint2*>(args.biases) + number * 4 * kAll + threadIdx.x % 4;
#pragma unroll
    for (int f = 0; f < kAll; ++f) pairs[f] = __ldg(mine + 4 * f);
  }

  template <typename T>
  __device__ __forceinline__ void Fill(Sums<T, kAll>& sums) const {
#pragma unroll
    for (int i = 0; i < 16 * kAll; ++i) {
      const uint32_t bits = i % 2 ? pairs[i / 16].y : pairs[i / 16].x;
      sums.values[i / 4 % 4][i / 16][i % 4] =
          reinterpret_cast<const typename Sums<T, kAll>::Sum&>(bits);
    }
  }
};

// Where the calling thread's two results in a row and fragment go.
template <typename T, int kAll>
__device__ __forceinline__ T* ResultPair(const GatherPlan& plan, int row, int fragment) {
  constexpr int kPitch = Pitch(8 * kAll * sizeof(T) / kVectorBytes);
  return Shared<T>(plan.shared.stages + row * kPitch) + SumColumn(fragment, 0);
}

// Copies the block's part of an operand that is shaped like the sums to where the results will go.
// The whole block must call this.
template <typename T>
__device__ __forceinline__ void StageOperand(const GatherArgs& args, const Slice& slice,
                                             const Operand& operand) {
  const GatherPlan& plan = args.plan;
  const BatchSteps steps = operand.steps;
  const Grid grid = Grid::Destination(plan.tiling, steps.per_image);
  PixelRef* rows = Shared<PixelRef>(plan.shared.slots);
  CoordLoader<2>(args.row_coords, kGatherRows).Find(rows, [&](const RelativeCoord& entry, int row) {
    return PixelRef{grid.Pixel(Shared<Patch>(plan.shared.patches)[entry.patch].dst, entry.at),
                    row * plan.dst.pitch};
  });
  __syncthreads();
  const T* values = static_cast<const T*>(operand.data) +
                    steps(slice.set, 0) * args.p.out_pixels() * args.p.out_channels();
  LoadVectors(plan.dst, slice.ThreadsVector(plan), values, rows, kGatherRows, plan.shared.stages);
  AwaitCopies();
  __syncthreads();
}

// The epilogue's view of a thread's sums: pair i is values[m][f][2 * h] and the next, in that
// order. Rows under the pad label are cleared afterwards, by `ZeroPadded`, so that other calls pay
// nothing.
template <typename T, int kAll, bool kWeighs>
struct RowOutputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr bool kAddsBias = kWeighs, kScales = !kWeighs, kDivides = kWeighs,
                        kOneAtATime = true, kReluLast = true;

  const GatherArgs& args;
  const Slice& slice;

  __device__ __forceinline__ T* Address(int i) const {
    return ResultPair<T, kAll>(args.plan, SumRow(i / 2 / kAll, i % 2), i / 2 % kAll);
  }

  template <typename F>
  __device__ __forceinline__ void ReadFactors(const Operand& operand, F f) const {
    const Problem& p = args.p;
    const int by_channel = p.factors == Factors::kByChannel;
    const int pitch = by_channel ? p.out_channels() : 1, columns = by_channel ? slice.channels : 0;
    const float* first = static_cast<const float*>(operand.data) +
                         operand.steps(slice.set, 0) * p.out_pixels() * pitch +
                         by_channel * slice.first_channel;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const int pixel = Shared<PixelRef>(args.plan.shared.rows)[SumRow(r / 2, r % 2)].pixel;
      // A branch, not a clamp: it keeps the rows' loads apart, which together would spill sums.
      if (pixel < 0) continue;
      const float* row = Advance(first, pixel, pitch * sizeof(float));
      const float common = __ldg(row);
#pragma unroll
      for (int c = 0; c < 2 * kAll; ++c) {
        const int column = SumColumn(c / 2, c % 2);
        f((r / 2 * kAll + c / 2) * 2 + r % 2, c % 2,
          column < columns ? __ldg(row + column) : common);
      }
    }
  }

  __device__ __forceinline__ void Divide(float (&sums)[8 * kAll][2]) const {
    DivideSums<kAll>(args, slice, sums);
  }

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
    const ThreadBias<kAll> bias(args, slice, true);
#pragma unroll
    for (int i = 0; i < 8 * kAll; ++i) {
      f(i, 0, __uint_as_float(bias.pairs[i / 2 % kAll].x));
      f(i, 1, __uint_as_float(bias.pairs[i / 2 % kAll].y));
    }
  }

  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& operand, F f) const {
    StageOperand<T>(args, slice, operand);
#pragma unroll
    for (int i = 0; i < 8 * kAll; ++i) {
      const Vector pair = Vector::template Load<true>(Address(i));
      f(i, 0, pair[0]);
      f(i, 1, pair[1]);
    }
  }

  __device__ __forceinline__ void Store(int i, const Vector& pair) const { pair.Store(Address(i)); }
};

// The same for the maxima of a thread's two pooling windows: pair i is fragment i / 2 of pooling
// window i % 2.
template <typename T, int kAll>
struct MaximumOutputs : BasicOutputs {
  using Vector = Packed<T, 2>;
  static constexpr bool kAddsBias = false, kAddsResidual = false, kOneAtATime = true,
                        kReluLast = true;

  const GatherPlan& plan;
  int first_pool_window;

  __device__ __forceinline__ void Store(int i, const Vector& pair) const {
    pair.Store(ResultPair<T, kAll>(plan, first_pool_window + 8 * (i % 2), i / 2));
  }
};

// Stages a row for each pooling window. Rounding and ReLU commute with the maximum, so they wait
// for it.
template <typename T, int kAll>
__device__ __forceinline__ void StageMaxima(const GatherArgs& args, const Sums<T, kAll>& sums) {
  const GatherPlan& plan = args.plan;
  const int first_pool_window = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  float maxima[2 * kAll][2];
#pragma unroll
  for (int i = 0; i < 4 * kAll; ++i) {
    const auto at = [&](int m) { return sums.values[m][i / 4][i % 4]; };
    maxima[i / 2][i % 2] = MaxOrNan(MaxOrNan(at(0), at(1)), MaxOrNan(at(2), at(3)));
  }
  const bool relu = args.p.activation == Activation::kRelu;
  const Epilogue epilogue = {relu ? Activation::kRelu : Activation::kNone};
  if (Finish(epilogue, MaximumOutputs<T, kAll>{{}, plan, first_pool_window}, maxima))
    ReportNan(args.b);
}

template <bool kDivides, typename T, int kAll>
__device__ __forceinline__ void StageResults(const GatherArgs& args, const Slice& slice,
                                             Sums<T, kAll>& sums) {
  auto& pairs = reinterpret_cast<float (&)[8 * kAll][2]>(sums.values);
  if (Finish(Epilogue::Of(args.p, args.b), RowOutputs<T, kAll, kDivides>{{}, args, slice}, pairs))
    ReportNan(args.b);
}

// Replaces the calling thread's results under the pad label.
template <typename T, int kAll>
__device__ __forceinline__ void ZeroPadded(const GatherPlan& plan, const uint32_t* bits) {
  const float zeros[2] = {};
#pragma unroll 1
  for (int r = 0; r < 8; ++r) {
    if (bits[SumRow(r / 2, r % 2)] & kLiveBit) continue;
#pragma unroll
    for (int f = 0; f < kAll; ++f) {
      Packed<T, 2>::Round(zeros).Store(ResultPair<T, kAll>(plan, SumRow(r / 2, r % 2), f));
    }
  }
}

template <int kAll>
__device__ __forceinline__ void StageQuantized(const GatherArgs& args, const Slice& slice,
                                               bool is_ordinary, const Sums<int8_t, kAll>& sums) {
  WithRequantizer(args.p.activation, is_ordinary, slice.OutScale(args), [&](auto requantize) {
#pragma unroll
    for (int f = 0; f < kAll; ++f) {
      ChannelScales channels[2];
      slice.ReadScales(args, SumColumn(f, 0), channels);
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const int* pair = sums.values[r / 2][f] + r % 2 * 2;
        *reinterpret_cast<uint16_t*>(ResultPair<int8_t, kAll>(args.plan, SumRow(r / 2, r % 2), f)) =
            PackInt8(requantize(channels[0], pair[0]), requantize(channels[1], pair[1]));
      }
    }
  });
}

}  // namespace rrconv::gemm
