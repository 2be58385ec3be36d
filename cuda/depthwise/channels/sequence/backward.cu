// The sequence family's backward pass. It computes whichever of dx, dkernel and dbias have a
// buffer.
#include "cuda/common/block_sum.cuh"
#include "cuda/depthwise/channels/sequence/run.cuh"

namespace rrconv::sequence {
namespace {

template <typename T, int kVector, int kWindow>
__global__ void __launch_bounds__(kThreads, kWindow == 32           ? 2
                                            : kVector * kWindow > 8 ? 3
                                                                    : 4)
    BackwardKernel(const __grid_constant__ Plan plan) {
  using Vector = Packed<T, kVector>;
  const Problem& p = plan.p;
  const Thread thread(plan);
  const bool activated = p.activation != Activation::kNone;
  const bool reads_x = activated || plan.b.dkernel;
  // The outputs before a run reach into its first slots.
  const int lead = WantsInputGrad(plan) ? (p.width.taps + kStep - 2) / kStep * kStep : 0;

  float weights[kWindow][kVector] = {};
  if (p.direction != Direction::kKernelGrad) LoadWeights<T>(plan, thread, weights);
  float sums[kWindow + 1][kVector] = {};  // dkernel, then dbias

  for (int index = thread.first_run(); index < plan.runs_per_set; index += plan.splits * kWarps) {
    Run<T, kVector, kWindow> run(plan, thread, index);
    if (run.Idle(run.begin - lead)) {
      if (WantsInputGrad(plan) && thread.active)
        run.Clear(plan.b.dx, run.Input(run.begin), p.width.in);
      continue;
    }
    const auto bias = LoadBias<T, kVector>(p, plan.b, thread.set, run.image, thread.channel);
    if (reads_x) run.Prime(run.begin - lead);
    float carried[kWindow - 1][kVector] = {};  // what earlier steps gave this step's slots

#pragma unroll 1
    for (int t = run.begin - lead; t < run.end; t += kStep) {
      Vector x[kStep] = {}, dy[kStep];
      run.Load(plan.g.dst, run.Output(t), dy);
      if (reads_x) run.LoadInputs(t, x);
      const auto matches = run.Match(t);
      run.Slide(x);
      float dz[kStep][kVector];
      if (activated) {
        Fill(bias, dz);
        Convolve(run, matches, weights, dz);
        PullBack<kStep * kVector>(p.activation, &dz[0][0],
                                  [&](int i) { return dy[i / kVector][i % kVector]; });
      } else {
        Widen(dy, dz);
      }

      if (WantsSums(plan) && t >= run.begin) {
        matches.ForEach([&](int i, int k) {
#pragma unroll
          for (int c = 0; c < kVector; ++c)
            sums[k][c] = fmaf(dz[i][c], run.inputs[i + k][c], sums[k][c]);
        });
#pragma unroll
        for (int i = 0; i < kStep * kVector; ++i) {
          if (TestBit(matches.live, i / kVector))
            sums[kWindow][i % kVector] += dz[i / kVector][i % kVector];
        }
      }
      if (!WantsInputGrad(plan)) continue;

      float dx[kStep + kWindow - 1][kVector] = {};
      memcpy(dx, carried, sizeof(carried));
      matches.ForEach([&](int i, int k) {
#pragma unroll
        for (int c = 0; c < kVector; ++c)
          dx[i + k][c] = fmaf(dz[i][c], weights[k][c], dx[i + k][c]);
      });
      memcpy(carried, dx + kStep, sizeof(carried));
      const uint32_t inside = run.Inside(run.Input(t), p.width.in);
      const uint32_t stored = thread.active && t >= run.begin ? inside : 0;
      const int64_t first =
          (int64_t{thread.set} * p.images + run.image) * p.width.in + run.Input(t);
      T* result = static_cast<T*>(plan.b.dx) + first * p.groups + thread.channel;
#pragma unroll
      for (int i = 0; i < kStep; ++i)
        Vector::Round(dx[i]).StoreIf(TestBit(stored, i), run.Step(result, i));
    }
  }

  if (!WantsSums(plan)) return;
  float* partials = static_cast<float*>(plan.b.scratch) +
                    (int64_t{thread.set} * plan.splits + thread.split) * SumsPerSplit(p);
  const auto row_of = [&](int k) {
    return k == kWindow ? p.width.taps : k < p.width.taps ? k : -1;
  };
  StoreBlockSums<kThreads>(plan.split, thread.slice, sums, row_of, partials);
}

}  // namespace

cudaError_t LaunchBackward(const Plan& plan, cudaStream_t stream) {
  return EnqueueRuns<kBackwardVector>(plan, stream, [](auto zero, auto vector, auto window) {
    return BackwardKernel<decltype(zero), decltype(vector)::value, decltype(window)::value>;
  });
}

}  // namespace rrconv::sequence
