# tools/toolchain.py finds jaxlib's headers and nvcc, and chooses the CUDA architectures.
cmake_minimum_required(VERSION 3.26)
project(jax_rrconv LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

function(add_kernel_module name)
  nanobind_add_module(
    ${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
    core/cost.cc ffi/call.cc ffi/mixer_call.cc ffi/request.cc ffi/statistic_call.cc ${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${name} SYSTEM PRIVATE "${RRCONV_FFI_HEADERS}")
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall>)
  install(TARGETS ${name} LIBRARY DESTINATION jax_rrconv)
endfunction()

# The CPU kernels use the vector types of GCC and Clang.
if(NOT MSVC)
  include(cpu/module.cmake)
endif()

if(NOT RRCONV_CUDA)
  return()
endif()
string(TOUPPER "${RRCONV_CUDA}" cuda_mode)
if(cuda_mode STREQUAL "AUTO")
  # nvcc refuses a host compiler that is newer than itself, which must not fail the installation.
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(WARNING "No CUDA kernels, since nvcc does not work here. RRCONV_CUDA=ON shows why.")
    unset(CMAKE_CUDA_COMPILER CACHE)
    return()
  endif()
endif()

enable_language(CUDA)
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "native")
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^([0-9]+)" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "CUDAARCHS must list numbers from 80 on, as in 80;90, not ${architecture}")
  endif()
endforeach()
# Hopper's fastest matrix instructions need sm_90a, whose code no later GPU can run.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90-real$" "90a-real")
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90$" "90a-real;90-virtual")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cc)
add_kernel_module(_cuda_kernels ffi/cuda_module.cc ${sources})
if(CMAKE_CUDA_ARCHITECTURES MATCHES "90a")
  set_property(SOURCE cuda/common/gpu.cc PROPERTY COMPILE_DEFINITIONS RRCONV_HAS_SM90A)
endif()
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_property(
  SOURCE ffi/cuda_module.cc PROPERTY COMPILE_DEFINITIONS RRCONV_ARCHITECTURES="${architectures}")
target_include_directories(_cuda_kernels SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(
  _cuda_kernels PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
