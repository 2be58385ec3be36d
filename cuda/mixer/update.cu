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

// A thread's channels of a request's slot.
template <typename T, typename P>
struct Slot {
  const Update& u;
  P* first;

  __device__ __forceinline__ P* operator[](int row) const {
    return Advance(first, row, u.channels * sizeof(P));
  }
  // Zeros before its first row.
  __device__ __forceinline__ State<T, P> LoadIf(bool wanted, int row) const {
    return State<T, P>::LoadIf(wanted && row >= 0, (*this)[row]);
  }
};

// The rows that stay move in the order that reads each before it is overwritten. New ones follow.
template <typename T, typename P>
__device__ __forceinline__ void AdvanceState(const Update& u, const Request& request,
                                             const Slot<T, P>& slot, int channel) {
  constexpr int kTogether = 8;
  const int shift = request.shift(u), staying = Max(u.history - request.length(), 0);
#pragma unroll 1
  for (int done = 0; done < staying; done += kTogether) {
    const auto row_of = [&](int i) { return shift >= 0 ? done + i : staying - 1 - done - i; };
    State<T, P> rows[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      rows[i] = slot.LoadIf(done + i < staying, row_of(i) + shift);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (done + i < staying) rows[i].Store(slot[row_of(i)]);
    }
  }
#pragma unroll 1
  for (int done = staying; done < u.history; done += kGroup) {
    Vector<T> x[kGroup], gates[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int token = request.end - Max(u.history - done - i, 1);
      x[i] = LoadRow<T>(u.x, token, channel), gates[i] = LoadRow<T>(u.in_gate, token, channel);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (done + i < u.history) State<T, P>::Of(Gated<T>(u, x[i], gates[i])).Store(slot[done + i]);
    }
  }
}

// Takes every `shares`-th token of a head. What does not depend on the slot is loaded first, since
// decoding is all latency.
template <typename P, bool kRagged, Options kOptions, typename T>
__device__ __forceinline__ void ServeHead(const Update& u, const Lane<T>& lane, int index,
                                          int share, int shares) {
  const Request request(u, index, kRagged);
  constexpr bool kHasOptions = kOptions != kNoOptions;
  const int dilation = kHasOptions ? u.dilation : 1;
  if (request.length() <= share) return;
  const int channel = lane.channel;
  Vector<T> x[kTaps], in_gates[kTaps], out_gate, skip;
  TokenTaps<T, kOptions == kTokenTaps> taps;
  int places[kTaps];  // of the inputs in the request, by how far back they are
  const auto load_token = [&](int position) {
#pragma unroll
    for (int back = 0; back < kTaps; ++back) {
      places[back] = back == 0                ? position
                     : kRagged && kHasOptions ? u.Before(request.begin, places[back - 1], dilation)
                                              : position - back * dilation;
      if (back > 0 && !kRagged) continue;
      const int token = request.begin + Max(places[back], 0);
      x[back] = LoadRow<T>(u.x, token, channel),
      in_gates[back] = LoadRow<T>(u.in_gate, token, channel);
    }
    const int token = request.begin + position;
    out_gate = LoadRow<T>(u.out_gate, token, channel), skip = LoadRow<T>(u.skip, token, channel);
    taps.Load(u, lane, token, true);
  };
  load_token(share);
  const Parameters<T> parameters(u, channel);
  const bool served = IsServed(u, request.slot, request.begin, request.end);
  const Slot<T, P> slot = {u, static_cast<P*>(u.pool) +
                                  int64_t{served ? request.slot : 0} * u.history * u.channels +
                                  channel};

  State<T, P> inputs[kTaps];
  const auto is_new = [&](int back) { return back == 0 || (kRagged && places[back] >= 0); };
  const auto load_state = [&] {
#pragma unroll
    for (int back = 1; back < kTaps; ++back)
      inputs[back] = slot.LoadIf(served && !is_new(back), request.kept + places[back]);
  };
  load_state();

#pragma unroll 1
  for (int position = share; position < request.head_length; position += shares) {
    if (position > share) load_token(position), load_state();
    Floats<T> sums;
    ForEachChannel<T>([&](int c) { sums[c] = parameters.bias[c]; });
#pragma unroll
    for (int back = kTaps - 1; back >= 0; --back) {
      if (is_new(back)) inputs[back] = State<T, P>::Of(Gated<T>(u, x[back], in_gates[back]));
      if (back >= u.window || request.kept + places[back] < 0) continue;
      ForEachChannel<T>([&](int c) {
        sums[c] = fmaf(inputs[back][c], taps.AddedTo(parameters.weights[back][c], back), sums[c]);
      });
    }
    Activate<kChannels<T>>(u.activation, sums);
    if (u.out_gate.data) ForEachChannel<T>([&](int c) { sums[c] *= out_gate[c]; });
    if (u.skip.data) ForEachChannel<T>([&](int c) { sums[c] += skip[c]; });
    if (lane.has_head) lane.ScaleToUnitLength(u.epsilon, sums);
    (served ? Vector<T>::Round(sums) : Vector<T>{})
        .StoreIf(lane.active, Row<T>(lane.output, request.begin + position, channel));
  }
  if (!served || !lane.active || (kHasOptions && u.parents)) return;

  // The last token's inputs are the new state, unless that reaches further or tokens follow.
  if (request.length() > request.head_length || u.history >= kTaps || dilation > 1)
    return AdvanceState(u, request, slot, channel);
#pragma unroll
  for (int back = 0; back < kTaps - 1; ++back) {
    if (back < u.history) inputs[back].Store(slot[u.history - 1 - back]);
  }
}

// Blocks are numbered (item, slice). The first items are (request, share) for the heads, and with
// kRagged the rest are (run, phase) for the bodies.
template <typename T, typename P, bool kRagged, Options kOptions>
__global__ void __launch_bounds__(kThreads, ForwardBlocksPerSm(kOptions))
    UpdateKernel(const __grid_constant__ Update u, int shares, const __grid_constant__ Runs runs,
                 const __grid_constant__ RingLayout layout) {
  constexpr bool kHasOptions = kOptions != kNoOptions;
  if constexpr (!kRagged || !kHasOptions) shares = 1;
  int item = blockIdx.x;
  const auto lane =
      Lane<T>::template Of<kHasOptions>(u, runs.slices, runs.slices.count.DivMod(item));
  if (!kRagged || item < u.requests * shares)
    return ServeHead<P, kRagged, kOptions>(u, lane, item / shares, item % shares, shares);
  item -= u.requests * shares;
  const int step = kHasOptions ? u.dilation : 1, phase = kHasOptions ? runs.phases.DivMod(item) : 0;
  const Span span({phase, step, (u.tokens - phase + step - 1) / step}, item * runs.length,
                  runs.length);
  static_assert(kLongestForwardRun < 32);
  WalkForward<kOptions == kTokenTaps>(u, layout, lane, span, nullptr, 0, [&] {
    const BodyTokens body(u, span.Token(span.begin), step);
    TokenMasks masks;
#pragma unroll
    for (int back = 0; back < kTaps; ++back) masks.counts[back] = back < u.window ? body.served : 0;
    masks.stored = ~body.heads & ((1u << (span.end - span.begin)) - 1);
    return masks;
  });
}

}  // namespace

cudaError_t LaunchUpdate(const Update& u, const Gpu& gpu, cudaStream_t stream) {
  const Slices slices(u);
  const int64_t filling = int64_t{u.tokens} * slices.count * kThreads / gpu.threads();
  const int length = RoundUp(std::clamp<int64_t>(filling, kGroup, kLongestForwardRun), kGroup);
  const Runs runs = {std::min(u.dilation, u.tokens), CeilDiv(CeilDiv(u.tokens, u.dilation), length),
                     length, slices};
  const bool ragged = u.cumulative_lengths != nullptr;
  RingLayout layout(u, false);
  if (!ragged) layout.bytes = 0;
  const int shares =
      u.parents ? CeilDiv(u.tokens, u.requests * std::clamp<int64_t>(filling, 1, length)) : 1;
  const Options options = std::max(OptionsOf(u), u.parents ? kSomeOptions : kNoOptions);
  const int64_t items = u.requests * shares + (ragged ? runs.per_strand * runs.phases : 0);
  return WithTunedType(u.type, [&](auto zero) {
    return WithConstant<0, 1>(ragged, [&](auto is_ragged) {
      return WithConstant<kNoOptions, kSomeOptions, kTokenTaps>(options, [&](auto known) {
        using T = decltype(zero);
        constexpr bool kRagged = decltype(is_ragged)::value;
        constexpr Options kOptions = Options(known.value);
        const auto kernel = u.pool_type == u.type ? UpdateKernel<T, T, kRagged, kOptions>
                                                  : UpdateKernel<T, float, kRagged, kOptions>;
        return Enqueue(kernel, items * slices.count, kThreads, layout.bytes, stream, u, shares,
                       runs, layout);
      });
    });
  });
}

}  // namespace rrconv::mixer
