// From run-time values to template arguments.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cuda/common/gpu.h"
#include "cuda/common/launch.h"

namespace rrconv {

// Calls `launch(T{})` for the element type T of the tuned families: float32 or a half type.
template <typename Launch>
cudaError_t WithTunedType(ValueType type, Launch launch) {
  if (type == ValueType::kF16) return launch(__half{});
  if (type == ValueType::kBF16) return launch(__nv_bfloat16{});
  return launch(float{});
}

template <typename Launch>
cudaError_t WithAnyType(ValueType type, Launch launch) {
  return type == ValueType::kF64 ? launch(double{}) : WithTunedType(type, launch);
}

// Calls `launch(std::integral_constant<int, value>{})`, where `value` is one of `kValues`.
template <int... kValues, typename Launch>
cudaError_t WithConstant(int value, Launch launch) {
  cudaError_t result = cudaErrorInvalidValue;
  ((value == kValues ? void(result = launch(std::integral_constant<int, kValues>{})) : void()),
   ...);
  return result;
}

// The same with the index of a value in a table of those that are compiled.
template <typename T, int N, typename Launch, int... kIndices>
cudaError_t WithIndex(const T (&table)[N], T value, Launch launch,
                      std::integer_sequence<int, kIndices...> = {}) {
  if constexpr (sizeof...(kIndices) == 0) {
    return WithIndex(table, value, launch, std::make_integer_sequence<int, N>{});
  } else {
    return WithConstant<kIndices...>(std::find(table, table + N, value) - table, launch);
  }
}

// Enqueues a kernel on a one-dimensional grid and reports this launch's own error.
template <typename... Params, typename... Args>
cudaError_t Enqueue(void (*kernel)(Params...), int64_t blocks, int threads, size_t shared_bytes,
                    cudaStream_t stream, const Args&... args) {
  const auto launch = [&](const Params&... params) {
    const void* addresses[] = {&params...};
    return LaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, shared_bytes,
                        stream, addresses);
  };
  return launch(args...);
}

// The same for a plan in a half type, on its own grid. `choose(T{})` gives the kernel.
template <typename Plan, typename Choose>
cudaError_t EnqueueHalves(const Plan& plan, int threads, cudaStream_t stream, Choose choose) {
  const auto kernel = plan.p.type == ValueType::kF16 ? choose(__half{}) : choose(__nv_bfloat16{});
  return Enqueue(kernel, plan.blocks(), threads, plan.shared_bytes(), stream, plan);
}

}  // namespace rrconv
