// Plans the pixel family's launches.
#include "cuda/family.h"

#include <numeric>

#include "cuda/common/reduce.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/pixel/pixel.h"

namespace rrconv {

extern const Family kSmallFamily;

namespace pixel {
namespace {

constexpr int kMostChannels = 8;

size_t SumBytes(const Problem& p) { return std::max(SizeOf(p.type), sizeof(float)); }
size_t LabelBytes(const Problem& p) { return p.labels == LabelType::kInt64 ? 8 : 4; }

AxisPlan PlanAxis(const Axis& axis, bool transposed, int tile_size) {
  const int common = std::gcd(axis.stride, axis.dilation);
  const int out_step = axis.dilation / common, in_step = out_step * axis.stride;
  const int dst_size = transposed ? axis.in : axis.out;
  AxisPlan plan = {transposed ? in_step : out_step, transposed ? out_step : in_step};
  plan.tap_step = axis.stride / common;
  plan.phases = std::min(plan.dst_step, dst_size);
  plan.tiles = CeilDiv(CeilDiv(dst_size, plan.dst_step), tile_size);
  plan.passes = std::min<int>(plan.tap_step, axis.taps);
  plan.most_taps = CeilDiv(axis.taps, plan.tap_step);
  return plan;
}

void LayOutSharedMemory(Plan& plan) {
  const Problem& p = plan.p;
  plan.border_width = RoundUp(std::max(plan.across.most_taps - 1, 1), kQuad);
  plan.weight_pitch = RoundUp(plan.across.most_taps, kChunk);
  // With an odd number of quads in a row, the runs of four rows lie in different banks. With an odd
  // number of results, those of a whole warp do.
  plan.halo_pitch = kTileWidth + plan.weight_pitch + kQuad;
  plan.result_pitch = kTileWidth * p.groups + 1;
  const int halo = (kTileHeight + plan.down.most_taps - 1) * plan.halo_pitch;
  const int weights = plan.down.most_taps * plan.weight_pitch * (p.sums_over_batch() ? kWarps : 1);
  const int results = p.sums_over_batch() ? 0 : kTileHeight * plan.result_pitch;
  plan.labels_offset = halo * SumBytes(p);
  plan.weights_offset = plan.labels_offset + halo * LabelBytes(p);
  plan.results_offset = plan.weights_offset + weights * SumBytes(p);
  plan.shared_bytes = plan.results_offset + results * SizeOf(p.type);
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, p.direction == Direction::kInputGrad)};
  plan.folded = p.height.trivial();
  plan.down = PlanAxis(p.height, plan.g.transposed, kTileHeight);
  plan.across = PlanAxis(p.width, plan.g.transposed, kTileWidth * (plan.folded ? kTileHeight : 1));
  plan.depth = plan.g.dst.depth;
  plan.images = p.images;
  plan.channels = p.groups;
  plan.passes = p.depth.taps * plan.down.passes * plan.across.passes;
  plan.tiles_per_set = p.images * plan.depth * plan.down.phases * plan.down.tiles *
                       plan.across.phases * plan.across.tiles;
  LayOutSharedMemory(plan);
  // The blocks of a kernel gradient make one wave.
  const int64_t wave = int64_t{gpu.multiprocessors} *
                       gpu.Occupancy(BlocksPerSm(SizeOf(p.type), LabelBytes(p)), plan.shared_bytes);
  const int64_t bytes = p.sets * p.kernel_size() * SumBytes(p);
  plan.splits = std::clamp<int64_t>(
      std::min(wave / p.sets / plan.passes / p.groups, kPartialSumBytes / bytes), 1,
      plan.tiles_per_set);
  return plan;
}

const char* Limits(const Problem& p) {
  if (const char* limit = DepthwiseLimits(p, /*has_float64=*/true)) return limit;
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (p.groups > kMostChannels) return "takes at most 8 channels";
  if (SizeOf(p.type) == 2 && p.labels == LabelType::kInt64) {
    return "has no 64-bit labels for half types";
  }
  if (std::max({p.depth.taps, p.height.taps, p.width.taps}) > 512 ||
      p.sets * p.kernel_size() > 1 << 24) {
    return "takes at most 512 taps along an axis and 2^24 weights";
  }
  // Positions are 32 bits wide, also where a tile hangs over the edge.
  for (const Axis& axis : {p.height, p.width}) {
    if (int64_t{axis.stride} * axis.dilation > 1 << 12 || std::abs(axis.pad) > 1 << 28 ||
        int64_t{std::max(axis.in, axis.out)} * axis.stride > 1 << 30) {
      return "has strides, dilations or padding too large for its 32-bit positions";
    }
  }
  return nullptr;
}

// Time here grows with the channels, and with the tiles whether they are full or not. That of the
// families whose threads spread across channels hardly grows until there are 32.
const char* Slower(const Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const double filled =
      1. * p.images * plan.g.dst.pixels() / plan.tiles_per_set / (kTileWidth * kTileHeight);
  const bool has_rivals = p.type != ValueType::kF64;
  if (filled < 0.1 * (has_rivals ? p.groups : 1)) return "is slower on images this small";
  if (!has_rivals || p.groups < 4) return nullptr;
  const bool strided = p.height.stride > 1 || p.width.stride > 1;
  const bool fills_gpu = p.sets * plan.tiles_per_set >= gpu.multiprocessors;
  if (p.groups > 6 || strided || !fills_gpu || !kSmallFamily.offer(p, gpu).cannot) {
    return "is slower with this many channels";
  }
  return nullptr;
}

cudaError_t Launch(const Plan& plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (!p.sums_over_batch()) return LaunchGather(plan, stream);
  RR_RETURN_IF_ERROR(LaunchKernelGrad(plan, stream));
  return ReducePartials({p.type, plan.b.scratch, p.sets, plan.splits, p.kernel_size()},
                        plan.b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu);
  if (plan.shared_bytes > kPortableSharedBytes) {
    return Offer::Cannot("has no room in shared memory for this window and these channels");
  }
  const size_t sums = p.sums_over_batch() ? p.sets * p.kernel_size() * plan.splits : 0;
  const auto launch = [plan](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), stream);
  };
  return {sums * SumBytes(p), launch, Slower(plan, gpu)};
}

}  // namespace
}  // namespace pixel

extern const Family kPixelFamily = {"pixel", pixel::MakeOffer};

}  // namespace rrconv
