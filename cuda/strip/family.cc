// Plans the strip family's launches.
#include "cuda/family.h"

#include <numeric>

#include "cuda/common/depthwise.h"
#include "cuda/common/reduce.h"
#include "cuda/strip/strip.h"

namespace rrconv {
namespace strip {
namespace {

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
  plan.chunk_phases = transposed ? 1 : std::min(tap_step, p.width.taps);
  plan.chunk_blocks = CeilDiv(taps, plan.chunk_width);
  plan.chunks = p.depth.taps * plan.chunk_phases * plan.chunk_blocks;

  const Steps down = StepsAlong(p.height, transposed);
  plan.row_tap_step = transposed ? down.tap : 1;
  plan.row_src_step = transposed ? down.src : p.height.dilation;
  plan.rows = CeilDiv(p.height.taps, std::abs(plan.row_tap_step));
  plan.mask_rows = p.labelled() ? plan.rows : 1;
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

void CutPasses(Plan& plan) {
  const Problem& p = plan.p;
  const int64_t activation_bytes = p.batch() * plan.g.dst.pixels() * p.groups * SizeOf(p.type);
  const int64_t table_bytes =
      std::min<int64_t>(activation_bytes + (32 << 20) - plan.leftovers.scratch_bytes, 1 << 30);
  const int64_t strips =
      std::max<int64_t>(table_bytes / (plan.chunks * (sizeof(Entry) + MaskBytes(plan))), 1);
  const int64_t passes = CeilDiv(plan.strips_per_set, strips);
  plan.strips_per_pass = CeilDiv(plan.strips_per_set, passes);
  plan.sets_per_pass = std::clamp<int64_t>(strips / plan.strips_per_set, 1, p.sets);
}

void CutKernelGrad(Plan& plan) {
  constexpr int kShortestRun = 4;
  const Problem& p = plan.p;
  // Even out the row groups, so that no block holds mostly idle threads.
  const int chunk_rows = plan.chunks * plan.rows;
  plan.row_groups = CeilDiv(chunk_rows, plan.split.rows);
  plan.split.rows = CeilDiv(chunk_rows, plan.row_groups);
  const int64_t threads = int64_t{plan.sets_per_pass} * chunk_rows * plan.split.vectors;
  const int64_t bytes = plan.sets_per_pass * p.kernel_size() * sizeof(float);
  plan.splits =
      std::max<int64_t>(std::min({CeilDiv(kThreadsToFillDevice, threads), kPartialSumBytes / bytes,
                                  int64_t{plan.strips_per_pass / kShortestRun}}),
                        1);
  plan.direct =
      plan.splits == 1 && plan.leftovers.splits == 0 && plan.strips_per_pass == plan.strips_per_set;
}

Plan MakePlan(const Problem& p, const Buffers& b, const Leftovers& leftovers) {
  Plan plan = {p, b, Gather(p, b, p.direction == Direction::kInputGrad), leftovers};
  const bool kernel_grad = p.direction == Direction::kKernelGrad;
  plan.vector = p.groups % 2 == 0 ? 2 : 1;
  plan.split =
      ChannelSplit(p.groups / plan.vector, 32, kernel_grad ? kKernelGradThreads : kGatherThreads);
  plan.direct = true;
  CutWindow(plan);
  CutImages(plan);
  CutPasses(plan);
  if (kernel_grad) CutKernelGrad(plan);
  return plan;
}

struct ScratchLayout {
  size_t masks, partials, end;

  explicit ScratchLayout(const Plan& plan) {
    const size_t entries = size_t{1} * plan.sets_per_pass * plan.strips_per_pass * plan.chunks;
    const size_t sums = plan.direct ? 0 : plan.p.kernel_size() * plan.sets_per_pass * plan.splits;
    masks = entries * sizeof(Entry);
    partials = masks + entries * MaskBytes(plan);
    end = partials + sums * sizeof(float);
  }
};

const char* Refusal(const Problem& p) {
  if (p.direction == Direction::kBackward) return "has no fused backward pass";
  if (const char* refusal = DepthwiseRefusal(p)) return refusal;
  if (p.height.taps > UINT16_MAX || p.taps() > 1 << 24) {
    return "takes at most 65535 kernel rows and 2^24 taps";
  }
  // Steps between columns are 32-bit byte counts, and positions along an axis are 32-bit too.
  for (const Axis& axis : {p.height, p.width}) {
    const int64_t step = std::lcm<int64_t>(axis.stride, axis.dilation);
    if (step > 1 << 20 || step * p.groups * SizeOf(p.type) > INT32_MAX) {
      return "has strides or dilations too large for its 32-bit steps";
    }
  }
  return nullptr;
}

}  // namespace

size_t ScratchBytes(const Problem& p, const Leftovers& leftovers) {
  return ScratchLayout(MakePlan(p, {}, leftovers)).end;
}

cudaError_t Launch(const Problem& p, const Buffers& b, const Leftovers& leftovers,
                   cudaStream_t stream) {
  Plan plan = MakePlan(p, b, leftovers);
  const ScratchLayout layout(plan);
  char* scratch = static_cast<char*>(b.scratch);
  plan.entries = reinterpret_cast<Entry*>(scratch);
  plan.masks = reinterpret_cast<uint4*>(scratch + layout.masks);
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
    char* result = static_cast<char*>(b.dkernel) + set * p.kernel_size() * SizeOf(p.type);
    Partials partials = {p.type, plan.partials, sets, plan.splits, p.kernel_size()};
    partials.written = leftovers.any;
    partials.more_sums = leftovers.partials + set * p.kernel_size() * leftovers.splits;
    partials.more_splits = leftovers.splits;
    RR_RETURN_IF_ERROR(ReducePartials(partials, result, nullptr, stream));
  }
  return cudaSuccess;
}

}  // namespace strip

extern const Family kStripFamily = {"strip", strip::Refusal,
                                    [](const Problem& p) { return strip::ScratchBytes(p, {}); },
                                    [](const Problem& p, const Buffers& b, cudaStream_t stream) {
                                      return strip::Launch(p, b, {}, stream);
                                    }};

}  // namespace rrconv
