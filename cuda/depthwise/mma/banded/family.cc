// Plans the banded family's launches.
#include "cuda/family.h"

#include "cuda/common/reduce.h"
#include "cuda/common/waves.h"
#include "cuda/depthwise/channels/strip/leftovers.h"
#include "cuda/depthwise/limits.h"
#include "cuda/depthwise/mma/banded/banded.h"

namespace rrconv {
namespace banded {
namespace {

Cut CutTiles(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  const int64_t blocks = int64_t{p.sets} * plan.slices;
  const int64_t wave = gpu.multiprocessors * gpu.Occupancy(kBlocksPerSm, plan.shared_bytes());
  const int64_t most = std::min(CeilDiv(8 * wave, blocks), MostSplits(p));
  // A block's start and end cost about a third of a tile.
  const Cut cut = CutIntoRuns(plan.tiles_per_set, INT_MAX, most, 1. / 3,
                              [&](int64_t splits) { return CeilDiv(blocks * splits, wave); });
  plan.splits = cut.count;
  plan.shortest_run = plan.tiles_per_set / plan.splits;
  plan.longer_runs = plan.tiles_per_set % plan.splits;
  // Per-example gradients can be too large for partial sums. A block that stores its result
  // directly must check every tile for one that is left to the strip family, so tiles must be few.
  plan.direct = plan.kernel_grad() && p.sets * p.kernel_size() * sizeof(float) > kPartialSumBytes &&
                plan.tiles_per_set <= kTilesPerRun && plan.scanned_tiles <= 16 * kThreads;
  return cut;
}

// The most shared memory that lets two blocks share a multiprocessor of an H100.
constexpr int kMostSharedBytes = 113 << 10;

void LayOutShared(Plan& plan) {
  const Problem& p = plan.p;
  int pairs = 0, columns = 0;
  for (int i = 0; i < std::max<int>(plan.tiles_down, plan.tiles_across); ++i) {
    const int down = std::min(i, plan.tiles_down - 1), across = std::min(i, plan.tiles_across - 1);
    const Box box = OutputTile(plan, down * plan.tiles_across + across).Source(plan);
    pairs = std::max(pairs, (box.bottom + 1) / 2 - box.top / 4 * 2);
    columns = std::max(columns, box.right - box.left / 8 * 8);
  }
  plan.plane_pitch = RoundUp(std::max(columns, 1), 16);
  // The sums leave through the plane's memory: the kernel gradient's in float32, others as pairs.
  const int sums = plan.kernel_grad() ? plan.bands * kBandRows * kTileWidth
                                      : PlanePair(plan.bands, kTileWidth, plan.tile_height / 2);
  // Reads may start 8 words before the pairs, and end 16 after them.
  plan.plane_words = std::max(PlanePair(plan.bands, plan.plane_pitch, pairs) + 24, sums);
  const int filter_pairs = (plan.kernel_grad() ? plan.tile_height : p.height.taps) / 2 + 1;
  plan.channel_words = RoundUp(plan.plane_words + FilterPair(filter_pairs), 32);

  plan.rounds = 1;
  const int room = (kPortableSharedBytes - plan.shared_bytes()) / sizeof(LabelRecord);
  plan.label_limit = p.labelled() ? std::min(kMaxLabels, room) : 1;
  plan.record_words = plan.label_limit * sizeof(LabelRecord) / 4;
}

int SharedLimit(const Gpu& gpu) { return std::min(gpu.shared_per_block, kMostSharedBytes); }

// Gives each warp a second channel if there are registers and shared memory for it.
void CutChannels(Plan& plan, const Gpu& gpu) {
  plan.rounds = 2;
  if (plan.p.groups <= kWarps || plan.p.has_residual || plan.kernel_grad() ||
      plan.shared_bytes() > SharedLimit(gpu)) {
    plan.rounds = 1;
  }
  plan.slices = CeilDiv(plan.p.groups, plan.rounds * kWarps);
}

// Stacks suit an image that is one tile, and must not cost a block its second round.
void MakeRoomForStacks(Plan& plan, const Gpu& gpu) {
  const Problem& p = plan.p;
  if (!gpu.runs_wgmma || !p.labelled() || p.has_pad_label || p.has_residual) return;
  if (plan.kernel_grad() || plan.bands != 2 || plan.tiles_down * plan.tiles_across != 1) return;
  const Box box = OutputTile(plan, 0).Source(plan);
  if (box.top >= box.bottom || box.left >= Min(box.right, kPlaneSize - kTileWidth)) return;
  if (box.right > box.left / 8 * 8 + kTileWidth) return;
  const int first = box.top / 2, end = (box.bottom + 1) / 2;
  const int steps = RoundUp(plan.steps(), kStackSteps);
  const int read = steps + plan.tile_height / 2 - 1, pitch = std::max(end, read - first);
  Plan roomy = plan;
  roomy.stack = {box, end - first, pitch,
                 ((kStackRuns - 1) * pitch + std::max(read, end)) * kMaxStackLabels};
  roomy.channel_words = RoundUp(plan.plane_words + FilterPair(steps), 32);
  roomy.record_words = std::max(plan.record_words, roomy.stack.Start(kStacks) / 4);
  if (roomy.shared_bytes() <= SharedLimit(gpu)) plan = roomy;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p};
  const Side& dst = plan.g.dst;
  plan.bands = (plan.kernel_grad() ? p.height.taps : dst.height) > kBandRows ? 2 : 1;
  plan.tile_height = kBandRows * (plan.kernel_grad() ? 2 : plan.bands);

  const int taps = p.width.taps, shift = -plan.Before(p.width) & 7;
  const bool widens_band = (shift + taps + 6) / 8 > (taps + 6) / 8;
  plan.shift = shift + taps > kTileWidth || (widens_band && dst.width > kTileWidth) ? 0 : shift;
  plan.above = plan.Before(p.height);
  plan.before = plan.Before(p.width) + plan.shift;

  plan.tiles_across = CeilDiv(dst.width, kTileWidth);
  plan.tiles_down = CeilDiv(dst.height, plan.tile_height);
  plan.images = p.images;
  plan.tiles_per_set = p.images * plan.tiles_down * plan.tiles_across;
  plan.scanned_tiles =
      p.labelled() ? p.sets * plan.tiles_per_set : plan.tiles_down * plan.tiles_across;
  LayOutShared(plan);
  CutChannels(plan, gpu);
  MakeRoomForStacks(plan, gpu);
  return plan;
}

// For each weight of each set.
int PartialSums(const Plan& plan) {
  return plan.kernel_grad() && !plan.direct ? int{plan.splits} : 0;
}

// Points the plan at its scratch memory, and returns the offset of the strip family's.
int64_t LayOutScratch(Plan& plan) {
  Arena<int64_t> arena;
  const auto place = [&](auto*& array, int64_t count) {
    arena.Place(array, plan.b.scratch, count, /*alignment=*/4);
  };
  place(plan.records, int64_t{plan.scanned_tiles} * plan.label_limit);
  place(plan.partials, plan.p.kernel_size() * plan.p.sets * PartialSums(plan));
  place(plan.label_counts, plan.scanned_tiles);
  place(plan.gains, plan.scanned_tiles);
  place(plan.left, 1);
  return RoundUp(arena.size, 256);
}

strip::Leftovers LeftoversOf(const Plan& plan) {
  return {plan.left,       plan.label_counts, plan.tile_height, kTileWidth,
          plan.tiles_down, plan.tiles_across, plan.partials,    PartialSums(plan)};
}

const char* Limits(const Problem& p) {
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (const char* limit = DepthwiseLimits(p)) return limit;
  if (p.type == ValueType::kF32) return "needs bfloat16 or float16";
  if (!p.depth.trivial() || p.height.taps > kMaxWindow || p.width.taps > kMaxWindow) {
    return "needs a window of at most 31x31";
  }
  for (const Axis& axis : {p.height, p.width}) {
    if (axis.stride != 1 || axis.dilation != 1) return "has no strides or dilation";
  }
  if (p.groups % 2 != 0) return "needs an even number of channels";
  if (int64_t{std::max({p.width.in, p.width.out, kPlaneSize * kPlaneSize})} * p.groups > 1 << 28) {
    return "takes at most 2^16 channels, and 2^28 elements in an image row";
  }
  return nullptr;
}

// With labels, the scan decides on the device which tiles are cheaper for the strip kernels.
Work WorkOf(const Plan& plan, const Cut& cut, double leftovers) {
  const Problem& p = plan.p;
  const double rounds = cut.steps * plan.rounds;
  const double values = 1. * p.sets * plan.tiles_per_set * plan.slices * plan.rounds * kWarps *
                        plan.tile_height * kTileWidth;
  const double taps = std::min(p.height.taps, 2 * plan.g.src.height) * (p.width.taps + 8);
  return {{{"values", values},
           {"products", values * taps},
           {"scan", 1. * plan.scanned_tiles * p.labelled()},
           {"leftovers", leftovers},
           {"steps", rounds * (taps + 200)}},
          {{"stacks", plan.record_words * 4 > plan.label_limit * int{sizeof(LabelRecord)}}}};
}

cudaError_t Launch(Plan plan, const strip::LeftoverPlan& fallback, cudaStream_t stream) {
  const Problem& p = plan.p;
  const Buffers& b = plan.b;
  const int64_t bytes = LayOutScratch(plan);
  RR_RETURN_IF_ERROR(LaunchLabelScan(plan, stream));
  RR_RETURN_IF_ERROR((plan.kernel_grad() ? LaunchKernelGrad : LaunchGather)(plan, stream));
  if (p.labelled()) {
    Buffers rest = b;
    rest.scratch = static_cast<char*>(b.scratch) + bytes;
    return fallback.launch(rest, LeftoversOf(plan), stream);
  }
  if (PartialSums(plan) == 0) return cudaSuccess;
  return ReducePartials({p.gradient_type(), plan.partials, p.sets, plan.splits, p.kernel_size()},
                        b.dkernel, nullptr, stream);
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  Plan plan = MakePlan(p, gpu);
  const Cut cut = CutTiles(plan, gpu);
  const int64_t bytes = LayOutScratch(plan);
  if (bytes > p.batch() * plan.g.dst.pixels() * p.groups + (28 << 20)) {
    return Offer::Cannot("would need too much scratch memory");
  }
  Problem rest = p;
  rest.scratch_taken += bytes;
  const auto fallback =
      p.labelled() ? strip::PlanLeftovers(rest, gpu, LeftoversOf(plan)) : strip::LeftoverPlan{};
  const auto launch = [plan, fallback](const Buffers& b, cudaStream_t stream) {
    return Launch(WithBuffers(plan, b), fallback, stream);
  };
  return WithRepair(p, gpu,
                    {bytes + fallback.scratch_bytes, launch, WorkOf(plan, cut, fallback.products)});
}

}  // namespace
}  // namespace banded

extern const Family kBandedFamily = {"banded", banded::MakeOffer};

}  // namespace rrconv
