#include "ffi/cuda_handlers.h"

#include <unordered_set>

#include "cuda/mixer/mixer.h"
#include "cuda/regions/regions.h"
#include "ffi/mixer_call.h"
#include "ffi/plan_cache.h"
#include "ffi/statistic_call.h"
#include "ffi/update_call.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;

using Args = ffi::RemainingArgs;
using Rets = ffi::RemainingRets;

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
  if (const char* limit = mixer::Limits(call))
    throw std::invalid_argument(std::string("mixer ") + limit);
  return {"mixer", LaunchCounter("mixer", call.is_backward() ? "backward" : "forward"),
          [call](cudaStream_t stream) { return mixer::LaunchPacked(call, CurrentGpu(), stream); }};
}

ReadyCall UpdateCall(Args args, Rets rets, const ffi::Dictionary& attributes) {
  std::string_view only;
  const Update call = ReadUpdate(args, rets, attributes, only);
  const char* limit = mixer::Limits(call);
  if (only == "general" || (only.empty() && limit)) {
    return {"general", LaunchCounter("general", "update"),
            [call](cudaStream_t stream) { return mixer::LaunchGeneralUpdate(call, stream); }};
  }
  if (!only.empty() && only != "mixer")
    throw std::invalid_argument("no family updates a pool as " + std::string(only));
  if (limit) throw std::invalid_argument(std::string("mixer ") + limit);
  return {"mixer", LaunchCounter("mixer", "update"),
          [call](cudaStream_t stream) { return mixer::LaunchUpdate(call, CurrentGpu(), stream); }};
}

ReadyCall StatisticCall(Args args, Rets rets, const ffi::Dictionary& attributes) {
  std::string_view only;
  const Statistic call = ReadStatistic(args, rets, attributes, only);
  if (!only.empty() && only != "regions")
    throw std::invalid_argument("no family takes statistics as " + std::string(only));
  if (const char* limit = regions::Limits(call))
    throw std::invalid_argument(std::string("regions ") + limit);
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

template <auto kRead>
constexpr HandlerStages kStages = {Handle<kRead, true>, Handle<kRead, false>};

}  // namespace

const HandlerStages kConvolutionHandler = kStages<Convolution>,
                    kMixerHandler = kStages<PackedMixerCall>, kUpdateHandler = kStages<UpdateCall>,
                    kStatisticHandler = kStages<StatisticCall>;

Ranking RankAsAsked(const Problem& problem, Gpu gpu, std::string_view family) {
  const std::string_view name = FamilyName(family);
  for (const Gpu& model : KnownGpus()) {
    if (name != family && family.substr(name.size() + 1) == model.name) gpu = model.Within(gpu);
  }
  return Rank(problem, gpu, name);
}

}  // namespace rrconv
