// jax_rrconv._cpu_kernels: the FFI handlers behind the native CPU kernels.
#include "cpu/family.h"
#include "cpu/regions/job.h"
#include "ffi/attributes.h"
#include "ffi/bindings.h"
#include "ffi/cpu_threads.h"
#include "ffi/mixer_call.h"
#include "ffi/update_call.h"

namespace rrconv::cpu {
namespace {

namespace ffi = xla::ffi;

using Args = ffi::RemainingArgs;
using Rets = ffi::RemainingRets;

Job ConvolutionJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const auto& [request, choice, launches] = FindPlan(
      0, args, rets, attributes, [](const Request& r) { return Rank(r.problem, r.family); });
  Job job = choice.offer.launch(ReadBuffers(request, args, rets, /*alignment=*/1));
  ++launches;
  return job;
}

// On the family named `only`, or if that is empty the fastest.
template <typename Call>
Job JobOn(const std::vector<MixerFamily>& families, std::string_view only, const Call& call,
          const char* direction) {
  for (const MixerFamily& family : families) {
    if (!only.empty() && only != family.name) continue;
    Job job = MakeJob(call, *family.instructions);
    ++LaunchCounter(family.name, direction);
    return job;
  }
  throw std::invalid_argument("this processor has no family " + std::string(only));
}

Job MixerJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const auto only = Attribute<std::string_view>(attributes, "family");
  const PackedMixer mixer = ReadPackedMixer(args, rets, attributes, /*own_attributes=*/1);
  return JobOn(MixerFamilies(), only, mixer, mixer.is_backward() ? "backward" : "forward");
}

Job UpdateJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  std::string_view only;
  const Update update = ReadUpdate(args, rets, attributes, only);
  return JobOn(UpdateFamilies(), only, update, "update");
}

Job StatisticJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  std::string_view only;
  const Statistic call = ReadStatistic(args, rets, attributes, only);
  return JobOn(StatisticFamilies(), only, call, DirectionOf(call));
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
XLA_FFI_DEFINE_HANDLER(kMixerHandler, Run<MixerJob>, Binding());
XLA_FFI_DEFINE_HANDLER(kUpdateHandler, Run<UpdateJob>, Binding());
XLA_FFI_DEFINE_HANDLER(kStatisticHandler, Run<StatisticJob>, Binding());

}  // namespace
}  // namespace rrconv::cpu

NB_MODULE(_cpu_kernels, m) {
  using namespace rrconv;
  DefineModule<cpu::Families>(m);
  m.def("handler", [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kHandler)); });
  m.def("mixer_handler",
        [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kMixerHandler)); });
  m.def("update_handler",
        [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kUpdateHandler)); });
  m.def("mixer_family", [] { return cpu::MixerFamilies()[0].name; });
  // As the CUDA module's. These kernels can run any call.
  m.def("offer_mixer", [](const std::string& dtype, int window, int channels, int tokens) {
    PackedMixer call;
    call.type = ValueTypeNamed(dtype);
    call.window = window, call.channels = channels, call.tokens = tokens;
    return std::make_tuple("", cpu::ScratchBytes(call));
  });
  m.def("update_family", [] { return cpu::UpdateFamilies()[0].name; });
  m.def("statistic_handler",
        [] { return nanobind::capsule(reinterpret_cast<void*>(cpu::kStatisticHandler)); });
  m.def("statistic_family", [] { return cpu::StatisticFamilies()[0].name; });
  m.def("offer_statistic", [](const StatisticSizes& sizes) {
    return std::make_tuple("", cpu::StatisticPlan(SketchStatistic(sizes)).needed_bytes);
  });
  m.def("rank", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return Report(cpu::Rank(Describe(call), call.family));
  });
}
