cmake_minimum_required(VERSION 3.26)
project(jax_rrconv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
# The Makefile builds outside pip's isolation, and so keeps the oldest jaxlib in a folder of its own.
set(jaxlib_dir "$ENV{RRCONV_JAXLIB}")
if(NOT jaxlib_dir)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
    OUTPUT_VARIABLE jaxlib_dir COMMAND_ERROR_IS_FATAL ANY)
endif()

function(add_kernel_module name)
  nanobind_add_module(
    ${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
    ffi/call.cc ffi/launch_counts.cc ffi/request.cc ffi/update_call.cc ${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${name} SYSTEM PRIVATE "${jaxlib_dir}/include")
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)
  install(TARGETS ${name} LIBRARY DESTINATION jax_rrconv)
endfunction()

# The CPU kernels use the vector types of GCC and Clang.
if(NOT MSVC)
  include(cpu/module.cmake)
endif()

# AUTO builds the kernels if this machine has both nvcc and an NVIDIA GPU.
set(RRCONV_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF or AUTO")

if(RRCONV_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu EQUAL 0)
    check_language(CUDA)
  endif()
  if(no_gpu EQUAL 0 AND CMAKE_CUDA_COMPILER)
    set(RRCONV_CUDA ON)
    set(default_architectures native)
  else()
    set(RRCONV_CUDA OFF)
  endif()
else()
  set(default_architectures 80 90)
endif()

message(STATUS "jax_rrconv: CUDA kernels ${RRCONV_CUDA}")
if(NOT RRCONV_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${default_architectures})
endif()
enable_language(CUDA)
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native")
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
# Hopper's fastest matrix instructions need sm_90a, whose code no later GPU can run.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")
find_package(CUDAToolkit REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cc)
add_kernel_module(_cuda_kernels ffi/cuda_handlers.cc ffi/cuda_module.cc ffi/mixer_call.cc ${sources})
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  set_property(SOURCE cuda/common/gpu.cc PROPERTY COMPILE_DEFINITIONS RRCONV_HAS_SM90A)
endif()
target_link_libraries(_cuda_kernels PRIVATE CUDA::cudart_static)
set_target_properties(
  _cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
