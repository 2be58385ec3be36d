// Any update with one part and no heads, straight from the definition. A thread has one channel of
// a head, or of 32 tokens.
#include "cuda/common/activation.cuh"
#include "cuda/common/dispatch.cuh"
#include "cuda/mixer/requests.cuh"

namespace rrconv::mixer {
namespace {

constexpr int kGeneralThreads = 64;

template <typename T>
class Channel {
 public:
  using A = Accumulator<T>;

  __device__ __forceinline__ Channel(const Update& u, int channel) : u_(u), channel_(channel) {}

  __device__ __forceinline__ A Input(int token) const {
    return u_.in_gate.data ? A(T(Read(u_.x, token) * Read(u_.in_gate, token))) : Read(u_.x, token);
  }

  // `input(distance, value)` reads the input so many tokens before, and says whether it exists.
  template <typename F>
  __device__ __forceinline__ void Write(int token, bool served, F input) const {
    A sum = 0;
    if (served) {
      if (u_.bias) sum = Parameter(u_.bias, 0);
      for (int tap = 0; tap < u_.window; ++tap) {
        if (A value; input((u_.window - 1 - tap) * u_.dilation, value))
          sum = fma(value, Weight(token, tap), sum);
      }
      Activate<1>(u_.activation, &sum);
      if (u_.out_gate.data) sum *= Read(u_.out_gate, token);
      if (u_.skip.data) sum += Read(u_.skip, token);
    }
    static_cast<T*>(u_.parts[0].data)[int64_t{token} * u_.channels + channel_] = T(sum);
  }

  template <typename P>
  __device__ __forceinline__ void ServeHead(const Request& request) const {
    const bool served = IsServed(u_, request.slot, request.begin, request.end);
    const auto state = [&](int row) -> P& {
      return static_cast<P*>(
          u_.pool)[(int64_t{request.slot} * u_.history + row) * u_.channels + channel_];
    };
    for (int position = 0; position < request.head_length; ++position) {
      Write(request.begin + position, served, [&](int distance, A& value) {
        const int place = u_.Before(request.begin, position, distance);
        if (request.kept + place < 0) return false;
        value = place >= 0 ? Input(request.begin + place) : A(state(request.kept + place));
        return true;
      });
    }
    if (u_.parents) return;
    // Rows move in the order that reads each before it is overwritten.
    const int shift = request.shift(u_);
    for (int done = 0; served && done < u_.history; ++done) {
      const int to = shift >= 0 ? done : u_.history - 1 - done, row = to + shift;
      state(to) = row >= request.kept ? P(Input(request.begin + row - request.kept))
                  : row >= 0          ? state(row)
                                      : P(0.f);
    }
  }

 private:
  __device__ __forceinline__ A Read(const Columns& array, int token) const {
    return A(static_cast<const T*>(array.data)[token * array.width + channel_]);
  }
  __device__ __forceinline__ A Parameter(const void* rows, int row) const {
    const int64_t index = int64_t{row} * u_.channels + channel_;
    return A(sizeof(T) == 2 && u_.wide_parameters ? T(static_cast<const float*>(rows)[index])
                                                  : static_cast<const T*>(rows)[index]);
  }
  __device__ __forceinline__ A Weight(int token, int tap) const {
    const A shared = u_.kernel ? Parameter(u_.kernel, tap) : 0;
    if (!u_.token_kernel) return shared;
    const int64_t row = int64_t{token} * u_.window + tap;
    const int head = channel_ / (u_.channels / u_.token_heads);
    return shared + A(static_cast<const T*>(u_.token_kernel)[row * u_.token_heads + head]);
  }

  const Update& u_;
  const int channel_;
};

// Blocks are numbered (item, slice). The first items are the requests' heads.
template <typename T>
__global__ void __launch_bounds__(kGeneralThreads)
    GeneralKernel(const __grid_constant__ Update u, FastDivisor slices) {
  int item = blockIdx.x;
  const int index = slices.DivMod(item) * kGeneralThreads + threadIdx.x;
  const Channel<T> channel(u, index);
  if (item < u.requests) {
    const Request request(u, item, u.cumulative_lengths != nullptr);
    if (index >= u.channels) return;
    if (u.pool_type == ValueType::kF64) return channel.template ServeHead<double>(request);
    if (u.pool_type == ValueType::kF32) return channel.template ServeHead<float>(request);
    return channel.template ServeHead<T>(request);
  }
  const int first = (item - u.requests) * 32;
  const BodyTokens body(u, first, 1);
  for (int token = first; index < u.channels && token < Min(first + 32, u.tokens); ++token) {
    if (body.heads >> (token - first) & 1) continue;
    channel.Write(token, body.served >> (token - first) & 1, [&](int distance, auto& value) {
      value = channel.Input(token - distance);
      return true;
    });
  }
}

}  // namespace

cudaError_t LaunchGeneralUpdate(const Update& u, cudaStream_t stream) {
  const FastDivisor slices = CeilDiv(u.channels, kGeneralThreads);
  const int64_t items = u.requests + (u.cumulative_lengths ? CeilDiv(u.tokens, 32) : 0);
  return WithAnyType(u.type, [&](auto zero) {
    return Enqueue(GeneralKernel<decltype(zero)>, items * slices, kGeneralThreads, 0, stream, u,
                   slices);
  });
}

}  // namespace rrconv::mixer
