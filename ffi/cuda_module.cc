// jax_rrconv._cuda_kernels: the FFI handler behind every CUDA convolution. Only the handler and
// `query_gpu` touch the driver, so the module imports, and plans, on a machine without one.
#include "cuda/family.h"
#include "ffi/bindings.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;

// The attribute `family` is for tests. It is empty, or a family's name, or that and a known GPU to
// plan for, as in "gemm@L4".
std::string_view FamilyName(std::string_view family) { return family.substr(0, family.find('@')); }

Choice ChooseAsAsked(const Problem& problem, Gpu gpu, std::string_view family) {
  const std::string_view name = FamilyName(family);
  for (const Gpu& model : KnownGpus()) {
    if (name != family && family.substr(name.size() + 1) == model.name) gpu = model.Within(gpu);
  }
  return Choose(problem, gpu, name);
}

ffi::Error Run(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) try {
  int device = -1;  // which QueryGpu refuses
  cudaGetDevice(&device);
  const auto& [request, choice, launches] = FindPlan(
      device, args, rets, attributes,
      [&](const Request& r) { return ChooseAsAsked(r.problem, QueryGpu(device), r.family); });
  const Buffers buffers = ReadBuffers(request, args, rets, /*alignment=*/16);
  if (const cudaError_t error = choice.offer.launch(buffers, stream)) {
    return ffi::Error::Internal(std::string("jax_rrconv: the ") + choice.family->name +
                                " kernels failed to launch: " + cudaGetErrorString(error));
  }
  ++launches;
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what());
}

XLA_FFI_DEFINE_HANDLER(kHandler, Run,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace rrconv

NB_MODULE(_cuda_kernels, m) {
  using namespace rrconv;
  using namespace nanobind::literals;
  DefineModule<Families>(m, kHandler);
  nanobind::class_<Gpu>(m, "Gpu").def_ro("name", &Gpu::name).def("facts", [](const Gpu& g) {
    return std::make_tuple(g.architecture, g.multiprocessors, g.threads_per_multiprocessor,
                           g.shared_per_multiprocessor, g.shared_per_block, g.runs_wgmma);
  });
  m.def("known_gpus", KnownGpus);
  m.def("query_gpu", QueryGpu);
  m.def(
      "choose",
      [](const Arrays& arrays, const nanobind::dict& attributes, const Gpu& gpu, size_t limit) {
        const Call call = MakeCall(arrays, attributes);
        Problem problem = Describe(call);
        problem.scratch_limit = limit;
        return Report(ChooseAsAsked(problem, gpu, call.family));
      },
      "arrays"_a, "attributes"_a, "gpu"_a, "scratch_limit"_a = SIZE_MAX);
  m.def("worst_scratch_bytes", [](const Arrays& arrays, const nanobind::dict& attributes) {
    const Call call = MakeCall(arrays, attributes);
    return WorstScratchBytes(Describe(call), FamilyName(call.family));
  });
}
