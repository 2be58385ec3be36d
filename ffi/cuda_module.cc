// jax_rrconv._cuda_kernels: the FFI handlers behind the CUDA kernels. Only they and `query_gpu`
// touch the driver, so the module imports, and plans, on a machine without one.
#include <unordered_set>

#include "cuda/family.h"
#include "cuda/mixer/mixer.h"
#include "cuda/regions/regions.h"
#include "ffi/bindings.h"

namespace rrconv {
namespace {

int CurrentDevice() {
  int device = -1;  // which QueryGpu refuses
  cudaGetDevice(&device);
  return device;
}

const Gpu& CurrentGpu() {
  thread_local std::map<int, Gpu> known;
  const int device = CurrentDevice();
  if (known.count(device) == 0) known.emplace(device, QueryGpu(device));
  return known.at(device);
}

// The attribute `family` is for tests. It is empty, or a family's name, or that and a known GPU to
// plan for, as in "gemm@L4". A name with a question mark runs as if the ranking had chosen it.
std::string_view FamilyName(std::string_view family) {
  return family.substr(0, family.find_first_of("@?"));
}

Ranking RankAsAsked(const Problem& problem, Gpu gpu, std::string_view family) {
  const std::string_view name = FamilyName(family);
  for (const Gpu& model : KnownGpus()) {
    if (name != family && family.substr(name.size() + 1) == model.name) gpu = model.Within(gpu);
  }
  return Rank(problem, gpu, name);
}

// A custom call that is checked and ready to enqueue.
struct ReadyCall {
  std::string family;
  std::atomic<int64_t>& launches;
  std::function<cudaError_t(cudaStream_t)> enqueue;
};

ReadyCall Convolution(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const auto& planned = FindPlan(CurrentDevice(), args, rets, attributes, [&](const Request& r) {
    return RankAsAsked(r.problem, CurrentGpu(), r.family);
  });
  const Buffers buffers = ReadBuffers(planned.request, args, rets, /*alignment=*/16);
  return {planned.choice.family->name, planned.launches, [&planned, buffers](cudaStream_t stream) {
            return planned.choice.offer.launch(buffers, stream);
          }};
}

ReadyCall PackedMixerCall(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const PackedMixer call = ReadPackedMixer(args, rets, attributes);
  const char* limit = mixer::Limits(call);
  Require(!limit, "mixer", limit);
  return {"mixer", LaunchCounter("mixer", call.is_backward() ? "backward" : "forward"),
          [call](cudaStream_t stream) { return mixer::LaunchPacked(call, CurrentGpu(), stream); }};
}

ReadyCall UpdateCall(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const Update call = ReadUpdate(args, rets, attributes);
  const auto only = Attribute<std::string_view>(attributes, "family");
  const char* limit = mixer::Limits(call);
  if (only == "general" || (only.empty() && limit)) {
    return {"general", LaunchCounter("general", "update"),
            [call](cudaStream_t stream) { return mixer::LaunchGeneralUpdate(call, stream); }};
  }
  if (!only.empty() && only != "mixer")
    throw std::invalid_argument("no family updates a pool as " + std::string(only));
  Require(!limit, "mixer", limit);
  return {"mixer", LaunchCounter("mixer", "update"),
          [call](cudaStream_t stream) { return mixer::LaunchUpdate(call, CurrentGpu(), stream); }};
}

ReadyCall StatisticCall(Args args, Rets rets, const ffi::Dictionary& attributes) {
  const Statistic call = ReadStatistic(args, rets, attributes);
  const auto only = Attribute<std::string_view>(attributes, "family");
  if (!only.empty() && only != "regions")
    throw std::invalid_argument("no family takes statistics as " + std::string(only));
  const char* limit = regions::Limits(call);
  Require(!limit, "regions", limit);
  const regions::Plan plan = regions::MakePlan(call);
  if (plan.needed_bytes > call.scratch_bytes) throw std::invalid_argument("scratch is too small");
  const auto launch = call.reduces() ? regions::LaunchReduction : regions::LaunchMap;
  return {"regions", LaunchCounter("regions", DirectionOf(call)),
          [=](cudaStream_t stream) { return launch(plan, stream); }};
}

// CUDA loads a kernel at its first launch, and waits for the device to do so. That can hang while a
// collective is running. So before a program starts, its calls are launched once into a graph that
// is thrown away.
cudaError_t LoadKernels(const ReadyCall& call) {
  cudaStream_t stream;
  RR_RETURN_IF_ERROR(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  cudaGraph_t graph = nullptr;
  cudaError_t error = cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
  if (error == cudaSuccess) {
    error = call.enqueue(stream);
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
  }
  cudaStreamDestroy(stream);
  return error;
}

// Whether this is the first time that a device sees a call with these types and attributes.
bool IsNew(Args args, Rets rets, const ffi::Dictionary& attributes) {
  static std::mutex mutex;
  static auto& seen = *new std::unordered_set<std::string>;
  std::string key = CallKey(CurrentDevice(), args, rets, attributes);
  const std::lock_guard lock(mutex);
  return seen.insert(std::move(key)).second;
}

template <auto kRead, bool kInitializes>
ffi::Error Run(cudaStream_t stream, Args args, Rets rets, ffi::Dictionary attributes) try {
  if (kInitializes && !IsNew(args, rets, attributes)) return ffi::Error::Success();
  const ReadyCall call = kRead(args, rets, attributes);
  if (const cudaError_t error = kInitializes ? LoadKernels(call) : call.enqueue(stream)) {
    return ffi::Error::Internal("jax_rrconv: the " + call.family +
                                " kernels failed to launch: " + cudaGetErrorString(error));
  }
  call.launches += !kInitializes;
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what());
}

template <auto kRead, bool kInitializes>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  constexpr auto kStage =
      kInitializes ? ffi::ExecutionStage::kInitialize : ffi::ExecutionStage::kExecute;
  static auto* handler = ffi::Ffi::Bind<kStage>()
                             .template Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(Run<kRead, kInitializes>, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

// As jax.ffi.register_ffi_target takes it.
template <auto kRead>
nanobind::dict Handler() {
  XLA_FFI_Handler *initialize = Handle<kRead, true>, *execute = Handle<kRead, false>;
  nanobind::dict stages;
  stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(initialize));
  stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(execute));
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
  const auto handlers = nanobind::make_tuple(Handler<Convolution>(), Handler<PackedMixerCall>(),
                                             Handler<UpdateCall>(), Handler<StatisticCall>());
  DefineModule<Families>(m, handlers, /*suffix=*/"");
  m.attr("ARCHITECTURES") = RRCONV_ARCHITECTURES;  // as CMake spells them, separated by spaces
  m.attr("CUDA_VERSION") = std::pair(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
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
