// jax_rrconv._cuda_kernels: the FFI handler behind every CUDA convolution. Only the handler touches
// the driver, so the module imports on a machine without one.
#include <stdexcept>

#include "cuda/family.h"
#include "ffi/bindings.h"
#include "ffi/request.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;

ffi::Error Run(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) try {
  const Request request = ReadRequest(args, rets, attributes, /*alignment=*/16);
  const Choice choice = Choose(request.problem, request.family);
  if (choice.family == nullptr)
    throw std::invalid_argument(NoKernelMessage("CUDA", choice.refusals));
  if (const cudaError_t error = choice.family->launch(request.problem, request.buffers, stream)) {
    return ffi::Error::Internal(std::string("jax_rrconv: the ") + choice.family->name +
                                " kernels failed to launch: " + cudaGetErrorString(error));
  }
  CountLaunch(choice.family->name, request.direction);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what());
}

}  // namespace
}  // namespace rrconv

XLA_FFI_DEFINE_HANDLER_SYMBOL(RrconvCudaHandler, rrconv::Run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

NB_MODULE(_cuda_kernels, m) {
  rrconv::DefineModule<rrconv::Families, rrconv::Choose>(m, RrconvCudaHandler);
}
