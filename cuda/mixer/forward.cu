// The mixer's forward pass on rows of packed documents.
#include "cuda/mixer/rows.cuh"

namespace rrconv::mixer {
namespace {

template <typename T, bool kHasTokenTaps>
__global__ void __launch_bounds__(kThreads,
                                  ForwardBlocksPerSm(kHasTokenTaps ? kTokenTaps : kSomeOptions))
    ForwardKernel(const __grid_constant__ PackedMixer m, const __grid_constant__ Runs runs,
                  const __grid_constant__ RingLayout layout) {
  int index = blockIdx.x;
  const auto lane = Lane<T>::template Of<true>(m, runs.slices, runs.slices.count.DivMod(index));
  const Span span = FindSpan<true>(m, runs, index);
  WalkForward<kHasTokenTaps>(m, layout, lane, span, m.past, m.past_count(),
                             LabelReader(m, span, span.begin, span.end));
}

}  // namespace

cudaError_t LaunchForward(const PackedMixer& m, const Runs& runs, cudaStream_t stream) {
  return WithTunedType(m.type, [&](auto zero) {
    using T = decltype(zero);
    const RingLayout layout(m, false);
    return Enqueue(m.token_kernel ? ForwardKernel<T, true> : ForwardKernel<T, false>,
                   int64_t{m.rows} * runs.per_strand * runs.phases * runs.slices.count, kThreads,
                   layout.bytes, stream, m, runs, layout);
  });
}

}  // namespace rrconv::mixer
