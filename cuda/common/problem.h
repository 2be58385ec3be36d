// The problem description, with the CUDA runtime. Nothing under cuda/ knows of XLA or Python.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problem.h"

#define RR_RETURN_IF_ERROR(call)                                              \
  do {                                                                        \
    if (const cudaError_t error = (call); error != cudaSuccess) return error; \
  } while (false)
