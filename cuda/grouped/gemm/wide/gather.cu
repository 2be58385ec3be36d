// The forward pass and the input gradient. The first warpgroup copies boxes. In the second, one
// warp copies the weights, so that they never wait for a box, and three write the zeros of idle
// tiles. The consumers join those three at the end.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/split.cuh"
#include "cuda/grouped/gemm/wide/gather_producers.cuh"
#include "cuda/grouped/gemm/wide/gather_sums.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (2 + kConsumers) * kThreads;

// A warp waits at a product until the tensor cores take it. So each step of a tap has its own
// registers for the left operand, which is loaded `kAhead` steps before, from one stage into the
// next too.
template <typename T, int kColumns, bool kSplits>
__device__ __forceinline__ void Multiply(const GatherArgs& args, const GatherLayout& layout) {
  using Sums = GatherSums<T, kColumns>;
  constexpr int kM = Sums::kM, kSteps = kPlaneSteps, kAhead = 2;
  const GatherPlan& plan = args.plan;
  const int lane = threadIdx.x % 32;
  const uint32_t zeros = PinnedAddress(0);
  Pipeline boxes(layout.boxes), weights(layout.weights);
  const auto entry = [&](int row) { return Shared<RowEntry>(boxes.buffer() + layout.rows)[row]; };
  const auto header = [&] { return Shared<StageHeader>(boxes.buffer() + layout.header); };

  uint32_t word;  // it loses each tap as that tap's turn comes
  int steps;
  uint32_t bits[kM], slots[kM], at[kM], a[kSteps][kM][4];
  const auto read_stage = [&] {
    boxes.AwaitFull();
    word = header()->word, steps = header()->steps;
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      const int row = Sums::WarpRow(m) + lane % 16;
      bits[m] = entry(row).bits;
      slots[m] = boxes.address() + Shared<int>(layout.offsets)[row] + lane / 16 * kVectorBytes;
    }
  };
  // After an item's last tap this finds any other.
  const auto find_tap = [&] {
    const int tap = __ffs(word | kLastStage >> 1) - 1;
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      at[m] = SwizzledOrZeros(slots[m] + plan.tiling.tap_offsets[tap], bits[m] >> tap & 1, zeros);
    }
  };
  const auto load = [&](int step) {
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      LoadOperand<T>(a[step][m], (at[m] ^ 2 * step * kVectorBytes) - SharedAddress(0));
    }
  };

  bool has_nan = false;
  // The votes tell the compiler that all lanes go the same way.
#pragma unroll 1
  while (read_stage(), __any_sync(kAllLanes, word != 0)) {
    find_tap();
#pragma unroll
    for (int step = 0; step < kAhead; ++step) load(step);
    const bool is_ordinary =
        std::is_same_v<T, int8_t> && header()->slice(plan).HasOrdinaryScales(args);
    Sums sums = {};
    FenceAccumulators(sums.values);
    bool is_first = true, is_last = false;
    const auto multiply_stage = [&](auto used_steps) {
      constexpr int kUsed = used_steps.value;
      is_last = __any_sync(kAllLanes, word & kLastStage);
#pragma unroll 1
      for (bool ends_stage = false; !ends_stage; is_first = false, weights.Next()) {
        weights.AwaitFull();
        word &= word - 1;
        ends_stage = __all_sync(kAllLanes, (word & ~kLastStage) == 0);
        const uint64_t b = KMajorDescriptor(weights.buffer(), kColumns);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step + kAhead == kSteps) find_tap();
          if (const int next = (step + kAhead) % kSteps; next < kUsed) {
            step > kUsed ? WgmmaWait<0>() : WgmmaWait<kSteps - 1 - kAhead>();
            load(next);
          }
          if (step < kUsed) {
            WgmmaFence();
#pragma unroll
            for (int m = 0; m < kM; ++m) {
              Wgmma<T, false>(sums.values[m], a[step][m], MovedOn(b, 2 * step * kColumns));
            }
            WgmmaCommit();
          }
          if (step == 0 && ends_stage && !is_last) boxes.Next(), read_stage();
          // The previous tap's weights are free once a wait has covered its products.
          if (step == kAhead) weights.ReleasePreviousByWarp(!is_first);
        }
      }
      boxes.ReleasePrevious(!is_last);
    };
    while (!is_last) {
      if (__any_sync(kAllLanes, steps < kSteps)) {
        multiply_stage(std::integral_constant<int, kSteps / 2>{});
      } else {
        multiply_stage(std::integral_constant<int, kSteps>{});
      }
    }
    const Slice slice = header()->slice(plan);
    const bool is_share = kSplits && __any_sync(kAllLanes, header()->is_share);
    int pixels[Sums::kRows];
    uint32_t live = 0;
#pragma unroll
    for (int r = 0; r < Sums::kRows; ++r) {
      const RowEntry row = entry(Sums::Row(r));
      pixels[r] = row.pixel;
      live |= uint32_t{(row.bits & kLiveBit) != 0} << r;
    }
    boxes.Next(), boxes.ReleasePrevious();
    WgmmaWait<0>();
    FenceAccumulators(sums.values);
    weights.ReleasePreviousByWarp();
    if (is_share) {
      const Share& share = *Shared<Share>(layout.share);
      constexpr int kTeams = kConsumers * kWarps;
      const int piece = share.piece * kTeams + threadIdx.x / 32 % kTeams;
      if (!JoinSplits<32>(args, piece, share.number, share.splits, sums.values)) continue;
    }
    if constexpr (std::is_same_v<T, int8_t>) {
      sums.StoreQuantized(args, slice, pixels, is_ordinary);
    } else {
      has_nan |= sums.Store(args, slice, pixels, live);
    }
  }
  if (has_nan) ReportNan(args.b);
}

// The code for splits takes registers and about 3% of the time, so it has kernels of its own.
template <typename T, int kColumns, bool kSplits>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    GatherKernel(const __grid_constant__ GatherArgs args,
                 const __grid_constant__ GatherLayouts layouts, const __grid_constant__ Boxes boxes,
                 const __grid_constant__ TensorMap source) {
  if constexpr (kHasWgmma) {
    if (threadIdx.x == kThreads) PrefetchTensorMap(&source.map);
    const bool listed = __shfl_sync(kAllLanes, ListsRows(args.masks, args.plan.tiling), 0);
    const GatherLayout& layout = layouts.of[listed];
    if (threadIdx.x < kThreads) ClearZeros();
    if (const int row = threadIdx.x; row < kGatherRows) {
      Shared<int>(layout.offsets)[row] = listed ? row * kSlotBytes : args.row_coords[row].offset;
    }
    if (threadIdx.x == 0) {
      *Shared<int>(layout.cleared) = 0;
      Pipeline::Start(layout.boxes, {listed ? Pipeline::kAfterCopies : kThreads});
      Pipeline::Start(layout.weights, {1, kConsumers * kWarps});
    }
    if (kSplits && threadIdx.x == kGatherRows) *Shared<Share>(layout.share) = Share(args);
    __syncthreads();
    const int warpgroup = Warpgroup();
    // With the producers' code after the consumers' long epilogue, calls take up to a fifth longer
    // on an H100. The compiler chooses the order, so after a change look at the machine code.
    if (warpgroup == 0) {
      ReleaseRegistersAbove<80>();
      BoxLoader(args, layout, boxes, source).Run<kSplits>();
    } else if (warpgroup == 1) {
      ReleaseRegistersAbove<32>();
      if (threadIdx.x < kThreads + 32) {
        LoadWeights<kSplits>(args, layout, boxes);
      } else {
        ClearIdleTiles<T, kColumns>(args, layout);
      }
    } else {
      ClaimRegistersUpTo<200>();
      Multiply<T, kColumns, kSplits>(args, layout);
      ClearIdleTiles<T, kColumns>(args, layout);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGather(const GatherArgs& args, const WideGather& plan, cudaStream_t stream) {
  const GatherLayouts& layouts = plan.layouts;
  TensorMap source;
  RR_RETURN_IF_ERROR(
      MapSource(args.p, args.g.src, plan.src.pixel_bytes, plan.tiling, plan.boxes, source));
  const auto launch = [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = plan.splits > 1              ? GatherKernel<T, kSplitColumns, true>
                        : plan.shape.columns() == 64 ? GatherKernel<T, 64, false>
                                                     : GatherKernel<T, 128, false>;
    return Enqueue(kernel, plan.blocks, kBlockThreads, Max(layouts.of[0].size, layouts.of[1].size),
                   stream, args, layouts, plan.boxes, source);
  };
  return args.p.type == ValueType::kI8 ? launch(int8_t{}) : WithTunedType(args.p.type, launch);
}

}  // namespace rrconv::wide
