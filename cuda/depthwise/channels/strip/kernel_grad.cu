// The strip family's kernel gradient. A thread keeps the sums of one chunk row in registers and
// walks a run of strips. The threads of a block hold neighbouring rows, so they read the same
// cotangents, and the same inputs one step apart.
#include "cuda/depthwise/channels/strip/row.cuh"

namespace rrconv::strip {
namespace {

template <typename T, int kVector, int kWidth>
__global__ void __launch_bounds__(kKernelGradThreads, BlocksPerSm(sizeof(T) * kVector, kWidth))
    KernelGradKernel(const __grid_constant__ Plan plan, Pass pass) {
  if (plan.leftovers.none()) return;
  const Problem& p = plan.p;
  int block = blockIdx.x, thread = threadIdx.x;
  const int vector =
      plan.split.slices.DivMod(block) * plan.split.lanes + plan.split.lanes.DivMod(thread);
  const int chunk_row = plan.row_groups.DivMod(block) * plan.split.rows + thread;
  const int set = block, channel = vector * kVector, row = chunk_row % plan.rows;
  int split = chunk_row / plan.rows;
  const int chunk = plan.chunks.DivMod(split);
  if (vector >= plan.split.vectors || split >= plan.splits) return;

  const int src_step = plan.across.src * plan.src_channels * sizeof(T);
  const int dst_step = plan.across.dst * p.groups * sizeof(T);
  const T* x = KeepInRegisters(static_cast<const T*>(plan.b.x) +
                               SourceChannel(plan, kVector, channel) + row * plan.src_pitch);
  const T* dy = KeepInRegisters(static_cast<const T*>(plan.b.dy) + channel);

  const int begin = int64_t{split} * pass.strips / plan.splits;
  const int end = int64_t{split + 1} * pass.strips / plan.splits;
  const int64_t index = (int64_t{set} * pass.strips + begin) * plan.chunks + chunk;
  const Entry* entries = plan.entries + index;
  const uint4* row_masks = plan.masks + index * plan.mask_rows * MaskVectors(kWidth);
  const int mask_row = p.labelled() ? row * MaskVectors(kWidth) : 0;
  const int mask_pitch = plan.chunks * plan.mask_rows * MaskVectors(kWidth);

  float sums[kWidth][kVector] = {};
  Entry next = {};
  if (begin < end) next = LoadEntry(entries);
#pragma unroll 1
  for (int strips = end - begin; strips > 0; --strips, row_masks += mask_pitch) {
    const Entry entry = next;
    if (strips > 1) entries += plan.chunks;
    next = LoadEntry(entries);
    if (row < entry.row_begin() || row >= entry.row_end()) continue;
    const auto add_row = [&](auto whole) {
      ForEachMatch<kWidth, true, whole.value, T, kVector>(
          row_masks + (entry.whole() ? 0 : mask_row), {x + entry.src, src_step, entry.columns},
          StridedValues<T, kVector>{dy + entry.dst, dst_step, entry.live},
          [&](int, int j, int c, float value, float cotangent) {
            sums[j][c] = fmaf(value, cotangent, sums[j][c]);
          });
    };
    AllWhole(entry) ? add_row(std::true_type{}) : add_row(std::false_type{});
  }

  const ChunkPosition at = LocateChunk(plan, chunk);
  const int64_t first = (pass.first_set + set) * p.kernel_size();
  float* partials = plan.direct
                        ? static_cast<float*>(plan.b.dkernel) + first
                        : plan.partials + (int64_t{set} * plan.splits + split) * p.kernel_size();
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    const int kx = at.x + j * plan.across.tap;
    if (kx >= p.width.taps) break;
    const int64_t weight =
        int64_t{(at.z * p.height.taps + row) * p.width.taps + kx} * p.groups + channel;
    if (plan.direct && !p.wide_gradients) {
      Packed<T, kVector>::Round(sums[j]).Store(static_cast<T*>(plan.b.dkernel) + first + weight);
      continue;
    }
    if (pass.first_strip > 0) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) sums[j][c] += partials[weight + c];
    }
    Packed<float, kVector>::Round(sums[j]).Store(partials + weight);
  }
}

}  // namespace

cudaError_t LaunchKernelGrad(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  const int64_t blocks = int64_t{pass.sets} * plan.row_groups * plan.split.slices;
  return WithShape(plan, [&](auto zero, auto vector, auto width) {
    return Enqueue(KernelGradKernel<decltype(zero), vector.value, width.value>, blocks,
                   plan.split.threads(), 0, stream, plan, pass);
  });
}

}  // namespace rrconv::strip
