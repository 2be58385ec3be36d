// jax_rrconv._cpu_kernels: the FFI handlers behind the native CPU kernels.
#include "cpu/family.h"
#include "cpu/regions/job.h"
#include "ffi/bindings.h"
#include "ffi/cpu_threads.h"

namespace rrconv::cpu {
namespace {

Job ConvolutionJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const auto& [request, choice, launches] = FindPlan(
      0, args, rets, attributes, [](const Request& r) { return Rank(r.problem, r.family); });
  Job job = choice.offer.launch(ReadBuffers(request, args, rets, /*alignment=*/1));
  ++launches;
  return job;
}

// These kernels take every call, so a family is just a `name` with the suffix of an instruction
// set. Unless the attributes ask for another, the fastest runs.
template <typename Call>
Job JobOn(const char* name, const ffi::Dictionary& attributes, const Call& call,
          const char* direction) {
  const auto only = Attribute<std::string_view>(attributes, "family");
  for (const auto& [suffix, instructions] : SupportedSets()) {
    if (!only.empty() && only != name + suffix) continue;
    Job job = MakeJob(call, *instructions);
    ++LaunchCounter(name + suffix, direction);
    return job;
  }
  throw std::invalid_argument("this processor has no family " + std::string(only));
}

Job MixerJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const PackedMixer mixer = ReadPackedMixer(args, rets, attributes, /*own_attributes=*/1);
  return JobOn("mixer", attributes, mixer, mixer.is_backward() ? "backward" : "forward");
}

Job UpdateJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  return JobOn("update", attributes, ReadUpdate(args, rets, attributes), "update");
}

Job StatisticJob(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const Statistic call = ReadStatistic(args, rets, attributes);
  return JobOn("regions", attributes, call, DirectionOf(call));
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

template <auto kMakeJob>
nanobind::capsule Handler() {
  XLA_FFI_DEFINE_HANDLER(
      kHandler, Run<kMakeJob>,
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  return nanobind::capsule(reinterpret_cast<void*>(kHandler));
}

}  // namespace
}  // namespace rrconv::cpu

NB_MODULE(_cpu_kernels, m) {
  using namespace rrconv;
  using namespace rrconv::cpu;
  const auto handlers = nanobind::make_tuple(Handler<ConvolutionJob>(), Handler<MixerJob>(),
                                             Handler<UpdateJob>(), Handler<StatisticJob>());
  DefineModule<Families>(m, handlers, SupportedSets()[0].suffix);
  // As the CUDA module's. These kernels can run any call.
  m.def("offer_mixer", [](const std::string& dtype, int window, int channels, int tokens) {
    PackedMixer call;
    call.type = ValueTypeNamed(dtype);
    call.window = window, call.channels = channels, call.tokens = tokens;
    return std::make_tuple("", ScratchBytes(call));
  });
  m.def("offer_statistic", [](const StatisticSizes& sizes) {
    return std::make_tuple("", StatisticPlan(SketchStatistic(sizes)).needed_bytes);
  });
  m.def("rank", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return Report(Rank(Describe(call), call.family));
  });
}
