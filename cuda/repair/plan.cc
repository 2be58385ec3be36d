// Plans the repair, and puts it after a family's kernels.
#include "cuda/family.h"
#include "cuda/repair/repair.h"

namespace rrconv {
namespace repair {
namespace {

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, p.direction == Direction::kInputGrad)};
  const Side& dst = plan.g.dst;
  plan.width = dst.width, plan.height = dst.height, plan.depth = dst.depth, plan.images = p.images;
  if (!p.pooled()) {  // a window of one position, so that one code serves both
    Pooling& pool = plan.p.pooling;
    pool.depth.in = dst.depth, pool.height.in = dst.height, pool.width.in = dst.width;
  }
  plan.taps_across = p.width.taps, plan.taps_down = p.height.taps;
  plan.src_per_group = plan.g.transposed ? p.out_per_group : p.in_per_group;
  plan.dst_per_group = plan.g.transposed ? p.in_per_group : p.out_per_group;
  plan.members = plan.src_per_group % 4 == 0 ? 4 : 1;
  plan.taps = p.taps(), plan.terms_per_tap = plan.src_per_group / plan.members;
  plan.terms = plan.taps * plan.terms_per_tap;
  const Axis axes[] = {p.depth, p.height, p.width};
  for (int i = 0; i < 3; ++i) plan.reach[i] = {axes[i], plan.g.transposed};
  const int neighbours = p.depthwise() ? p.groups : int{plan.dst_per_group};
  plan.run = neighbours % 8 == 0 && SizeOf(p.type) == 2 ? 8 : neighbours % 4 == 0 ? 4 : 1;
  plan.multiprocessors = gpu.multiprocessors;
  return plan;
}

cudaError_t Launch(Plan plan, cudaStream_t stream) {
  const Problem& p = plan.p;
  if (!p.sums_over_batch()) return LaunchResults(plan, stream);
  if (p.gives_dz) plan.g.dst.values = plan.b.dz;
  if (p.has_output) plan.g.dst.value_steps = p.dense_steps();
  return LaunchWeights(plan, stream);
}

}  // namespace
}  // namespace repair

Offer WithRepair(const Problem& p, const Gpu& gpu, Offer offer) {
  if (offer.cannot || p.type == ValueType::kI8) return offer;
  repair::Plan plan = repair::MakePlan(p, gpu);
  if (p.sums_over_batch()) {
    if (plan.weight_runs() > 1 << 30) return Offer::Cannot("takes at most 2^30 weights in all");
    offer.scratch_bytes = std::max(offer.scratch_bytes, plan.list_bytes());
  }
  plan.scratch_bytes = offer.scratch_bytes;
  offer.launch = [plan, launch = offer.launch](Buffers b, cudaStream_t stream) {
    RR_RETURN_IF_ERROR(repair::FindReports(b.nan_reports));
    RR_RETURN_IF_ERROR(launch(b, stream));
    return repair::Launch(WithBuffers(plan, b), stream);
  };
  return offer;
}

}  // namespace rrconv
