#include "ffi/handler.h"

#include <mutex>
#include <sstream>
#include <stdexcept>

#include "cuda/family.h"
#include "ffi/call.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int64_t>;

std::mutex launch_counts_mutex;
LaunchCounts launch_counts;

const char* DtypeName(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return "float16";
    case ffi::BF16:
      return "bfloat16";
    case ffi::F32:
      return "float32";
    case ffi::F64:
      return "float64";
    case ffi::S32:
      return "int32";
    case ffi::S64:
      return "int64";
    default:
      return "unsupported";
  }
}

// `roles` names the operands and then the results, separated by spaces.
std::map<std::string, ffi::AnyBuffer> NameBuffers(std::string_view roles, ffi::RemainingArgs args,
                                                  ffi::RemainingRets rets) {
  std::map<std::string, ffi::AnyBuffer> buffers;
  std::istringstream words{std::string(roles)};
  for (size_t i = 0; i < args.size() + rets.size(); ++i) {
    std::string role;
    words >> role;
    const ffi::AnyBuffer buffer = i < args.size()
                                      ? args.get<ffi::AnyBuffer>(i).value()
                                      : *rets.get<ffi::AnyBuffer>(i - args.size()).value();
    const bool written =
        role == "y" || role == "dx" || role == "dkernel" || role == "dbias" || role == "scratch";
    if (written != (i >= args.size()) || !buffers.emplace(role, buffer).second) {
      throw std::invalid_argument("roles must name each operand and then each result once");
    }
    if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % 16 != 0) {
      throw std::invalid_argument(role + " must be aligned to 16 bytes");
    }
  }
  return buffers;
}

ffi::Error Run(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
               std::string_view direction, std::string_view roles, Ints strides, Ints dilation,
               Ints padding, Ints pad_label, std::string_view activation,
               std::string_view family) try {
  const auto list = [](Ints span) { return std::vector<int64_t>(span.begin(), span.end()); };
  const auto buffers = NameBuffers(roles, args, rets);
  Call call = {std::string(direction), std::string(activation), std::string(family), list(strides),
               list(dilation),         list(padding),           list(pad_label)};
  for (const auto& [role, buffer] : buffers) {
    if (role == "scratch") continue;
    call.arrays[role] = {DtypeName(buffer.element_type()), list(buffer.dimensions())};
  }
  Problem problem = Describe(call);

  // The family is chosen here, to fit the scratch memory at hand, so that a program exported by one
  // release runs on the kernels of another.
  problem.scratch_limit = buffers.count("scratch") ? buffers.at("scratch").size_bytes() : 0;
  const Choice choice = Choose(problem, family);
  if (choice.family == nullptr) {
    std::string message = "no CUDA kernel takes this call";
    for (const auto& [name, reason] : choice.refusals) {
      message += std::string("; ") + name + " " + reason;
    }
    throw std::invalid_argument(message);
  }

  const auto data = [&](const char* role) {
    return buffers.count(role) ? buffers.at(role).untyped_data() : nullptr;
  };
  const Buffers pointers = {data("x"),        data("kernel"),      data("dy"),
                            data("regions"),  data("out_regions"), data("bias"),
                            data("residual"), data("y"),           data("dx"),
                            data("dkernel"),  data("dbias"),       data("scratch")};
  if (const cudaError_t error = choice.family->launch(problem, pointers, stream)) {
    return ffi::Error::Internal(std::string("jax_rrconv: the ") + choice.family->name +
                                " kernels failed to launch: " + cudaGetErrorString(error));
  }
  const std::lock_guard lock(launch_counts_mutex);
  ++launch_counts[{choice.family->name, call.direction}];
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jax_rrconv: ") + error.what());
}

}  // namespace

LaunchCounts CountedLaunches() {
  const std::lock_guard lock(launch_counts_mutex);
  return launch_counts;
}

}  // namespace rrconv

XLA_FFI_DEFINE_HANDLER_SYMBOL(RrconvCudaHandler, rrconv::Run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("direction")
                                  .Attr<std::string_view>("roles")
                                  .Attr<rrconv::Ints>("strides")
                                  .Attr<rrconv::Ints>("dilation")
                                  .Attr<rrconv::Ints>("padding")
                                  .Attr<rrconv::Ints>("pad_label")
                                  .Attr<std::string_view>("activation")
                                  .Attr<std::string_view>("family"),
                              {xla::ffi::Traits::kCmdBufferCompatible});
