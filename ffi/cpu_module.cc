// jax_rrconv._cpu_kernels: the FFI handler behind every native CPU convolution.
#include "cpu/family.h"
#include "ffi/bindings.h"
#include "ffi/cpu_threads.h"

namespace rrconv::cpu {
namespace {

namespace ffi = xla::ffi;

ffi::Future Run(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  Job job;
  try {
    const auto& [request, choice, launches] = FindPlan(
        0, args, rets, attributes, [](const Request& r) { return Choose(r.problem, r.family); });
    job = choice.offer.launch(ReadBuffers(request, args, rets, /*alignment=*/1));
    ++launches;
  } catch (const std::exception& error) {
    promise.SetError(ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what()));
    return future;
  }
  RunOnPool(std::move(job), pool, std::move(promise));
  return future;
}

XLA_FFI_DEFINE_HANDLER(
    kHandler, Run, ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace rrconv::cpu

NB_MODULE(_cpu_kernels, m) {
  using namespace rrconv;
  DefineModule<cpu::Families>(m, cpu::kHandler);
  m.def("choose", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return Report(cpu::Choose(Describe(call), call.family));
  });
}
