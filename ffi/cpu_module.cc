// jax_rrconv._cpu_kernels: the FFI handler behind every native CPU convolution.
#include <stdexcept>

#include "cpu/family.h"
#include "ffi/bindings.h"
#include "ffi/cpu_threads.h"
#include "ffi/request.h"

namespace rrconv::cpu {
namespace {

namespace ffi = xla::ffi;

ffi::Future Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  Job job;
  try {
    const Request request = ReadRequest(args, rets, attributes, /*alignment=*/1);
    const Choice choice = Choose(request.problem, request.family);
    if (choice.family == nullptr)
      throw std::invalid_argument(NoKernelMessage("CPU", choice.refusals));
    job = MakeJob(request.problem, request.buffers, choice.family->method,
                  *choice.family->instructions);
    CountLaunch(choice.family->name, request.direction);
  } catch (const std::exception& error) {
    promise.SetError(ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what()));
    return future;
  }
  RunOnPool(std::move(job), pool, std::move(promise));
  return future;
}

}  // namespace
}  // namespace rrconv::cpu

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    RrconvCpuHandler, rrconv::cpu::Run,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

NB_MODULE(_cpu_kernels, m) {
  rrconv::DefineModule<rrconv::cpu::Families, rrconv::cpu::Choose>(m, RrconvCpuHandler);
}
