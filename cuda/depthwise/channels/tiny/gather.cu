// The tiny family's forward pass and input gradient. No load depends on another.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/depthwise/channels/tiny/pixel.cuh"

namespace rrconv::tiny {
namespace {

constexpr int kThreads = 128;

// Even an epilogue that does nothing would add a tenth to the shortest launches.
enum Pass { kForward, kForwardWithEpilogue, kInputGrad };

// The bias and the residual are loaded with the taps, so that no load waits for the sums.
template <typename T>
struct Outputs : BasicOutputs {
  using Vector = Packed<T, kVector>;

  Vector bias, residual;
  bool live, exists;
  T* result;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand&, F f) const {
#pragma unroll
    for (int c = 0; c < kVector; ++c) f(0, c, bias[c]);
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand&, F f) const {
#pragma unroll
    for (int c = 0; c < kVector; ++c) f(0, c, residual[c]);
  }
  __device__ __forceinline__ bool AllLive() const { return live; }
  __device__ __forceinline__ bool Live(int) const { return live; }
  __device__ __forceinline__ void Store(int, const Vector& v) const { v.StoreIf(exists, result); }
};

template <typename T, int kSpan, bool kLabelled, int kPass>
__global__ void __launch_bounds__(kThreads, 1) GatherKernel(const __grid_constant__ Args args) {
  using Vector = Packed<T, kVector>;
  constexpr bool kTransposed = kPass == kInputGrad, kEpilogue = kPass == kForwardWithEpilogue;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  int index = min(thread, args.threads - 1);
  const int vector = args.vectors.DivMod(index);
  const Pixel pixel(args, index);

  const Epilogue e = kEpilogue ? args.epilogue : Epilogue{};
  Vector bias = {}, residual = {};
  if (e.bias.data) bias = LoadVector<T>(args, e.bias, pixel.Image(e.bias), vector);
  if (e.residual.data) {
    residual = LoadVector<T>(args, e.residual, pixel.Own(args, e.residual), vector);
  }
  const int label = kLabelled ? LoadLabel(args.dst_labels, pixel.Own(args, args.dst_labels)) : 0;
  const int first_weight_row = pixel.set * args.kernel.steps.per_set * args.height.taps;

  // Every load of kRows rows is in flight before the first is used.
  constexpr int kRows = Min(kSpan, (sizeof(T) == 2 ? 28 : 15) / kSpan);
  float all_sums[1][kVector] = {}, *sums = all_sums[0];
#pragma unroll 1
  for (int top = 0; top < kSpan; top += kRows) {
    Vector values[kRows][kSpan], weights[kRows][kSpan];
    int labels[kRows][kSpan];
    Source rows[kRows], columns[kSpan];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows[i] = FindSource<kTransposed>(args.height, pixel.y, top + i);
      const int first_weight =
          (first_weight_row + min(top + i, args.height.taps - 1)) * args.width.taps;
#pragma unroll
      for (int j = 0; j < kSpan; ++j) {
        columns[j] = FindSource<kTransposed>(args.width, pixel.x, j);
        values[i][j] =
            LoadVector<T>(args, args.src, pixel.Other(args, args.src, rows[i], columns[j]), vector);
        weights[i][j] =
            LoadVector<T>(args, args.kernel, first_weight + min(j, args.width.taps - 1), vector);
        labels[i][j] = kLabelled ? LoadLabel(args.src_labels, pixel.Other(args, args.src_labels,
                                                                          rows[i], columns[j]))
                                 : 0;
      }
    }
    // To save registers, ptxas would move each load down to its use. Loads cannot pass a barrier,
    // and the sums depend on this one's result, which is 0.
    const float zero = __int_as_float(__syncthreads_count(false));
#pragma unroll
    for (int c = 0; c < kVector; ++c) sums[c] += zero;
#pragma unroll
    for (int tap = 0; tap < kRows * kSpan; ++tap) {
      const int i = tap / kSpan, j = tap % kSpan;
      const bool counts = rows[i].exists & columns[j].exists & (labels[i][j] == label);
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
        const float sum = fmaf(values[i][j][c], weights[i][j][c], sums[c]);
        sums[c] = counts ? sum : sums[c];
      }
    }
  }
  const bool live = !kLabelled || label != args.pad_label;
  T* result = static_cast<T*>(args.result) + thread * kVector;
  Finish(e, Outputs<T>{{}, bias, residual, live, thread < args.threads, result}, all_sums);
}

}  // namespace

cudaError_t LaunchGather(const Problem& p, const Args& args, cudaStream_t stream) {
  Pass wanted = p.direction == Direction::kInputGrad ? kInputGrad : kForward;
  if (p.has_bias || p.has_residual || p.activation != Activation::kNone)
    wanted = kForwardWithEpilogue;
  return WithTunedType(p.type, [&](auto zero) {
    return WithConstant<3, 5, kMaxSpan>(Span(p), [&](auto span) {
      return WithConstant<0, 1>(p.labelled(), [&](auto labelled) {
        return WithConstant<kForward, kForwardWithEpilogue, kInputGrad>(wanted, [&](auto pass) {
          return Enqueue(GatherKernel<decltype(zero), span.value, labelled.value != 0, pass.value>,
                         CeilDiv(args.threads, kThreads), kThreads, 0, stream, args);
        });
      });
    });
  });
}

}  // namespace rrconv::tiny
