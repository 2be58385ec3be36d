// The kernel gradient.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/element.cuh"
#include "cuda/gemm/grad_product.cuh"
#include "cuda/gemm/transfer.cuh"

namespace rrconv::gemm {
namespace {

// What one of the blocks' warps computes. Neighbouring blocks are the splits of one job.
struct Job {
  int set, split, chunk, part, slice, first_bundle;
  int m_warp, n_warp, warp_bundle;

  __device__ __forceinline__ Job(const GradPlan& plan, int block, int warp) {
    set = block;
    split = plan.splits.Peel(set);
    slice = plan.slices.Peel(set);
    part = plan.parts.Peel(set);
    chunk = plan.chunks.Peel(set);
    first_bundle = plan.bundle_runs.Peel(set) * plan.block_bundles;
    warp_bundle = warp;
    n_warp = plan.n_warps.Peel(warp_bundle);
    m_warp = plan.m_warps.Peel(warp_bundle);
  }
};

template <typename T, bool kTensorCores, int kM, int kN>
__global__ void __launch_bounds__(kThreads, GradShape{kM, kN}.Residency())
    SumKernel(const __grid_constant__ GradArgs args, int first_block) {
  constexpr int kOctetBytes = 8 * sizeof(T);
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const Survey& survey = args.survey;
  const Job job(plan, first_block + blockIdx.x, threadIdx.x / 32);
  const bool has_work = job.warp_bundle < plan.block_bundles;

  GradProduct<T, kTensorCores, kM, kN> product;
#pragma unroll
  for (int m = 0; m < kM; ++m) {
    int tap = 2 * (job.m_warp * kM + m) + GradFragment<T>::LoadedStrand();
    const int octet = job.warp_bundle * plan.octets + plan.octets.Peel(tap);
    product.strand_offsets[m] = tap < t.chunk_taps ? t.tap_offsets[tap] + octet * kOctetBytes : 0;
    product.strand_bits[m] = tap < t.chunk_taps ? 1u << tap : 0;
  }
  ClearZeros();
  ChartEntry *slot_chart = Shared<ChartEntry>(plan.shared.slot_chart),
             *row_chart = Shared<ChartEntry>(plan.shared.row_chart);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < t.slots(); slot += kThreads)
    slot_chart[slot] = ChartSlot(t, slot);
#pragma unroll 1
  for (int row = threadIdx.x; row < plan.rows; row += kThreads) {
    const ChartEntry entry = row_chart[row] = Row(t, row).Chart(t);
    Shared<int>(plan.shared.offsets)[row] = entry.offset;
  }

  const int* order = survey.order ? survey.order + int64_t{job.set} * t.set_patches : nullptr;
  const int busy = order ? __ldg(survey.busy + job.set) : t.set_patches;
  const int all_tiles = (busy + t.tile_patches - 1) / t.tile_patches;
  const int tiles = (all_tiles - job.split + plan.splits - 1) / plan.splits;
  const T* x =
      static_cast<const T*>(args.b.x) + args.g.src.first_value(job.set, 0) * p.in_channels();
  const T* dy =
      static_cast<const T*>(args.b.dy) + args.g.dst.first_value(job.set, 0) * p.out_channels();
  const uint32_t* bits = survey.bits + (int64_t{job.set} * t.chunks + job.chunk) * t.set_rows();
  const auto patches = [&](int i) {
    return Shared<Patch>(plan.shared.patches) + i % 3 * t.tile_patches;
  };
  const auto slots = [&](int i) { return Shared<Place>(plan.shared.slots) + i % 2 * t.slots(); };
  const auto rows = [&](int i) { return Shared<Place>(plan.shared.rows) + i % 2 * plan.rows; };
  const ThreadUnit x_unit(plan.x, job.first_bundle, job.part * plan.octets * kOctetBytes);
  const ThreadUnit dy_unit(plan.dy, job.first_bundle, job.slice * plan.n_warps * kN * kOctetBytes);
  const Grid x_grid = Grid::Source(t, Chunk(t, job.chunk), p.steps.x.per_image);
  const auto stage = [&](int i) { return plan.shared.stages + i % 2 * plan.shared.stage_bytes; };

  // A tile passes through four steps, one in each round, so that a round needs one barrier.
  for (int round = -3; round < tiles; ++round) {
    AwaitCopies();
    if constexpr (product.kWarpgroup) PublishToProducts();
    __syncthreads();
    if (const int i = round + 1; InRange(i, tiles)) {
      LoadUnits(plan.x, x_unit, x, slots(i), t.slots(), stage(i));
      LoadUnits(plan.dy, dy_unit, dy, rows(i), plan.rows, stage(i) + plan.shared.dy);
      if (p.labelled()) LoadBits(t, patches(i), bits, plan.rows, stage(i) + plan.shared.bits);
    }
    if (round >= 0 && (has_work || product.kWarpgroup)) {
      const int columns = (job.warp_bundle * plan.n_warps + job.n_warp) * kN * kOctetBytes;
      product.Add({stage(round), stage(round) + plan.shared.dy + (product.kWarpgroup ? 0 : columns),
                   plan.rows, plan.dy, Shared<int>(plan.shared.offsets),
                   p.labelled() ? Shared<uint32_t>(stage(round) + plan.shared.bits) : nullptr});
    }
    if (const int i = round + 2; InRange(i, tiles)) {
      ChartShare<2>(slot_chart, t.slots()).Find(slots(i), patches(i), &Patch::src, x_grid);
      ChartShare<1>(row_chart, plan.rows).Find(rows(i), [&](const ChartEntry& entry, int row) {
        const Patch& patch = patches(i)[entry.patch];
        const int pixel = Grid::Destination(t, p.steps.dy.per_image).Pixel(patch.dst, entry.at);
        // Cotangents under the pad label are never read.
        const bool padded =
            p.has_pad_label && pixel >= 0 &&
            !(__ldg(bits + int64_t{patch.number - static_cast<int>(entry.patch)} * t.patch_rows +
                    row) &
              kLiveBit);
        return Place{padded ? -1 : pixel, row * plan.dy.pitch};
      });
    }
    if (const int i = round + 3; i < tiles) {
      const int first = (job.split + i * plan.splits) * t.tile_patches;
#pragma unroll 1
      for (int j = kThreads - 1 - threadIdx.x; j < t.tile_patches; j += kThreads) {
        patches(i)[j] = FindPatch(t, order, first + j, busy);
      }
    }
  }
  if (!has_work) return;
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float* c = product.sums[i / kN][i % kN];
    args.partials[(blockIdx.x * kM * kN + i) * kThreads + threadIdx.x] = {c[0], c[1], c[2], c[3]};
  }
}

constexpr int kMaxFinishWarps = 16;

// A block adds up one fragment of one warp of a job; its own warps share out the splits. It keeps
// the sums whose input and output channels are in the same group. A NaN is computed again, without
// the products that do not count.
template <typename T>
__global__ void __launch_bounds__(32 * kMaxFinishWarps)
    FinishKernel(const __grid_constant__ GradArgs args, GradShape shape, int first_block) {
  __shared__ float4 shares[32 * kMaxFinishWarps];
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  const int fragments = shape.m * shape.n, fragment = blockIdx.x / kWarps % fragments;
  const int block = blockIdx.x / kWarps / fragments * plan.splits, warp = blockIdx.x % kWarps;
  const Job job(plan, first_block + block, warp);
  if (job.warp_bundle >= plan.block_bundles) return;

  float sums[4] = {};
  const auto add = [&](float4 v) {
    sums[0] += v.x, sums[1] += v.y, sums[2] += v.z, sums[3] += v.w;
  };
  const float4* partials = args.partials + fragment * kThreads + 32 * warp + threadIdx.x % 32;
#pragma unroll 8
  for (int split = threadIdx.x / 32; split < plan.splits; split += blockDim.x / 32) {
    add(partials[(block + split) * fragments * kThreads]);
  }
  shares[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  for (int i = threadIdx.x + 32; i < blockDim.x; i += 32) add(shares[i]);

  const int bundle = job.first_bundle + job.warp_bundle;
  const int first_out =
      bundle * plan.bundling.dst + threadIdx.x % 4 * 2 +
      8 * ((job.slice * plan.n_warps + job.n_warp) * shape.n + fragment % shape.n);
#pragma unroll 1
  for (int h = 0; h < 2; ++h) {
    int chunk_tap = 2 * (job.m_warp * shape.m + fragment / shape.n) + GradFragment<T>::Strand(h);
    const int octet = job.part * plan.octets + plan.octets.Peel(chunk_tap);
    const int tap = Chunk(plan.tiling, job.chunk).KernelTap(p, plan.tiling, chunk_tap);
    const int in_bundle = 8 * octet + GradFragment<T>::Channel(h);
    const int in = bundle * plan.bundling.src + in_bundle, group = in / p.in_per_group;
    if (tap < 0 || in_bundle >= plan.bundling.src || group >= p.groups) continue;
#pragma unroll 1
    for (int e = 0; e < 2; ++e) {
      if (!InRange(first_out + e - group * p.out_per_group, p.out_per_group)) continue;
      const int weight = ((tap - group) * p.in_per_group + in) * p.out_channels() + first_out + e;
      float sum = h ? (e ? sums[3] : sums[2]) : (e ? sums[1] : sums[0]);
      if (isnan(sum)) {
        sum = WeightGradient<T>(p, args.b, args.g, job.set, weight, 0, p.images * p.out_pixels());
      }
      static_cast<T*>(args.b.dkernel)[job.set * p.kernel_size() + weight] = static_cast<T>(sum);
    }
  }
}

// Each wave of blocks reuses the memory of the partial sums. Only a lone wave has splits.
template <typename T, bool kTensorCores>
cudaError_t LaunchWaves(const GradArgs& args, cudaStream_t stream) {
  const GradPlan& plan = args.plan;
  const int64_t all_blocks = args.p.sets * plan.jobs() * plan.splits;
  if (all_blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  return WithConstant<0, 1, 2, 3, 4>(plan.shape, [&](auto index) {
    constexpr GradShape kShape = kGradShapes[index];
    const auto kernel = SumKernel<T, kTensorCores, kShape.m, kShape.n>;
    RR_RETURN_IF_ERROR(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
    for (int64_t first = 0; first < all_blocks; first += plan.wave) {
      const int blocks = std::min<int64_t>(plan.wave, all_blocks - first), first_block = first;
      RR_RETURN_IF_ERROR(
          Enqueue(kernel, blocks, kThreads, plan.shared.size, stream, args, first_block));
      RR_RETURN_IF_ERROR(Enqueue(FinishKernel<T>,
                                 blocks / plan.splits * kShape.m * kShape.n * kWarps,
                                 32 * Min(CeilDiv(plan.splits, 9), kMaxFinishWarps), 0, stream,
                                 args, kShape, first_block));
    }
    return cudaSuccess;
  });
}

}  // namespace

cudaError_t LaunchKernelGrad(const GradArgs& args, cudaStream_t stream) {
  if (!UsesTensorCores(args.p)) return LaunchWaves<float, false>(args, stream);
  return WithTunedType(args.p.type,
                       [&](auto zero) { return LaunchWaves<decltype(zero), true>(args, stream); });
}

}  // namespace rrconv::gemm
