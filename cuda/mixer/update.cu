// The mixer on requests from a pool of states.
#include "cuda/mixer/requests.cuh"
#include "cuda/mixer/tokens.cuh"

namespace rrconv::mixer {
namespace {

// A thread's channels of a row of the pool, whose type P is T or float.
template <typename T, typename P>
struct State {
  static constexpr int kCount = sizeof(P) / sizeof(T);
  Vector<P> vectors[kCount];

  static __device__ __forceinline__ State LoadIf(bool wanted, const P* address) {
    State state = {};
#pragma unroll
    for (int i = 0; wanted && i < kCount; ++i)
      state.vectors[i] = Vector<P>::template Load<true>(address + i * kChannels<P>);
    return state;
  }
  static __device__ __forceinline__ State Of(const Vector<T>& input) {
    if constexpr (kCount == 1) {
      return {{input}};
    } else {
      Floats<T> values;
      ForEachChannel<T>([&](int c) { values[c] = input[c]; });
      return {{Vector<P>::Round(values), Vector<P>::Round(values + kChannels<P>)}};
    }
  }
  __device__ __forceinline__ float operator[](int c) const {
    return vectors[c / kChannels<P>][c % kChannels<P>];
  }
  __device__ __forceinline__ void Store(P* address) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i].Store(address + i * kChannels<P>);
  }
};

template <typename T>
__device__ __forceinline__ Vector<T> LoadRow(const Columns& array, int token, int channel) {
  return Vector<T>::LoadIf(array.data, Row<T>(array, token, channel));
}

template <typename T>
__device__ __forceinline__ Vector<T> Gated(const Mixer& m, const Vector<T>& x,
                                           const Vector<T>& gate) {
  return m.in_gate.data ? Product<T>(x, gate) : x;
}

// Everything that does not depend on the slot is loaded first, since decoding is all latency.
template <typename T, typename P>
__device__ __forceinline__ void ServeHead(const Update& u, int index, int channel, bool active) {
  const Request request(u, index);
  if (!active || request.length() == 0) return;
  Vector<T> x, in_gate, out_gate, skip;
  const auto load_token = [&](int token) {
    x = LoadRow<T>(u.x, token, channel), in_gate = LoadRow<T>(u.in_gate, token, channel);
    out_gate = LoadRow<T>(u.out_gate, token, channel), skip = LoadRow<T>(u.skip, token, channel);
  };
  load_token(request.begin);
  const Parameters<T> parameters(u, channel);
  const bool served = IsServed(u, request.slot, request.begin, request.end);
  P* state = static_cast<P*>(u.pool) + int64_t{served ? request.slot : 0} * u.history * u.channels +
             channel;
  const auto old_row = [&](int row, bool wanted) {
    return State<T, P>::LoadIf(wanted && served && row >= 0,
                               Advance(state, row, u.channels * sizeof(P)));
  };
  State<T, P> window[kTaps];  // the latest input last
#pragma unroll
  for (int back = 1; back < kTaps; ++back)
    window[kTaps - back] = old_row(request.kept - back, back <= u.history);

#pragma unroll 1
  for (int position = 0; position < request.head_length(u); ++position) {
    if (position > 0) load_token(request.begin + position);
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) window[i] = window[i + 1];
    window[kTaps - 1] = State<T, P>::Of(Gated<T>(u, x, in_gate));
    Floats<T> sums;
    ForEachChannel<T>([&](int c) { sums[c] = parameters.bias[c]; });
#pragma unroll
    for (int back = kTaps - 1; back >= 0; --back) {
      if (back >= u.window || back > position + request.kept) continue;
      ForEachChannel<T>([&](int c) {
        sums[c] = fmaf(window[kTaps - 1 - back][c], parameters.weights[back][c], sums[c]);
      });
    }
    Activate<kChannels<T>>(u.activation, sums);
    if (u.out_gate.data) ForEachChannel<T>([&](int c) { sums[c] *= out_gate[c]; });
    if (u.skip.data) ForEachChannel<T>([&](int c) { sums[c] += skip[c]; });
    (served ? Vector<T>::Round(sums) : Vector<T>{})
        .Store(Row<T>({u.y, u.channels}, request.begin + position, channel));
  }
  if (!served) return;

  // The window holds the new state, unless tokens follow the head or the history is longer.
  if (request.length() == request.head_length(u) && u.history < kTaps) {
#pragma unroll
    for (int back = 0; back < kTaps - 1; ++back) {
      if (back < u.history)
        window[kTaps - 1 - back].Store(
            Advance(state, u.history - 1 - back, u.channels * sizeof(P)));
    }
    return;
  }
  // Rows move in the order that reads each before it is overwritten.
  const int shift = request.shift(u);
#pragma unroll 1
  for (int done = 0; done < u.history; done += kGroup) {
    const auto row_of = [&](int i) { return shift >= 0 ? done + i : u.history - 1 - done - i; };
    State<T, P> rows[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int row = row_of(i) + shift,
                token = request.begin + Min(Max(row - request.kept, 0), request.length() - 1);
      const Vector<T> input =
          Gated<T>(u, LoadRow<T>(u.x, token, channel), LoadRow<T>(u.in_gate, token, channel));
      rows[i] = old_row(row, row < request.kept && done + i < u.history);
      if (row >= request.kept) rows[i] = State<T, P>::Of(input);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (done + i < u.history) rows[i].Store(Advance(state, row_of(i), u.channels * sizeof(P)));
    }
  }
}

// Blocks are numbered (item, slice). The first items are the requests' heads, and with kRagged the
// rest are runs of tokens.
template <typename T, typename P, bool kRagged>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    UpdateKernel(const __grid_constant__ Update u, FastDivisor slices, int run_length,
                 const __grid_constant__ RingLayout layout) {
  int item = blockIdx.x;
  bool active;
  const int channel = ThreadChannel<T>(u, slices.DivMod(item), active);
  if constexpr (!kRagged) __builtin_assume(u.cumulative_lengths == nullptr);
  if (!kRagged || item < u.requests) return ServeHead<T, P>(u, item, channel, active);
  int first = (item - u.requests) * run_length;
  const Span span = {0, first, Min(first + run_length, u.tokens), channel};
  WalkForward<T>(u, layout, span, active, static_cast<const T*>(nullptr), 0, [&] {
    const BodyTokens body(u, first);
    TokenMasks masks;
#pragma unroll
    for (int back = 0; back < kTaps; ++back) masks.counts[back] = back < u.window ? body.served : 0;
    masks.stored = ~body.heads & __ballot_sync(kAllLanes, first + threadIdx.x % 32 < span.end);
    first += 32;
    return masks;
  });
}

}  // namespace

cudaError_t LaunchUpdate(const Update& u, const Gpu& gpu, cudaStream_t stream) {
  const int slices = Slices(u.channels, u.type);
  const int64_t filling = int64_t{u.tokens} * slices * kThreads / gpu.threads();
  const int run_length = RoundUp(std::clamp<int64_t>(filling, kGroup, kLongestForwardRun), kGroup);
  const bool ragged = u.cumulative_lengths != nullptr;
  RingLayout layout(u, u.skip, kForwardGroups);
  if (!ragged) layout.bytes = 0;
  const int64_t items = u.requests + (ragged ? CeilDiv(u.tokens, run_length) : 0);
  return WithTunedType(u.type, [&](auto zero) {
    return WithConstant<0, 1>(ragged, [&](auto is_ragged) {
      using T = decltype(zero);
      const auto kernel = u.pool_type == u.type ? UpdateKernel<T, T, is_ragged.value>
                                                : UpdateKernel<T, float, is_ragged.value>;
      return EnqueueRings(kernel, items * slices, layout, stream, u, FastDivisor(slices),
                          run_length);
    });
  });
}

}  // namespace rrconv::mixer
