// Compiled once for each instruction set, which RRCONV_ISA and RRCONV_VECTOR_BYTES describe.
#include "cpu/pixel/kernels.h"

#include "cpu/kernels/depthwise.h"
#include "cpu/kernels/folded.h"
#include "cpu/kernels/grouped.h"
#include "cpu/kernels/kernel_grad.h"
#include "cpu/kernels/maximum.h"
#include "cpu/kernels/weights.h"
#include "cpu/mixer/backward.h"
#include "cpu/mixer/update.h"

namespace rrconv::cpu::RRCONV_ISA {
namespace {

// D is the type in which a backward pass keeps dy.
template <typename T, typename D = T>
constexpr Kernels kKernels = {
    PackWeights<T>, Depthwise<T, D>, Grouped<T, D>,       Folded<T, D>,          PartialSums<T, D>,
    Reduce<T>,      PixelGather<T>,  PixelPartialSums<T>, ScaleCotangents<T, D>, Maximum<T>,
    UpdatePool<T>,  MixForward<T>,   MixBackward<T>,      AddUpRuns<T>};

Kernels KernelsFor(ValueType type, bool widens_cotangent) {
  if (widens_cotangent) return kKernels<Float16, float>;
  if (type == ValueType::kF16) return kKernels<Float16>;
  if (type == ValueType::kBF16) return kKernels<BFloat16>;
  return type == ValueType::kF64 ? kKernels<double> : kKernels<float>;
}

}  // namespace

StatisticKernels StatisticKernelsFor(const Statistic&);  // in cpu/regions/kernels.cc

extern const InstructionSet kInstructions = {kVectorBytes, KernelsFor, StatisticKernelsFor};

}  // namespace rrconv::cpu::RRCONV_ISA
