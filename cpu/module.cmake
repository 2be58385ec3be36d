# jax_rrconv._cpu_kernels, with the kernels compiled once for each instruction set.
option(RRCONV_SANITIZE "Build the CPU kernels with AddressSanitizer and UBSan" OFF)

add_kernel_module(
  _cpu_kernels ffi/cpu_module.cc ffi/cpu_threads.cc cpu/family.cc
  cpu/job.cc cpu/taps.cc cpu/mixer/job.cc cpu/pixel/halo.cc cpu/regions/job.cc)
if(RRCONV_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_compile_options(_cpu_kernels PRIVATE ${sanitizers})
  target_link_options(_cpu_kernels PRIVATE ${sanitizers})
endif()

function(add_instruction_set name vector_bytes)
  add_library(${name} OBJECT cpu/kernels/kernels.cc cpu/regions/kernels.cc)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_definitions(${name} PRIVATE RRCONV_ISA=${name} RRCONV_VECTOR_BYTES=${vector_bytes})
  # The kernels say what to unroll and vectorise, so -O3 would only add compile time.
  target_compile_options(
    ${name} PRIVATE -O2 -Wall -ffp-contract=fast -fopenmp-simd ${ARGN} ${sanitizers})
  target_link_libraries(_cpu_kernels PRIVATE ${name})
endfunction()

# Narrowest first: of an inline function that several of them emit, the linker keeps the first copy.
add_instruction_set(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(_cpu_kernels PRIVATE RRCONV_X86)
  add_instruction_set(avx2 32 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 64 -mavx512f -mfma -mf16c)
endif()
