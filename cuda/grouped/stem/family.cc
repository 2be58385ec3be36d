// Decides what the stem family takes, and cuts it into tiles.
#include "cuda/family.h"

#include "cuda/grouped/stem/stem.h"

namespace rrconv {
namespace stem {
namespace {

constexpr int kMaxStride = 4, kMaxSpan = 16, kMaxTileWidth = 16;
constexpr int kMaxWeightBytes = 48 << 10, kMaxBoxBytes = 48 << 10;
// The input of the shortest tile, whose halves are one row of quads, always fits.
static_assert((kMaxStride + kMaxSpan) * (2 * kMaxTileWidth * kMaxStride + kMaxSpan) * kSlotBytes <=
              kMaxBoxBytes);

// The input positions that this many quads read.
int BoxSize(const Axis& axis, int quads) {
  return (2 * quads - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, false)};
  plan.quads_down = p.pooled() ? p.pooling.height.out : CeilDiv(p.height.out, 2);
  plan.quads_across = p.pooled() ? p.pooling.width.out : CeilDiv(p.width.out, 2);
  plan.images = p.images;
  plan.window_width = p.width.taps;
  plan.steps = CeilDiv(p.taps(), kStepTaps);
  plan.slices = CeilDiv(p.out_channels(), kSliceChannels);
  plan.tiles_across = CeilDiv(plan.quads_across, kMaxTileWidth);
  plan.tile_width = CeilDiv(plan.quads_across, plan.tiles_across);
  plan.box_width = BoxSize(p.width, plan.tile_width);
  // The tallest tile that fits and leaves enough blocks to fill the GPU.
  for (int rows = 16; rows >= 2; rows /= 2) {
    plan.tiles_down = CeilDiv(plan.quads_down, rows);
    plan.half_height = CeilDiv(plan.quads_down, 2 * plan.tiles_down);
    plan.slots = BoxSize(p.height, plan.half_height) * plan.box_width;
    if (plan.slots * kSlotBytes <= kMaxBoxBytes &&
        plan.blocks() >= gpu.multiprocessors * kBlocksPerSm) {
      break;
    }
  }
  return plan;
}

bool PoolsQuads(const Pooling& pooling) {
  const auto halves = [](const Axis& a) {
    return a.taps == 2 && a.stride == 2 && a.pad == 0 && a.out <= a.in / 2;
  };
  return pooling.depth.trivial() && halves(pooling.height) && halves(pooling.width);
}

const char* Limits(const Problem& p) {
  if (p.groups != 1 || p.in_per_group > kPixelChannels) {
    return "needs one group of at most 4 input channels";
  }
  if (p.direction != Direction::kForward) return "has only a forward pass";
  if (SizeOf(p.type) != 2) return "takes only bfloat16 and float16";
  if (p.labelled() || p.has_residual) return "has no labels, mask or residual";
  if (p.out_per_group % kThreadChannels != 0) return "needs a multiple of 8 output channels";
  if (!p.depth.trivial()) return "needs at most two spatial axes";
  for (const Axis& axis : {p.height, p.width}) {
    if (axis.stride > kMaxStride || int64_t{axis.taps - 1} * axis.dilation >= kMaxSpan) {
      return "needs strides of at most 4 and a window that spans at most 16x16";
    }
  }
  if (p.pooled() && !PoolsQuads(p.pooling)) return "fuses only 2x2 pools without padding";
  if (CeilDiv(p.taps(), kStepTaps) * CeilDiv(p.out_per_group, kSliceChannels) * kStepBytes >
      kMaxWeightBytes) {
    return "cannot keep this many weights in shared memory";
  }
  if (std::max(p.in_pixels(), p.out_pixels()) > (1 << 30) / p.batch()) {
    return "takes at most 2^30 pixels in a batch";
  }
  return nullptr;
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const auto launch = [plan = MakePlan(p, gpu)](const Buffers& b, cudaStream_t stream) {
    return LaunchForward(WithBuffers(plan, b), stream);
  };
  const bool is_small = std::min(p.height.out, p.width.out) < 8;
  return {0, launch, is_small ? "is slower on small images, which do not fill its tiles" : nullptr};
}

}  // namespace
}  // namespace stem

extern const Family kStemFamily = {"stem", stem::MakeOffer};

}  // namespace rrconv
