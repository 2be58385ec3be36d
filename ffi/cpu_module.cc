// jax_rrconv._cpu_kernels: the FFI handlers behind the native CPU kernels.
#include "cpu/family.h"
#include "ffi/bindings.h"
#include "ffi/cpu_threads.h"
#include "ffi/update_call.h"

namespace rrconv::cpu {
namespace {

namespace ffi = xla::ffi;

using Args = ffi::RemainingArgs;
using Rets = ffi::RemainingRets;

Job ConvolutionJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const auto& [request, choice, launches] = FindPlan(
      0, args, rets, attributes, [](const Request& r) { return Choose(r.problem, r.family); });
  Job job = choice.offer.launch(ReadBuffers(request, args, rets, /*alignment=*/1));
  ++launches;
  return job;
}

Job UpdateJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  std::string_view only;
  const Update update = ReadUpdate(args, rets, attributes, only);
  if (update.wide_parameters)
    throw std::invalid_argument("on a CPU, kernel must have the type of x");
  for (const UpdateFamily& family : UpdateFamilies()) {
    if (!only.empty() && only != family.name) continue;
    ++LaunchCounter(family.name, "update");
    return MakeJob(update, *family.instructions);
  }
  throw std::invalid_argument("this processor has no family " + std::string(only));
}

template <auto kMakeJob>
ffi::Future Run(ffi::ThreadPool pool, Args args, Rets rets, ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  Job job;
  try {
    job = kMakeJob(args, rets, attributes);
  } catch (const std::exception& error) {
    promise.SetError(ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what()));
    return future;
  }
  RunOnPool(std::move(job), pool, std::move(promise));
  return future;
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}
XLA_FFI_DEFINE_HANDLER(kHandler, Run<ConvolutionJob>, Binding());
XLA_FFI_DEFINE_HANDLER(kUpdateHandler, Run<UpdateJob>, Binding());

}  // namespace
}  // namespace rrconv::cpu

NB_MODULE(_cpu_kernels, m) {
  using namespace rrconv;
  DefineModule<cpu::Families>(m);
  m.def("handler", [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kHandler)); });
  m.def("update_handler",
        [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kUpdateHandler)); });
  m.def("update_family", [] { return cpu::UpdateFamilies()[0].name; });
  m.def("choose", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return Report(cpu::Choose(Describe(call), call.family));
  });
}
