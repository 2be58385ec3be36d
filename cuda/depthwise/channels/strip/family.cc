// Plans the strip family's launches.
#include "cuda/family.h"

#include <numeric>
#include <utility>

#include "cuda/common/reduce.h"
#include "cuda/depthwise/channels/strip/strip.h"
#include "cuda/depthwise/limits.h"

namespace rrconv {
namespace strip {
namespace {

constexpr int64_t kMostWeightUnits = (24 << 20) / sizeof(uint4);

Steps StepsAlong(const Axis& axis, bool transposed) {
  const int common = std::gcd(axis.stride, axis.dilation);
  const int out = axis.dilation / common, tap = axis.stride / common, in = out * axis.stride;
  return transposed ? Steps{in, -tap, out} : Steps{out, tap, in};
}

// The compiled width that covers `taps` taps with the fewest instructions.
int ChunkWidth(int taps, std::initializer_list<int> widths) {
  const auto cost = [&](int width) { return CeilDiv(taps, width) * (width + 2); };
  return *std::min_element(widths.begin(), widths.end(),
                           [&](int a, int b) { return cost(a) < cost(b); });
}

void CutWindow(Plan& plan) {
  const Problem& p = plan.p;
  const bool transposed = plan.g.transposed;
  plan.across = StepsAlong(p.width, transposed);
  const int tap_step = std::abs(plan.across.tap);
  const int taps = CeilDiv(p.width.taps, tap_step);
  plan.chunk_width = plan.vector == 2 ? ChunkWidth(taps, {RR_STRIP_PAIR_WIDTHS})
                                      : ChunkWidth(taps, {RR_STRIP_SINGLE_WIDTHS});
  // An input pixel is reached by one phase of the taps, an output pixel by all.
  plan.line_phases = std::min(tap_step, p.width.taps);
  plan.chunk_phases = transposed ? FastDivisor(1) : plan.line_phases;
  plan.chunk_blocks = CeilDiv(taps, plan.chunk_width);
  plan.chunks = p.depth.taps * plan.chunk_phases * plan.chunk_blocks;

  const Steps down = StepsAlong(p.height, transposed);
  plan.row_tap_step = transposed ? down.tap : 1;
  plan.row_src_step = transposed ? down.src : p.height.dilation;
  plan.row_pixels = int64_t{plan.row_src_step} * plan.g.src.width;
  plan.src_pitch = plan.row_pixels * plan.src_channels;
  plan.rows = CeilDiv(p.height.taps, std::abs(plan.row_tap_step));
  plan.mask_rows = p.labelled() ? plan.rows : 1;
}

void LayOutWeights(Plan& plan) {
  const Problem& p = plan.p;
  plan.line_loads = CeilDiv(plan.chunk_width * plan.vector * SizeOf(p.type), sizeof(uint4));
  plan.line_slices = CeilDiv(plan.split.vectors, 32);
  plan.kernel_rows = p.depth.taps * p.height.taps;
  const int64_t line_size = int64_t{32} * plan.line_slices * plan.line_loads;
  const int64_t row_size = line_size * plan.line_phases * plan.chunk_blocks;
  plan.line_size = line_size;
  plan.weight_pitch = row_size * plan.row_tap_step;
  plan.weights_per_set = row_size * plan.kernel_rows;
}

void CutImages(Plan& plan) {
  const Side& dst = plan.g.dst;
  plan.dst_height = dst.height;
  plan.dst_depth = dst.depth;
  plan.strip_phases = std::min(plan.across.dst, dst.width);
  plan.strip_blocks = CeilDiv(CeilDiv(dst.width, plan.across.dst), kStrip);
  plan.strips_per_set =
      plan.p.images * dst.depth * dst.height * plan.strip_phases * plan.strip_blocks;
}

int64_t MaskBytes(const Plan& plan) {
  return plan.mask_rows * MaskVectors(plan.chunk_width) * sizeof(uint4);
}

void CutPasses(Plan& plan, int64_t budget) {
  const Problem& p = plan.p;
  const int64_t table_bytes = std::min<int64_t>(budget, 1 << 30);
  const int64_t strips =
      std::max<int64_t>(table_bytes / (plan.chunks * (sizeof(Entry) + MaskBytes(plan))), 1);
  const int64_t passes = CeilDiv(plan.strips_per_set, strips);
  plan.strips_per_pass = CeilDiv(plan.strips_per_set, passes);
  plan.sets_per_pass = std::clamp<int64_t>(strips / plan.strips_per_set, 1, p.sets);
  if (plan.weights_per_set == 0) return;
  plan.sets_per_pass =
      std::clamp<int64_t>(kMostWeightUnits / plan.weights_per_set, 1, plan.sets_per_pass);
}

void CutKernelGrad(Plan& plan) {
  constexpr int kShortestRun = 4, kLongRun = 64;
  const Problem& p = plan.p;
  const int64_t chunk_rows = plan.chunks * plan.rows;
  const auto splits_for = [&](int blocks_per_multiprocessor) {
    const int64_t blocks = int64_t{plan.multiprocessors} * blocks_per_multiprocessor;
    return blocks / (int64_t{plan.sets_per_pass} * plan.split.slices) * plan.split.rows /
           chunk_rows;
  };
  // Labels make some blocks finish early, and several waves of blocks even that out. But each block
  // writes partial sums, so where its run of strips would be short, one full wave is better. A
  // multiprocessor runs 3 or 4 blocks at once, so giving it 12 makes whole waves in both cases.
  const int blocks_per_sm = BlocksPerSm(SizeOf(p.type) * plan.vector, plan.chunk_width);
  const int64_t one_wave = splits_for(blocks_per_sm), several = splits_for(12);
  const bool fills_wave = 12 * one_wave >= 0.9 * blocks_per_sm * several && one_wave > 0;
  const int64_t wanted =
      fills_wave && several * kLongRun > plan.strips_per_pass ? one_wave : several;
  const int64_t bytes = plan.sets_per_pass * p.kernel_size() * sizeof(float);
  plan.splits = std::max<int64_t>(
      std::min({wanted, kPartialSumBytes / bytes, int64_t{plan.strips_per_pass / kShortestRun}}),
      1);
  plan.row_groups = CeilDiv(plan.splits * chunk_rows, plan.split.rows);
  plan.direct =
      plan.splits == 1 && plan.leftovers.splits == 0 && plan.strips_per_pass == plan.strips_per_set;
}

Problem WithFiltersAsGroups(Problem p) {
  p.groups *= std::exchange(p.out_per_group, 1);
  return p;
}

Plan MakePlan(const Problem& p, const Gpu& gpu, const Leftovers& leftovers) {
  const bool transposed = p.direction == Direction::kInputGrad;
  Plan plan = {WithFiltersAsGroups(p), {}, Gather(p, {}, transposed), leftovers};
  plan.multiprocessors = gpu.multiprocessors;
  const bool kernel_grad = p.direction == Direction::kKernelGrad;
  plan.filters = p.out_per_group;
  plan.src_channels = transposed ? p.out_channels() : p.groups;
  plan.vector = plan.src_channels == p.out_channels() && plan.src_channels % 2 == 0 ? 2 : 1;
  // The lanes that add up a channel's filters stay together.
  const int team = transposed ? CeilDiv(p.out_per_group, 2) : 1;
  plan.split = ChannelSplit(p.out_channels() / plan.vector / team, 32 / team,
                            (kernel_grad ? kKernelGradThreads : kGatherThreads) / team);
  plan.split.vectors *= team, plan.split.lanes = plan.split.lanes * team;
  plan.direct = true;
  CutWindow(plan);
  if (!kernel_grad) LayOutWeights(plan);
  CutImages(plan);
  CutPasses(plan, TableBudget(p));
  if (kernel_grad) CutKernelGrad(plan);
  return plan;
}

struct ScratchLayout {
  size_t masks, weights, partials, end;

  explicit ScratchLayout(const Plan& plan) {
    const size_t entries = size_t{1} * plan.sets_per_pass * plan.strips_per_pass * plan.chunks;
    const size_t sums = plan.direct ? 0 : plan.p.kernel_size() * plan.sets_per_pass * plan.splits;
    masks = entries * sizeof(Entry);
    weights = masks + entries * MaskBytes(plan);
    partials = weights + plan.sets_per_pass * plan.weights_per_set * sizeof(uint4);
    end = partials + sums * sizeof(float);
  }
};

const char* Limits(const Problem& p) {
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (p.in_per_group > 1) return "needs one input channel per group";
  if (const char* limit = DepthwiseLimits(WithFiltersAsGroups(p))) return limit;
  const bool adds_filters = p.direction == Direction::kInputGrad && !p.depthwise();
  if (adds_filters && (64 % p.out_per_group != 0 || p.finishes_input_grad())) {
    return "adds up only 2, 4, 8, 16, 32 or 64 filters of a channel, and without an epilogue";
  }
  if (p.height.taps > UINT16_MAX || p.taps() > 1 << 24) {
    return "takes at most 65535 kernel rows and 2^24 taps";
  }
  // Steps between columns are 32-bit byte counts, and positions along an axis are 32-bit too.
  for (const Axis& axis : {p.height, p.width}) {
    const int64_t step = std::lcm<int64_t>(axis.stride, axis.dilation);
    if (step > 1 << 20 || step * p.out_channels() * SizeOf(p.type) > INT32_MAX) {
      return "has strides or dilations too large for its 32-bit steps";
    }
  }
  return nullptr;
}

cudaError_t Launch(Plan plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  const Buffers& b = plan.b;
  const Leftovers& leftovers = plan.leftovers;
  const ScratchLayout layout(plan);
  char* scratch = static_cast<char*>(b.scratch);
  plan.entries = reinterpret_cast<Entry*>(scratch);
  plan.masks = reinterpret_cast<uint4*>(scratch + layout.masks);
  plan.weights = reinterpret_cast<uint4*>(scratch + layout.weights);
  plan.partials = reinterpret_cast<float*>(scratch + layout.partials);

  const auto compute = p.direction == Direction::kKernelGrad ? LaunchKernelGrad : LaunchGather;
  for (int set = 0; set < p.sets; set += plan.sets_per_pass) {
    const int sets = std::min(plan.sets_per_pass, p.sets - set);
    for (int strip = 0; strip < plan.strips_per_set; strip += plan.strips_per_pass) {
      const Pass pass = {set, sets, strip,
                         std::min(plan.strips_per_pass, plan.strips_per_set - strip)};
      RR_RETURN_IF_ERROR(LaunchTable(plan, pass, stream));
      RR_RETURN_IF_ERROR(compute(plan, pass, stream));
    }
    if (plan.direct) continue;
    char* result =
        static_cast<char*>(b.dkernel) + set * p.kernel_size() * SizeOf(p.gradient_type());
    Partials partials = {p.gradient_type(), plan.partials, sets, plan.splits, p.kernel_size()};
    partials.written = reinterpret_cast<const int*>(leftovers.share);
    partials.more_sums = leftovers.partials + set * p.kernel_size() * leftovers.splits;
    partials.more_splits = leftovers.splits;
    RR_RETURN_IF_ERROR(ReducePartials(partials, result, nullptr, stream));
  }
  return cudaSuccess;
}

// Rows of the window that lie outside the image are skipped, and so are many taps with labels.
Work WorkOf(const Plan& plan) {
  const Problem& p = plan.p;
  const bool kernel_grad = p.direction == Direction::kKernelGrad;
  const double strips = 1. * p.sets * plan.strips_per_set;
  const double threads = strips * plan.split.slices * plan.split.lanes;
  const double height = plan.g.src.height, reach = std::min<double>(plan.rows, 2 * height);
  const double lines = plan.chunks * reach * (1 - reach / 4 / height);
  const double passes =
      CeilDiv(p.sets, plan.sets_per_pass) * CeilDiv(plan.strips_per_set, plan.strips_per_pass);
  const double in_turn = kernel_grad ? passes * CeilDiv(plan.strips_per_pass, plan.splits) : lines;
  return {{{"start", passes},
           {"table", strips * plan.chunks * plan.mask_rows * Columns(plan.chunk_width)},
           {"values", threads * kStrip},
           {"loads", threads * lines * Columns(plan.chunk_width)},
           {"products", threads * lines * kStrip * plan.chunk_width},
           {"steps", in_turn * Columns(plan.chunk_width)}},
          {{"scalar", plan.vector == 1},
           {"multiplier", plan.filters > 1},
           {"narrow", std::log2(32. / plan.split.lanes)},
           {"cramped", p.labelled() * std::min(reach / height, 0.5)}}};
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const Plan plan = MakePlan(p, gpu, {});
  if (plan.weights_per_set > 1 << 26) {
    return Offer::Cannot("would need over 1 GiB for its copy of the kernel");
  }
  return OfferToLaunch(plan, Launch, WorkOf(plan), ScratchLayout(plan).end);
}

}  // namespace

LeftoverPlan PlanLeftovers(const Problem& p, const Gpu& gpu, const Leftovers& layout) {
  const Plan plan = MakePlan(p, gpu, layout);
  const auto launch = [plan](const Buffers& b, const Leftovers& leftovers, cudaStream_t stream) {
    Plan bound = WithBuffers(plan, b);
    bound.leftovers = leftovers;
    return Launch(bound, stream);
  };
  return {ScratchLayout(plan).end, launch, WorkOf(plan).counts.at("products")};
}

}  // namespace strip

extern const Family kStripFamily = {"strip", strip::MakeOffer,
                                    kPixelFactors | kInputGradEpilogue | kKeptSums};

}  // namespace rrconv
