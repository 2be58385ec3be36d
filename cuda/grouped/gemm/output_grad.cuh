// Takes cotangents back through a max pool and a ReLU while a kernel gradient loads them. What
// comes out, dz, also goes to global memory for the input gradient, and into the bias gradient.
//
// A thread finishes the vectors that it copied itself, so no barrier lies between the two steps.
#pragma once

#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/grouped/gemm/grad_plan.h"
#include "cuda/grouped/gemm/transfer.cuh"

namespace rrconv::gemm {

template <typename T>
class OutputGradLoader {
 public:
  // Of the blocks that load the same cotangents, one `reports` dz and the bias gradient.
  __device__ __forceinline__ OutputGradLoader(const GradArgs& args, const ThreadVector& mine,
                                              int set, bool reports)
      : args_(args), mine_(mine), set_(set), reports_(reports && mine.valid > 0) {}

  // `refs` are the tile's pooling windows, or without a pool its rows. `target` is where dz is to
  // go.
  __device__ __forceinline__ void Start(const PixelRef* refs, int target) const {
    const OutputGrad& output_grad = args_.output_grad;
    const GradPlan& plan = args_.plan;
    const VectorLayout& layout = plan.dy;
    const bool pooled = args_.p.pooled();
    const int count = pooled ? plan.pool_windows : plan.rows;
    const int64_t first = set_ * output_grad.set_size;
    const auto copy = [&](const void* values, int offset) {
      const char* source = reinterpret_cast<const char*>(static_cast<const T*>(values) + first);
      CopyVectors(layout, mine_, KeepInRegisters(source + mine_.byte), refs, count,
                  offset + mine_.vector * kVectorBytes);
    };
    copy(output_grad.dy, pooled ? plan.shared.pooled_dy : target);
    if (output_grad.output != nullptr) copy(output_grad.output, plan.shared.output);
    if (!pooled) return;
    const uint8_t* winners = KeepInRegisters(args_.b.winners + first + mine_.byte / sizeof(T));
#pragma unroll 2
    for (int pool_window = mine_.first_slot; pool_window < count;
         pool_window += layout.slots_at_once) {
      const PixelRef ref = refs[pool_window];
      CopyAsync<kValues>(plan.shared.winners + ref.offset + mine_.vector * kVectorBytes,
                         Advance(winners, ref.pixel, layout.pixel_bytes / sizeof(T)),
                         ref.pixel >= 0 && mine_.valid > 0);
    }
  }

  // Once this thread's copies have arrived.
  __device__ __forceinline__ void Finish(const PixelRef* rows, int target) {
    const GradPlan& plan = args_.plan;
    const VectorLayout& layout = plan.dy;
    const int lane = mine_.vector * kVectorBytes;
    T* dz = KeepInRegisters(static_cast<T*>(args_.b.dz) + mine_.byte / sizeof(T) +
                            args_.g.dst.first_value(set_, 0) * args_.p.out_channels());
    const auto load_dz = [&](int buffer, int index) {
      const int offset = index * layout.pitch + lane;
      Vector values = Vector::template Load<true>(Shared<T>(buffer + offset));
      if (args_.output_grad.output != nullptr) {
        const Vector output = Vector::template Load<true>(Shared<T>(plan.shared.output + offset));
#pragma unroll
        for (int i = 0; i < 4; ++i) values.words[i] &= GreaterMask(T(), output.words[i], 0);
      }
#pragma unroll
      for (int c = 0; c < kValues; ++c) sums_[c] += values[c];
      return values;
    };
    const auto store = [&](const Vector& values, const PixelRef ref) {
      values.Store(Shared<T>(target + ref.offset + lane));
      values.StoreIf(reports_ && ref.pixel >= 0, Advance(dz, ref.pixel, layout.pixel_bytes));
    };
    if (!args_.p.pooled()) {
#pragma unroll 2
      for (int row = mine_.first_slot; row < plan.rows; row += layout.slots_at_once) {
        const PixelRef ref = rows[row];
        store(load_dz(target, row), ref);
      }
      return;
    }
#pragma unroll 1
    for (int pool_window = mine_.first_slot; pool_window < plan.pool_windows;
         pool_window += layout.slots_at_once) {
      const PixelRef* corner =
          rows + Shared<RelativeCoord>(plan.shared.pool_window_coords)[pool_window].offset;
      const Winners winners = Winners::template Load<true>(
          Shared<uint8_t>(plan.shared.winners + pool_window * layout.pitch + lane));
      const Vector values = load_dz(plan.shared.pooled_dy, pool_window);
#pragma unroll 4
      for (int i = 0; i < plan.pool_window_rows; ++i) {
        store(WhereWinning(values, winners, plan.pool_window_positions[i]),
              corner[plan.pool_window_offsets[i]]);
      }
    }
  }

  // Adds up the threads' sums through shared memory at `offset`. The whole block must call this.
  __device__ __forceinline__ void ReportBias(int offset, float* partials) const {
    const VectorLayout& layout = args_.plan.dy;
    float* shares = Shared<float>(offset) + threadIdx.x * kValues;
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kValues; ++c) shares[c] = sums_[c];
    __syncthreads();
    if (!reports_ || mine_.first_slot != 0) return;
    float totals[kValues] = {};
    for (int slot = 0; slot < layout.slots_at_once; ++slot) {
#pragma unroll
      for (int c = 0; c < kValues; ++c) totals[c] += shares[slot * layout.per_slot * kValues + c];
    }
#pragma unroll
    for (int c = 0; c < kValues; ++c) partials[mine_.byte / sizeof(T) + c] = totals[c];
  }

 private:
  static constexpr int kValues = kVectorBytes / sizeof(T);
  using Vector = Packed<T, kValues>;
  using Winners = Packed<uint8_t, kValues>;

  static __device__ __forceinline__ Vector WhereWinning(Vector values, const Winners& winners,
                                                        int position) {
    constexpr int kWords = sizeof(T);  // of values, for a word of winners
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Positions are below 128, so only a byte that matches leaves its top bit set.
      const uint32_t matches = 0x80808080u - (winners.words[i / kWords] ^ position * 0x01010101u);
      const int selector = kWords == 2 ? 0x9988 + i % 2 * 0x2222 : 0x8888 + i * 0x1111;
      values.words[i] &= SpreadSigns(matches, selector);
    }
    return values;
  }

  const GradArgs& args_;
  const ThreadVector mine_;
  const int set_;
  const bool reports_;
  float sums_[kValues] = {};
};

}  // namespace rrconv::gemm
