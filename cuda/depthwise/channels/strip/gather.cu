// The strip family's forward pass and input gradient.
#include "cuda/depthwise/channels/strip/row.cuh"
#include "cuda/depthwise/channels/strip/weights.cuh"
#include "cuda/depthwise/outputs.cuh"

namespace rrconv::strip {
namespace {

// The input gradient of a channel multiplier. Neighbouring lanes hold the filters of a channel.
template <typename T>
__device__ __forceinline__ void AddUpFilters(const Plan& plan, const StripPosition& at, int pixel,
                                             int pixels, int channel, float (&sums)[kStrip][2]) {
#pragma unroll
  for (float (&pair)[2] : sums) pair[0] += pair[1];
#pragma unroll 1
  for (int distance = 1; 2 * distance < plan.filters; distance *= 2) {
#pragma unroll
    for (float (&pair)[2] : sums) pair[0] += __shfl_xor_sync(kAllLanes, pair[0], distance);
  }
  int channels = plan.p.groups;
  plan.filters.DivMod(channels);
  if (plan.filters.DivMod(channel) > 0) return;
  const int64_t image = int64_t{at.set} * plan.p.images + at.image;
  T* first =
      static_cast<T*>(plan.b.dx) + (image * plan.g.dst.pixels() + pixel) * channels + channel;
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    if (t < pixels) *Advance(first, t, plan.across.dst * channels * sizeof(T)) = T(sums[t][0]);
  }
}

template <typename T, int kVector, int kWidth>
__global__ void __launch_bounds__(kGatherThreads, BlocksPerSm(sizeof(T) * kVector, kWidth))
    GatherKernel(const __grid_constant__ Plan plan, Pass pass) {
  if (plan.leftovers.none()) return;
  const Problem& p = plan.p;
  int block = blockIdx.x, thread = threadIdx.x;
  const int vector =
      plan.split.slices.DivMod(block) * plan.split.lanes + plan.split.lanes.DivMod(thread);
  const int strip = block * plan.split.rows + thread, channel = vector * kVector;
  if (vector >= plan.split.vectors || strip >= pass.sets * pass.strips) return;
  const StripPosition at = Locate(plan, pass, strip);
  if (!plan.leftovers.Include(at.set * p.images + at.image, at.y, at.x)) return;

  const int src_channel = SourceChannel(plan, kVector, channel);
  const int src_step = plan.across.src * plan.src_channels * sizeof(T);

  float sums[kStrip][kVector] = {};
  uint32_t live;
  int index = strip * plan.chunks;
  do {
    const Entry entry = LoadEntry(plan.entries + index);
    live = entry.live;
    const int mask_pitch = p.labelled() && !entry.whole() ? MaskVectors(kWidth) : 0;
    const T* src = static_cast<const T*>(plan.g.src.values) + entry.src + src_channel +
                   entry.row_begin() * plan.src_pitch;
    const uint4* weights = plan.weights + (at.set - pass.first_set) * plan.weights_per_set +
                           FirstUnit(plan, vector) + int64_t{entry.line} * plan.line_size +
                           entry.row_begin() * plan.weight_pitch;
    const uint4* row_masks = plan.masks + int64_t{index} * plan.mask_rows * MaskVectors(kWidth) +
                             entry.row_begin() * mask_pitch;
    const auto add_rows = [&](auto whole) {
#pragma unroll 1
      for (int rows = entry.row_end() - entry.row_begin(); rows > 0; --rows) {
        ForEachMatch<kWidth, false, whole.value, T, kVector>(
            row_masks, {src, src_step, entry.columns}, WeightLine<T, kVector>{weights},
            [&](int t, int, int c, float value, float weight) {
              sums[t][c] = fmaf(value, weight, sums[t][c]);
            });
        src += plan.src_pitch;
        weights += plan.weight_pitch;
        row_masks += mask_pitch;
      }
    };
    AllWhole(entry) ? add_rows(std::true_type{}) : add_rows(std::false_type{});
  } while (++index < (strip + 1) * plan.chunks);

  const Side& dst = plan.g.dst;
  const int pixels = min(kStrip, (dst.width - at.x + plan.across.dst - 1) / plan.across.dst);
  const int pixel = (at.z * dst.height + at.y) * dst.width + at.x;
  if constexpr (kVector == 2) {
    if (plan.filters > 1) return AddUpFilters<T>(plan, at, pixel, pixels, channel, sums);
  }
  const int64_t first = int64_t{pixel} * p.groups + channel;
  const int dst_step = plan.across.dst * p.groups * sizeof(T);
  FinishPixels<T, /*kStartedFromBias=*/false>(
      plan, {at.set, at.image, channel, first, (1u << pixels) - 1, live, pixel, plan.across.dst},
      [&](auto* base, int t) { return Advance(base, t, dst_step); }, sums);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, const Pass& pass, cudaStream_t stream) {
  const int64_t blocks = CeilDiv(pass.sets * pass.strips, plan.split.rows) * plan.split.slices;
  return WithShape(plan, [&](auto zero, auto vector, auto width) {
    return Enqueue(GatherKernel<decltype(zero), vector.value, width.value>, blocks,
                   plan.split.threads(), 0, stream, plan, pass);
  });
}

}  // namespace rrconv::strip
