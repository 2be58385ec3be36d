// Sums a kernel gradient over the tiles.
#include "cuda/common/dispatch.cuh"
#include "cuda/grouped/gemm/grad_product.cuh"
#include "cuda/grouped/gemm/output_grad.cuh"
#include "cuda/grouped/gemm/work_item.cuh"

namespace rrconv::gemm {
namespace {

template <typename T, bool kTensorCores, int kM, int kN>
__global__ void __launch_bounds__(kThreads, GradShape{kM, kN}.BlocksPerSm())
    SumKernel(const __grid_constant__ GradArgs args, int first_block) {
  constexpr int kOctetBytes = 8 * sizeof(T);
  const Problem& p = args.p;
  const GradPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  const LabelMasks& masks = args.masks;
  const WorkItem item(plan, first_block + blockIdx.x, threadIdx.x / 32);
  const bool has_work = item.warp_supergroup < plan.block_supergroups;

  GradProduct<T, kTensorCores, kM, kN> product;
#pragma unroll
  for (int m = 0; m < kM; ++m) {
    int tap = 2 * (item.m_warp * kM + m) + GradFragment<T>::LoadedTapOctet();
    const int octet = item.warp_supergroup * plan.octets + plan.octets.DivMod(tap);
    product.tap_octet_offsets[m] =
        tap < t.chunk_taps ? t.tap_offsets[tap] + octet * kOctetBytes : 0;
    product.tap_octet_bits[m] = tap < t.chunk_taps ? 1u << tap : 0;
  }
  ClearZeros();
  RelativeCoord *slot_coords = Shared<RelativeCoord>(plan.shared.slot_coords),
                *row_coords = Shared<RelativeCoord>(plan.shared.row_coords);
#pragma unroll 1
  for (int slot = threadIdx.x; slot < t.slots(); slot += kThreads) {
    slot_coords[slot] = SlotCoord(t, slot);
  }
#pragma unroll 1
  for (int row = threadIdx.x; row < plan.rows; row += kThreads) {
    const RelativeCoord entry = row_coords[row] = Row(t, row).Coord(t);
    Shared<int>(plan.shared.offsets)[row] = entry.offset;
  }

  const WorkList list(masks, t, item.set);
  const int all_tiles = (list.busy + t.tile_patches - 1) / t.tile_patches;
  const int tiles = (all_tiles - item.split + plan.splits - 1) / plan.splits;
  const T* x =
      static_cast<const T*>(args.b.x) + args.g.src.first_value(item.set, 0) * p.in_channels();
  const T* dy =
      static_cast<const T*>(args.b.dy) + args.g.dst.first_value(item.set, 0) * p.out_channels();
  const uint32_t* bits = masks.bits + (int64_t{item.set} * t.chunks + item.chunk) * t.set_rows();
  const auto patches = [&](int i) {
    return Shared<Patch>(plan.shared.patches) + i % 3 * t.tile_patches;
  };
  const auto slots = [&](int i) { return Shared<PixelRef>(plan.shared.slots) + i % 2 * t.slots(); };
  const auto rows = [&](int i) { return Shared<PixelRef>(plan.shared.rows) + i % 2 * plan.rows; };
  const ThreadVector x_vector(plan.x, item.first_supergroup, item.part * plan.octets * kOctetBytes);
  const ThreadVector dy_vector(plan.dy, item.first_supergroup,
                               item.slice * plan.n_warps * kN * kOctetBytes);
  const auto pool_windows = [&](int i) {
    return Shared<PixelRef>(plan.shared.pool_windows) + i % 2 * plan.pool_windows;
  };
  const bool from_output = !GradShape{kM, kN}.shares_columns() && p.has_output;
  OutputGradLoader<T> output_grad_loader(args, dy_vector, item.set,
                                         item.part == 0 && item.chunk == 0);
  const Grid x_grid = Grid::Source(t, Chunk(t, item.chunk), p.steps.x.per_image);
  const auto stage = [&](int i) { return plan.shared.stages + i % 2 * plan.shared.stage_bytes; };

  RelativeCoord* pool_window_coords = Shared<RelativeCoord>(plan.shared.pool_window_coords);
  if (from_output && p.pooled()) {
#pragma unroll 1
    for (int pool_window = threadIdx.x; pool_window < plan.pool_windows; pool_window += kThreads) {
      pool_window_coords[pool_window] = PoolWindowCoord(t, p.pooling, pool_window);
    }
    // No pooling window writes the rows that round up the tile.
#pragma unroll 1
    for (int i = threadIdx.x; i < 2 * plan.shared.stage_bytes / kVectorBytes; i += kThreads) {
      Shared<uint4>(plan.shared.stages)[i] = {};
    }
  }

  // A software pipeline with one barrier a round. In round r, tile r + 3 finds its patches, tile r
  // + 2 its pixels, tile r + 1 starts its copies, and tile r is multiplied.
  for (int round = -3; round < tiles; ++round) {
    AwaitCopies();
    if (from_output && round >= 0)
      output_grad_loader.Finish(rows(round), stage(round) + plan.shared.dy);
    if constexpr (product.kWarpgroup) FenceAsyncProxy();
    __syncthreads();
    if (const int i = round + 1; InRange(i, tiles)) {
      LoadVectors(plan.x, x_vector, x, slots(i), t.slots(), stage(i));
      if (p.labelled()) LoadBits(t, patches(i), bits, plan.rows, stage(i) + plan.shared.bits);
      if (from_output) {
        output_grad_loader.Start(p.pooled() ? pool_windows(i) : rows(i), stage(i) + plan.shared.dy);
      } else {
        LoadVectors(plan.dy, dy_vector, dy, rows(i), plan.rows, stage(i) + plan.shared.dy);
      }
    }
    if (round >= 0 && (has_work || product.kWarpgroup)) {
      const int columns = (item.warp_supergroup * plan.n_warps + item.n_warp) * kN * kOctetBytes;
      product.Add({stage(round), stage(round) + plan.shared.dy + (product.kWarpgroup ? 0 : columns),
                   plan.rows, plan.dy, Shared<int>(plan.shared.offsets),
                   p.labelled() ? Shared<uint32_t>(stage(round) + plan.shared.bits) : nullptr});
    }
    if (const int i = round + 2; InRange(i, tiles)) {
      CoordLoader<2>(slot_coords, t.slots()).Find(slots(i), patches(i), &Patch::src, x_grid);
      CoordLoader<1>(row_coords, plan.rows).Find(rows(i), [&](const RelativeCoord& entry, int row) {
        const Patch& patch = patches(i)[entry.patch];
        const int pixel = Grid::Destination(t, p.steps.dy.per_image).Pixel(patch.dst, entry.at);

        // Cotangents under the pad label are never read.
        const int64_t word =
            int64_t{patch.number - static_cast<int>(entry.patch)} * t.patch_rows + row;
        const bool padded = p.has_pad_label && pixel >= 0 && !(__ldg(bits + word) & kLiveBit);
        return PixelRef{padded ? -1 : pixel, row * plan.dy.pitch};
      });
      if (from_output && p.pooled()) {
        CoordLoader<1>(pool_window_coords, plan.pool_windows)
            .Find(pool_windows(i), [&](const RelativeCoord& entry, int pool_window) {
              return PixelRef{
                  Grid::Pooled(p.pooling).Pixel(patches(i)[entry.patch].pooled, entry.at),
                  pool_window * plan.dy.pitch};
            });
      }
    }
    if (const int i = round + 3; i < tiles) {
      const int first = (item.split + i * plan.splits) * t.tile_patches;
#pragma unroll 1
      for (int j = kThreads - 1 - threadIdx.x; j < t.tile_patches; j += kThreads) {
        patches(i)[j] = FindPatch(t, list.order, first + j, list.busy);
      }
    }
  }
  if (from_output) {
    output_grad_loader.ReportBias(
        plan.shared.stages, args.output_grad.bias_partials +
                                (int64_t{item.set} * plan.splits + item.split) * p.out_channels());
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
  return WithIndex(kGradShapes, args.plan.shape, [&](auto index) {
    constexpr GradShape kShape = kGradShapes[index];
    const auto kernel = SumKernel<T, kTensorCores, kShape.m, kShape.n>;
    return LaunchWaves(args, stream, [&](const GradArgs& wave, int first_block, int blocks) {
      return Enqueue(kernel, blocks, kThreads, args.plan.shared.size, stream, wave, first_block);
    });
  });
}

}  // namespace

cudaError_t LaunchKernelGrad(const GradArgs& args, const GradPlan&, cudaStream_t stream) {
  if (!UsesTensorCores(args.p)) return LaunchSums<float, false>(args, stream);
  return WithTunedType(args.p.type,
                       [&](auto zero) { return LaunchSums<decltype(zero), true>(args, stream); });
}

}  // namespace rrconv::gemm
