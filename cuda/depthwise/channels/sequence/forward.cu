// The sequence family's forward pass: one run a warp.
#include "cuda/depthwise/channels/sequence/run.cuh"

namespace rrconv::sequence {
namespace {

template <typename T, int kVector, int kWindow>
__global__ void __launch_bounds__(kThreads, kVector* kWindow > 16 ? 3 : 4)
    ForwardKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const Thread thread(plan);
  if (thread.first_run() >= plan.runs_per_set) return;
  Run<T, kVector, kWindow> run(plan, thread, thread.first_run());
  if (run.Idle(run.begin)) {
    for (void* result : {plan.b.y, plan.b.sums}) {
      if (thread.active && result) run.Clear(result, run.Output(run.begin), p.width.out);
    }
    return;
  }
  const auto bias = LoadBias<T, kVector>(p, plan.b, thread.set, run.image, thread.channel);
  float weights[kWindow][kVector];
  LoadWeights<T>(plan, thread, weights);
  run.Prime(run.begin);

#pragma unroll 1
  for (int t = run.begin; t < run.end; t += kStep) {
    Packed<T, kVector> x[kStep];
    run.LoadInputs(t, x);
    const auto matches = run.Match(t);
    run.Slide(x);
    float sums[kStep][kVector];
    Fill(bias, sums);
    Convolve(run, matches, weights, sums);
    const uint32_t stored = run.Inside(run.Output(t), p.width.out);
    if (!thread.active) continue;
    const int64_t first = int64_t{run.Output(t)} * p.groups + thread.channel;
    FinishPixels<T, /*kStartedFromBias=*/true>(
        plan, {thread.set, run.image, thread.channel, first, stored, matches.live},
        [&](auto* base, int i) { return run.Step(base, i); }, sums);
  }
}

}  // namespace

cudaError_t LaunchForward(const Plan& plan, cudaStream_t stream) {
  return EnqueueRuns<kForwardVector>(plan, stream, [](auto zero, auto vector, auto window) {
    return ForwardKernel<decltype(zero), decltype(vector)::value, decltype(window)::value>;
  });
}

}  // namespace rrconv::sequence
