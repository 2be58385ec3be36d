// Takes cotangents back through a max pool and a ReLU while a kernel gradient loads them. What
// comes out, dz, also goes to global memory for the input gradient, and into the bias gradient.
//
// A thread finishes the units that it copied itself, so no barrier lies between the two steps.
#pragma once

#include "cuda/common/ptx/packed_math.cuh"
#include "cuda/grouped/gemm/grad_plan.h"
#include "cuda/grouped/gemm/transfer.cuh"

namespace rrconv::gemm {

template <typename T>
class GatedLoader {
 public:
  // Of the blocks that load the same cotangents, one `reports` dz and the bias gradient.
  __device__ __forceinline__ GatedLoader(const GradArgs& args, const ThreadUnit& mine, int set,
                                         bool reports)
      : args_(args), mine_(mine), set_(set), reports_(reports && mine.valid > 0) {}

  // `places` are the tile's cells, or without a pool its rows. `target` is where dz is to go.
  __device__ __forceinline__ void Start(const Place* places, int target) const {
    const Gate& gate = args_.gate;
    const GradPlan& plan = args_.plan;
    const Units& u = plan.dy;
    const bool pooled = args_.p.pooled();
    const int count = pooled ? plan.cells : plan.rows;
    const int64_t first = set_ * gate.set_size;
    const auto copy = [&](const void* values, int offset) {
      const char* source = reinterpret_cast<const char*>(static_cast<const T*>(values) + first);
      CopyUnits(u, mine_, Pinned(source + mine_.byte), places, count,
                offset + mine_.unit * kUnitBytes);
    };
    copy(gate.dy, pooled ? plan.shared.pooled_dy : target);
    if (gate.output != nullptr) copy(gate.output, plan.shared.output);
    if (!pooled) return;
    const uint8_t* winners = Pinned(args_.b.winners + first + mine_.byte / sizeof(T));
#pragma unroll 2
    for (int cell = mine_.first_slot; cell < count; cell += u.slots_at_once) {
      const Place place = places[cell];
      CopyAsync<kValues>(plan.shared.winners + place.offset + mine_.unit * kUnitBytes,
                         Advance(winners, place.pixel, u.pixel_bytes / sizeof(T)),
                         place.pixel >= 0 && mine_.valid > 0);
    }
  }

  // Once this thread's copies have arrived.
  __device__ __forceinline__ void Finish(const Place* rows, int target) {
    const GradPlan& plan = args_.plan;
    const Units& u = plan.dy;
    const int lane = mine_.unit * kUnitBytes;
    T* dz = Pinned(static_cast<T*>(args_.b.dz) + mine_.byte / sizeof(T) +
                   args_.g.dst.first_value(set_, 0) * args_.p.out_channels());
    const auto gated = [&](int buffer, int index) {
      const int offset = index * u.pitch + lane;
      Unit values = Unit::template Load<true>(Shared<T>(buffer + offset));
      if (args_.gate.output != nullptr) {
        const Unit output = Unit::template Load<true>(Shared<T>(plan.shared.output + offset));
#pragma unroll
        for (int i = 0; i < 4; ++i) values.words[i] &= GreaterMask(T(), output.words[i], 0);
      }
#pragma unroll
      for (int c = 0; c < kValues; ++c) sums_[c] += values[c];
      return values;
    };
    const auto store = [&](const Unit& values, const Place place) {
      values.Store(Shared<T>(target + place.offset + lane));
      values.StoreIf(reports_ && place.pixel >= 0, Advance(dz, place.pixel, u.pixel_bytes));
    };
    if (!args_.p.pooled()) {
#pragma unroll 2
      for (int row = mine_.first_slot; row < plan.rows; row += u.slots_at_once) {
        const Place place = rows[row];
        store(gated(target, row), place);
      }
      return;
    }
#pragma unroll 1
    for (int cell = mine_.first_slot; cell < plan.cells; cell += u.slots_at_once) {
      const Place* corner = rows + Shared<ChartEntry>(plan.shared.cell_chart)[cell].offset;
      const Winners winners = Winners::template Load<true>(
          Shared<uint8_t>(plan.shared.winners + cell * u.pitch + lane));
      const Unit values = gated(plan.shared.pooled_dy, cell);
#pragma unroll 4
      for (int i = 0; i < plan.cell_rows; ++i) {
        store(WhereWinning(values, winners, plan.cell_positions[i]), corner[plan.cell_offsets[i]]);
      }
    }
  }

  // Adds up the threads' sums through shared memory at `offset`. Holds barriers.
  __device__ __forceinline__ void ReportBias(int offset, float* partials) const {
    const Units& u = args_.plan.dy;
    float* shares = Shared<float>(offset) + threadIdx.x * kValues;
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kValues; ++c) shares[c] = sums_[c];
    __syncthreads();
    if (!reports_ || mine_.first_slot != 0) return;
    float totals[kValues] = {};
    for (int slot = 0; slot < u.slots_at_once; ++slot) {
#pragma unroll
      for (int c = 0; c < kValues; ++c) totals[c] += shares[slot * u.per_slot * kValues + c];
    }
#pragma unroll
    for (int c = 0; c < kValues; ++c) partials[mine_.byte / sizeof(T) + c] = totals[c];
  }

 private:
  static constexpr int kValues = kUnitBytes / sizeof(T);
  using Unit = Packed<T, kValues>;
  using Winners = Packed<uint8_t, kValues>;

  static __device__ __forceinline__ Unit WhereWinning(Unit values, const Winners& winners,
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
  const ThreadUnit mine_;
  const int set_;
  const bool reports_;
  float sums_[kValues] = {};
};

}  // namespace rrconv::gemm
