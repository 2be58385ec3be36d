// Compares the labels for the diagonal family. A thread makes one mask.
#include "cuda/depthwise/mma/diagonal/track.cuh"

namespace rrconv::diagonal {
namespace {

template <typename Label, int kDepth, int kSide, int kStride, bool kFloats>
__global__ void __launch_bounds__(kThreads) MaskKernel(const __grid_constant__ Plan plan) {
  constexpr Window kWindow = {kDepth, kSide, kStride};
  const Side &src = plan.g.src, &dst = plan.g.dst;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= plan.mask_count()) return;
  int set = index / kRun;
  const int step = plan.steps.DivMod(set);
  const Run run(plan, plan.runs_per_set.DivMod(set));
  const int x = run.x + index % kRun;

  const Label* sources = static_cast<const Label*>(src.labels) + src.first_label(set, run.image);
  Label seen[kWindow.columns()];
  uint32_t existing = 0;
  uint64_t spread_existing = 0;  // the same in the order of float32
#pragma unroll
  for (int column = 0; column < kWindow.columns(); ++column) {
    const int line = column / kSide, from_z = run.z + line / kStride - plan.before_depth;
    const int y = step * kStride + line % kStride - plan.before_height;
    const int from_x = x * kStride + column % kSide - plan.before_width;
    const bool exists =
        InRange(from_z, src.depth) && InRange(y, src.height) && InRange(from_x, src.width);
    seen[column] = exists ? __ldg(sources + (from_z * src.height + y) * src.width + from_x) : 0;
    existing |= uint32_t{exists} << column;
    if (kFloats) spread_existing |= uint64_t{exists} << kWindow.FloatBit(0, column);
  }
  const Label* own = static_cast<const Label*>(dst.labels) + dst.first_label(set, run.image);
  uint64_t mask = 0;
  uint32_t in_any = 0, in_all = existing;
#pragma unroll
  for (int age = 0; age < kWindow.ages(); ++age) {
    const bool exists = InRange(step - age, dst.height) && x < dst.width;
    const Label label = exists ? __ldg(own + (run.z * dst.height + step - age) * dst.width + x) : 0;
    uint32_t matches = 0;
    uint64_t spread = 0;
#pragma unroll
    for (int column = 0; column < kWindow.columns(); ++column) {
      if (seen[column] != label) continue;
      matches |= 1u << column;
      if (kFloats) spread |= uint64_t{1} << kWindow.FloatBit(0, column);
    }
    if (!exists || IsPad(plan.p, label)) continue;
    mask |= kFloats ? (spread & spread_existing) << age
                    : uint64_t{matches & existing} << kWindow.Bit(age, 0);
    mask |= uint64_t{age == 0} << kLiveBit | uint64_t{age == kWindow.ages() - 1} << kOldestLiveBit;
    in_any |= matches & existing, in_all &= matches;
  }
  if (!kFloats && plan.votes) {
    // Padding may hold NaN, which even a result that is dropped would report.
    bool skips = in_all != existing;
#pragma unroll
    for (int column = 0; column < kWindow.columns(); ++column)
      skips |= IsPad(plan.p, seen[column]) && TestBit(existing, column);
    mask |= uint64_t{in_any} << kWindow.Bit(kWindow.ages(), 0);
    mask |= uint64_t{(in_any & ~in_all) != 0} << kRowsDifferBit | uint64_t{skips} << kSkipsBit;
  }
  plan.masks()[index] = mask;
}

}  // namespace

cudaError_t LaunchMasks(const Plan& plan, cudaStream_t stream) {
  return WithWindow(plan, [&](auto depth, auto side, auto stride) {
    const auto choose = [&](auto label) {
      constexpr int kDepth = decltype(depth)::value, kSide = decltype(side)::value,
                    kStride = decltype(stride)::value;
      return plan.has_floats() ? MaskKernel<decltype(label), kDepth, kSide, kStride, kStride == 1>
                               : MaskKernel<decltype(label), kDepth, kSide, kStride, false>;
    };
    const auto kernel = plan.p.labels == LabelType::kInt64 ? choose(int64_t{}) : choose(int32_t{});
    return Enqueue(kernel, CeilDiv(plan.mask_count(), kThreads), kThreads, 0, stream, plan);
  });
}

}  // namespace rrconv::diagonal
