#include "ffi/request.h"

#include <sstream>
#include <stdexcept>

#include "ffi/call.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;
using Ints = ffi::Span<const int64_t>;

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
    case ffi::S8:
      return "int8";
    case ffi::U8:
      return "uint8";
    case ffi::S32:
      return "int32";
    case ffi::S64:
      return "int64";
    default:
      return "unsupported";
  }
}

constexpr char kRolesRule[] = "roles must name each operand and then each result once";

// `roles` names the operands and then the results, separated by spaces.
std::map<std::string, ffi::AnyBuffer> NameBuffers(std::string_view roles, ffi::RemainingArgs args,
                                                  ffi::RemainingRets rets, size_t alignment) {
  std::map<std::string, ffi::AnyBuffer> buffers;
  std::istringstream words{std::string(roles)};
  for (size_t i = 0; i < args.size() + rets.size(); ++i) {
    std::string role;
    words >> role;
    const ffi::AnyBuffer buffer = i < args.size()
                                      ? args.get<ffi::AnyBuffer>(i).value()
                                      : *rets.get<ffi::AnyBuffer>(i - args.size()).value();
    const bool written = role == "y" || role == "dx" || role == "dkernel" || role == "dbias" ||
                         role == "dz" || role == "winners" || role == "scratch";
    if (written != (i >= args.size()) || !buffers.emplace(role, buffer).second) {
      throw std::invalid_argument(kRolesRule);
    }
    if (reinterpret_cast<uintptr_t>(buffer.untyped_data()) % alignment != 0) {
      throw std::invalid_argument(role + " must be aligned to " + std::to_string(alignment) +
                                  " bytes");
    }
  }
  if (std::string extra; words >> extra) throw std::invalid_argument(kRolesRule);
  return buffers;
}

std::vector<int64_t> List(Ints span) { return {span.begin(), span.end()}; }

enum Presence { kRequired, kOptional };

// An optional attribute that is absent is empty.
template <typename T>
T Attribute(const ffi::Dictionary& attributes, const char* name, Presence presence) {
  if (presence == kOptional && !attributes.contains(name)) return {};
  const auto value = attributes.get<T>(name);
  if (!value.has_value()) {
    throw std::invalid_argument(std::string("the attribute ") + name +
                                " is missing or has the wrong type");
  }
  return value.value();
}

Call ReadAttributes(const ffi::Dictionary& attributes) {
  size_t known = 1;  // roles
  const auto text = [&](const char* name, Presence presence = kRequired) {
    known += attributes.contains(name);
    return std::string(Attribute<std::string_view>(attributes, name, presence));
  };
  const auto ints = [&](const char* name, Presence presence = kRequired) {
    known += attributes.contains(name);
    return List(Attribute<Ints>(attributes, name, presence));
  };
  Call call;
  call.direction = text("direction");
  call.activation = text("activation");
  call.family = text("family");
  call.strides = ints("strides");
  call.dilation = ints("dilation");
  call.padding = ints("padding");
  call.pad_label = ints("pad_label");
  call.precision = text("precision", kOptional);
  call.pool = text("pool", kOptional);
  call.pool_input = ints("pool_input", kOptional);
  call.pool_window = ints("pool_window", kOptional);
  call.pool_strides = ints("pool_strides", kOptional);
  call.pool_padding = ints("pool_padding", kOptional);
  // To ignore an attribute from a later release would be to compute something else.
  if (attributes.size() > known) {
    throw std::invalid_argument("the call has an attribute that this release does not know");
  }
  return call;
}

}  // namespace

Request ReadRequest(ffi::RemainingArgs args, ffi::RemainingRets rets,
                    const ffi::Dictionary& attributes, size_t alignment) {
  const auto buffers = NameBuffers(Attribute<std::string_view>(attributes, "roles", kRequired),
                                   args, rets, alignment);
  Call call = ReadAttributes(attributes);
  for (const auto& [role, buffer] : buffers) {
    if (role == "scratch") continue;
    call.arrays[role] = {DtypeName(buffer.element_type()), List(buffer.dimensions())};
  }
  Problem problem = Describe(call);

  // The family is chosen here, to fit the scratch memory at hand, so that a program exported by one
  // release runs on the kernels of another.
  problem.scratch_limit = buffers.count("scratch") ? buffers.at("scratch").size_bytes() : 0;

  const auto data = [&](const char* role) {
    return buffers.count(role) ? buffers.at(role).untyped_data() : nullptr;
  };
  const Buffers pointers = {
      data("x"),
      data("kernel"),
      data("dy"),
      data("regions"),
      data("out_regions"),
      data("bias"),
      data("residual"),
      data("y"),
      data("dx"),
      data("dkernel"),
      data("dbias"),
      data("scratch"),
      static_cast<const float*>(data("scale")),
      static_cast<const float*>(data("out_scale")),
      static_cast<uint8_t*>(data(problem.has_output ? "output_winners" : "winners")),
      data("output"),
      data("dz")};
  return {problem, pointers, call.direction, call.family};
}

std::string NoKernelMessage(const char* platform, const Refusals& refusals) {
  std::string message = std::string("no ") + platform + " kernel takes this call";
  for (const auto& [name, reason] : refusals) message += std::string("; ") + name + " " + reason;
  return message;
}

}  // namespace rrconv
