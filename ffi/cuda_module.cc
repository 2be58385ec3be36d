// jax_rrconv._cuda_kernels. Only the handlers and `query_gpu` touch the driver, so the module
// imports, and plans, on a machine without one.
#include "cuda/mixer/mixer.h"
#include "cuda/regions/regions.h"
#include "ffi/bindings.h"
#include "ffi/cuda_handlers.h"

namespace rrconv {
namespace {

// As jax.ffi.register_ffi_target takes it.
nanobind::dict ToPython(const HandlerStages& handler) {
  nanobind::dict stages;
  stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(handler.initialize));
  stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(handler.execute));
  return stages;
}

// A mixer's type and window, the offset and width of each array of tokens, the channels and head of
// each part, and the channels of a head of token_kernel.
using Pairs = std::vector<std::pair<int, int>>;
using MixerSizes = std::tuple<std::string, int, Pairs, Pairs, int>;

// A mixer with what decides its kernel, and pointers that are as aligned as a call's will be.
template <typename Call>
Call Sketch(const MixerSizes& sizes) {
  const auto& [dtype, window, slices, parts, token_head] = sizes;
  Call call;
  call.type = ValueTypeNamed(dtype);
  call.window = window;
  call.part_count = std::min(parts.size(), std::size(call.parts));
  for (int i = 0; i < call.part_count; call.channels += parts[i++].first)
    call.parts[i] = {nullptr, call.channels, parts[i].first, parts[i].second};
  call.token_heads = token_head ? call.channels / token_head : 0;
  Columns* arrays[] = {&call.x, &call.in_gate, &call.out_gate, &call.skip};
  for (size_t i = 0; i < std::min(slices.size(), std::size(arrays)); ++i) {
    *arrays[i] = {reinterpret_cast<void*>(int64_t{slices[i].first} * SizeOf(call.type)),
                  slices[i].second};
  }
  return call;
}

std::string OrEmpty(const char* text) { return text ? text : ""; }

}  // namespace
}  // namespace rrconv

NB_MODULE(_cuda_kernels, m) {
  using namespace rrconv;
  using namespace nanobind::literals;
  DefineModule<Families>(m);
  m.attr("ARCHITECTURES") = RRCONV_ARCHITECTURES;  // as CMake spells them, separated by spaces
  m.attr("CUDA_VERSION") = std::pair(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  m.def("handler", [] { return ToPython(kConvolutionHandler); });
  m.def("mixer_handler", [] { return ToPython(kMixerHandler); });
  m.def("update_handler", [] { return ToPython(kUpdateHandler); });
  m.def("statistic_handler", [] { return ToPython(kStatisticHandler); });
  m.def("statistic_family", [] { return "regions"; });
  m.attr("MOST_UNSORTED_REGIONS") = regions::kFewRegions;
  // Why the kernels cannot run a step of a statistic, and its scratch bytes.
  m.def("offer_statistic", [](const StatisticSizes& sizes) {
    Statistic call = SketchStatistic(sizes);
    const int32_t order = 0;
    if (call.regions > regions::kFewRegions) call.order = &order;
    const char* limit = regions::Limits(call);
    return std::make_tuple(OrEmpty(limit), limit ? 0 : regions::MakePlan(call).needed_bytes);
  });
  // Why the mixer's kernels cannot run the call, and a backward pass's scratch bytes.
  m.def("offer_mixer", [](const MixerSizes& sizes, int rows, int length) {
    auto call = Sketch<PackedMixer>(sizes);
    call.rows = rows, call.length = length;
    const char* limit = mixer::Limits(call);
    return std::make_tuple(OrEmpty(limit), limit ? 0 : mixer::ScratchBytes(call));
  });
  m.def("update_limit", [](const MixerSizes& sizes, const std::string& pool_dtype) {
    auto call = Sketch<Update>(sizes);
    call.pool_type = ValueTypeNamed(pool_dtype);
    return OrEmpty(mixer::Limits(call));
  });
  nanobind::class_<Gpu>(m, "Gpu")
      .def_ro("architecture", &Gpu::architecture)
      .def_ro("multiprocessors", &Gpu::multiprocessors)
      .def_ro("name", &Gpu::name)
      .def("facts", [](const Gpu& g) {
        return std::make_tuple(g.architecture, g.multiprocessors, g.threads_per_multiprocessor,
                               g.shared_per_multiprocessor, g.shared_per_block, g.runs_wgmma);
      });
  m.def("known_gpus", KnownGpus);
  m.def("query_gpu", QueryGpu);
  m.def(
      "rank",
      [](const Arrays& arrays, const nanobind::dict& attributes, const Gpu& gpu, size_t limit) {
        const Call call = MakeCall(arrays, attributes);
        Problem problem = Describe(call);
        problem.scratch_limit = limit;
        return Report(RankAsAsked(problem, gpu, call.family));
      },
      "arrays"_a, "attributes"_a, "gpu"_a, "scratch_limit"_a = SIZE_MAX);
  m.def("worst_scratch_bytes", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return WorstScratchBytes(Describe(call), FamilyName(call.family));
  });
}
