// The forward pass and the input gradient. The first warpgroup copies boxes. In the second, one
// thread copies the weights, so that they never wait for a box, and three warps write the zeros of
// idle tiles.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/gather_product.cuh"
#include "cuda/grouped/gemm/wide/gather_producers.cuh"
#include "cuda/grouped/gemm/wide/gather_sums.cuh"

namespace rrconv::wide {
namespace {

constexpr int kBlockThreads = (2 + kConsumers) * kThreads;

// A warp waits at a product until the tensor cores take it. So each step of a tap has its own
// registers for the left operand, which is loaded `kAhead` steps before.
template <typename T, int kColumns>
__device__ __forceinline__ void Multiply(const GatherArgs& args, const GatherLayout& layout) {
  using Sums = GatherSums<T, kColumns>;
  constexpr int kM = Sums::kM, kSteps = kPlaneVectors / 2, kAhead = 2;
  const GatherPlan& plan = args.plan;
  const int lane = threadIdx.x % 32;
  // A tile of weights is in use until the products after its own have started.
  Pipeline boxes(layout.boxes), weights(layout.weights), used_weights(layout.weights);
  const auto bits_of = [&](int row) {
    return args.p.labelled() ? Shared<uint32_t>(boxes.buffer() + layout.bits)[row] : ~0u;
  };
  bool has_nan = false;
  ForEachItem(args, [&](const Item& item) {
    if (item.idle()) return;
    const Slice& slice = item.slice;
    const int taps = item.list.listed ? 1 : plan.tiling.chunk_taps;
    const int stages = plan.stages() * (item.list.listed ? plan.tiling.chunk_taps : 1);
    Sums sums(args, slice);
    const bool is_ordinary = std::is_same_v<T, int8_t> && slice.HasOrdinaryScales(args);
    FenceAccumulators(sums.values);
    uint32_t a[kSteps][kM][4];
    const auto load = [&](int step, const int (&at)[kM]) {
#pragma unroll
      for (int m = 0; m < kM; ++m) LoadOperand<T>(a[step][m], at[m] ^ 2 * step * kVectorBytes);
    };
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      if (stage > 0) boxes.Release(), boxes.Next();
      boxes.AwaitFull();
      uint32_t bits[kM];
      int offsets[kM];
#pragma unroll
      for (int m = 0; m < kM; ++m) {
        const int row = Sums::WarpRow(m) + lane % 16;
        bits[m] = bits_of(row);
        offsets[m] = Shared<int>(layout.offsets)[row] + lane / 16 * kVectorBytes;
      }
      int at[kM];
      const auto find = [&](int tap) {
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          const int slot = boxes.buffer() + offsets[m] + plan.tiling.tap_offsets[tap];
          at[m] = OrZeros(plan.src.Swizzled(slot), bits[m] >> tap & 1);
        }
      };
      find(0);
      WgmmaWait<kSteps - kAhead>();
#pragma unroll
      for (int step = 0; step < kAhead; ++step) load(step, at);
#pragma unroll 1
      for (int tap = 0; tap < taps; ++tap, weights.Next()) {
        weights.AwaitFull();
        const uint64_t b = KMajorDescriptor(weights.buffer(), kColumns);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step + kAhead == kSteps) find(Min(tap + 1, taps - 1));
          WgmmaWait<kSteps - 1 - kAhead>();
          load((step + kAhead) % kSteps, at);
          WgmmaFence();
#pragma unroll
          for (int m = 0; m < kM; ++m) {
            Wgmma<T, false>(sums.values[m], a[step][m], b + 2 * step * kColumns);
          }
          WgmmaCommit();
          if (step == kSteps - 1 - kAhead && stage + tap > 0)
            used_weights.ReleaseByWarp(), used_weights.Next();
        }
      }
    }
    int pixels[Sums::kRows];
    uint32_t live = 0;
#pragma unroll
    for (int r = 0; r < Sums::kRows; ++r) {
      pixels[r] = Shared<PixelRef>(boxes.buffer() + layout.rows)[Sums::Row(r)].pixel;
      live |= uint32_t{(bits_of(Sums::Row(r)) & kLiveBit) != 0} << r;
    }
    boxes.Release(), boxes.Next();
    WgmmaWait<0>();
    FenceAccumulators(sums.values);
    used_weights.ReleaseByWarp(), used_weights.Next();
    if constexpr (std::is_same_v<T, int8_t>) {
      sums.StoreQuantized(args, slice, pixels, is_ordinary);
    } else {
      has_nan |= sums.Store(args, slice, pixels, live);
    }
  });
  if (has_nan) ReportNan(args.b);
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(Bound(kBlockThreads), 1)
    GatherKernel(const __grid_constant__ GatherArgs args,
                 const __grid_constant__ GatherLayouts layouts) {
  if constexpr (kHasWgmma) {
    const bool listed = __shfl_sync(kAllLanes, ListsRows(args.masks, args.plan.tiling), 0);
    const GatherLayout& layout = layouts.of[listed];
    if (threadIdx.x < kThreads) ClearZeros();
    if (const int row = threadIdx.x; row < kGatherRows) {
      Shared<int>(layout.offsets)[row] = listed ? row * kSlotBytes : args.row_coords[row].offset;
    }
    if (threadIdx.x == 0)
      Pipeline::Start(layout.boxes, Pipeline::kByThreads),
          Pipeline::Start(layout.weights, Pipeline::kInBulk);
    __syncthreads();
    const int warpgroup = Warpgroup();
    if (warpgroup == 0) {
      ReleaseRegistersAbove<72>();
      LoadBoxes(args, layout);
    } else if (warpgroup == 1) {
      ReleaseRegistersAbove<40>();
      if (threadIdx.x == kThreads) LoadWeights(args, layout);
      if (threadIdx.x >= kThreads + 32 && args.p.has_pad_label) ClearIdleTiles<T, kColumns>(args);
    } else {
      ClaimRegistersUpTo<200>();
      Multiply<T, kColumns>(args, layout);
    }
  }
}

}  // namespace

cudaError_t LaunchWideGather(const GatherArgs& args, const GatherLayouts& layouts, const Gpu& gpu,
                             cudaStream_t stream) {
  const auto launch = [&](auto zero) {
    using T = decltype(zero);
    const auto kernel =
        args.plan.shape.columns() == 64 ? GatherKernel<T, 64> : GatherKernel<T, 128>;
    RR_RETURN_IF_ERROR(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    const int items = args.p.sets * args.plan.tiles * args.plan.slices;
    return Enqueue(kernel, Min(items, gpu.multiprocessors), kBlockThreads,
                   Max(layouts.of[0].size, layouts.of[1].size), stream, args, layouts);
  };
  return args.p.type == ValueType::kI8 ? launch(int8_t{}) : WithTunedType(args.p.type, launch);
}

}  // namespace rrconv::wide
