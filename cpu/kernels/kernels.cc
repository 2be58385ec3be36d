// Compiled once for each instruction set, which RRCONV_ISA and RRCONV_VECTOR_BYTES describe.
#include "cpu/pixel/kernels.h"

#include "cpu/kernels/depthwise.h"
#include "cpu/kernels/grouped.h"
#include "cpu/kernels/kernel_grad.h"
#include "cpu/kernels/maximum.h"
#include "cpu/kernels/update.h"
#include "cpu/kernels/weights.h"

namespace rrconv::cpu::RRCONV_ISA {
namespace {

template <typename T>
constexpr Kernels kKernels = {
    PackWeights<T>, Depthwise<T>,        Grouped<T>,         PartialSums<T>, Reduce<T>,
    PixelGather<T>, PixelPartialSums<T>, ScaleCotangents<T>, Maximum<T>,     UpdateChannels<T>};

Kernels KernelsFor(ValueType type) {
  if (type == ValueType::kF16) return kKernels<Float16>;
  if (type == ValueType::kBF16) return kKernels<BFloat16>;
  return type == ValueType::kF64 ? kKernels<double> : kKernels<float>;
}

}  // namespace

extern const InstructionSet kInstructions = {kVectorBytes, KernelsFor};

}  // namespace rrconv::cpu::RRCONV_ISA
