// Sums a kernel gradient over the tiles.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/gate.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/job.cuh"

namespace rrconv::gemm {
namespace {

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
  for (int slot = threadIdx.x; slot < t.slots(); slot += kThreads) {
    slot_chart[slot] = ChartSlot(t, slot);
  }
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
  const auto cells = [&](int i) { return Shared<Place>(plan.shared.cells) + i % 2 * plan.cells; };
  const bool gated = !GradShape{kM, kN}.shares_columns() && p.has_output;
  GatedLoader<T> gated_loader(args, dy_unit, job.set, job.part == 0 && job.chunk == 0);
  const Grid x_grid = Grid::Source(t, Chunk(t, job.chunk), p.steps.x.per_image);
  const auto stage = [&](int i) { return plan.shared.stages + i % 2 * plan.shared.stage_bytes; };

  ChartEntry* cell_chart = Shared<ChartEntry>(plan.shared.cell_chart);
  if (gated && p.pooled()) {
#pragma unroll 1
    for (int cell = threadIdx.x; cell < plan.cells; cell += kThreads) {
      cell_chart[cell] = ChartCell(t, p.pooling, cell);
    }
    // No cell writes the rows that round up the tile.
#pragma unroll 1
    for (int i = threadIdx.x; i < 2 * plan.shared.stage_bytes / kUnitBytes; i += kThreads) {
      Shared<uint4>(plan.shared.stages)[i] = {};
    }
  }

  // A tile passes through four steps, one in each round, so that a round needs one barrier.
  for (int round = -3; round < tiles; ++round) {
    AwaitCopies();
    if (gated && round >= 0) gated_loader.Finish(rows(round), stage(round) + plan.shared.dy);
    if constexpr (product.kWarpgroup) PublishToProducts();
    __syncthreads();
    if (const int i = round + 1; InRange(i, tiles)) {
      LoadUnits(plan.x, x_unit, x, slots(i), t.slots(), stage(i));
      if (p.labelled()) LoadBits(t, patches(i), bits, plan.rows, stage(i) + plan.shared.bits);
      if (gated) {
        gated_loader.Start(p.pooled() ? cells(i) : rows(i), stage(i) + plan.shared.dy);
      } else {
        LoadUnits(plan.dy, dy_unit, dy, rows(i), plan.rows, stage(i) + plan.shared.dy);
      }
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
        const int64_t word =
            int64_t{patch.number - static_cast<int>(entry.patch)} * t.patch_rows + row;
        const bool padded = p.has_pad_label && pixel >= 0 && !(__ldg(bits + word) & kLiveBit);
        return Place{padded ? -1 : pixel, row * plan.dy.pitch};
      });
      if (gated && p.pooled()) {
        ChartShare<1>(cell_chart, plan.cells)
            .Find(cells(i), [&](const ChartEntry& entry, int cell) {
              return Place{Grid::Pooled(p.pooling).Pixel(patches(i)[entry.patch].pooled, entry.at),
                           cell * plan.dy.pitch};
            });
      }
    }
    if (const int i = round + 3; i < tiles) {
      const int first = (job.split + i * plan.splits) * t.tile_patches;
#pragma unroll 1
      for (int j = kThreads - 1 - threadIdx.x; j < t.tile_patches; j += kThreads) {
        patches(i)[j] = FindPatch(t, order, first + j, busy);
      }
    }
  }
  if (gated) {
    gated_loader.ReportBias(
        plan.shared.stages,
        args.gate.bias_partials + (int64_t{job.set} * plan.splits + job.split) * p.out_channels());
  }
  if (!has_work) return;
#pragma unroll
  for (int i = 0; i < kM * kN; ++i) {
    const float* c = product.sums[i / kN][i % kN];
    args.partials[(blockIdx.x * kM * kN + i) * kThreads + threadIdx.x] = {c[0], c[1], c[2], c[3]};
  }
}

template <typename T, bool kTensorCores>
cudaError_t LaunchSums(const GradArgs& args, cudaStream_t stream) {
  return WithConstant<0, 1, 2, 3, 4>(IndexOf(kGradShapes, args.plan.shape), [&](auto index) {
    constexpr GradShape kShape = kGradShapes[index];
    const auto kernel = SumKernel<T, kTensorCores, kShape.m, kShape.n>;
    RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            kPortableSharedBytes));
    return LaunchWaves(args, stream, [&](int first_block, int blocks) {
      return Enqueue(kernel, blocks, kThreads, args.plan.shared.size, stream, args, first_block);
    });
  });
}

}  // namespace

cudaError_t LaunchKernelGrad(const GradArgs& args, cudaStream_t stream) {
  if (!UsesTensorCores(args.p)) return LaunchSums<float, false>(args, stream);
  return WithTunedType(args.p.type,
                       [&](auto zero) { return LaunchSums<decltype(zero), true>(args, stream); });
}

}  // namespace rrconv::gemm
