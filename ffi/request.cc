#include "ffi/request.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "ffi/attributes.h"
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

// Operands are counted first, and then results.
ffi::AnyBuffer BufferAt(size_t i, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  return i < args.size() ? args.get<ffi::AnyBuffer>(i).value()
                         : *rets.get<ffi::AnyBuffer>(i - args.size()).value();
}

// `names` has the operands' roles and then the results', separated by spaces.
std::vector<const Role*> ReadRoles(std::string_view names, size_t operands, size_t results) {
  std::vector<const Role*> roles;
  std::istringstream words{std::string(names)};
  bool valid = true;
  for (std::string name; valid && words >> name;) {
    const Role* role = FindRole(name);
    valid = role && (role->access == Role::kOperand) == (roles.size() < operands) &&
            std::count(roles.begin(), roles.end(), role) == 0;
    roles.push_back(role);
  }
  if (!valid || roles.size() != operands + results) {
    throw std::invalid_argument("roles must name each operand and then each result once");
  }
  return roles;
}

std::vector<int64_t> List(Ints span) { return {span.begin(), span.end()}; }

// How XLA holds an attribute that a field of Call has.
template <typename Field>
using ViewOf =
    std::conditional_t<std::is_same_v<std::decay_t<Field>, std::string>, std::string_view, Ints>;

Call ReadAttributes(const ffi::Dictionary& attributes) {
  Call call;
  size_t known = 1;  // roles
  ForEachAttribute(call, [&](const char* name, auto& value, bool required) {
    if (!required && !attributes.contains(name)) return;
    ++known;
    const auto view = Attribute<ViewOf<decltype(value)>>(attributes, name);
    value.assign(view.begin(), view.end());
  });
  // To ignore an attribute from a later release would be to compute something else.
  if (attributes.size() > known) {
    throw std::invalid_argument("the call has an attribute that this release does not know");
  }
  return call;
}

}  // namespace

Request ReadRequest(ffi::RemainingArgs args, ffi::RemainingRets rets,
                    const ffi::Dictionary& attributes) {
  const auto roles =
      ReadRoles(Attribute<std::string_view>(attributes, "roles"), args.size(), rets.size());
  Call call = ReadAttributes(attributes);
  size_t scratch_bytes = 0;
  for (size_t i = 0; i < roles.size(); ++i) {
    const ffi::AnyBuffer buffer = BufferAt(i, args, rets);
    if (roles[i]->shape == Role::kBytes) {
      scratch_bytes = buffer.size_bytes();
    } else {
      call.arrays[std::string(roles[i]->name)] = {DtypeName(buffer.element_type()),
                                                  List(buffer.dimensions())};
    }
  }
  Problem problem = Describe(call);
  // The handler chooses a family that fits the scratch memory at hand, so that a program exported
  // by one release runs on the kernels of another.
  problem.scratch_limit = scratch_bytes;
  return {problem, roles, call.direction, call.family};
}

std::string CallKey(int device, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    const ffi::Dictionary& attributes) {
  std::string key;
  key.reserve(1024);
  const auto add = [&](int64_t number) {
    key.append(reinterpret_cast<const char*>(&number), sizeof(number));
  };
  const auto add_list = [&](auto list) {
    add(list.size());
    if (list.size() == 0) return;
    key.append(reinterpret_cast<const char*>(&*list.begin()), list.size() * sizeof(*list.begin()));
  };
  add(device);
  add(args.size());
  add(rets.size());
  for (size_t i = 0; i < args.size() + rets.size(); ++i) {
    const ffi::AnyBuffer buffer = BufferAt(i, args, rets);
    add(static_cast<int>(buffer.element_type()));
    add_list(buffer.dimensions());
  }
  add(attributes.size());  // which tells of any that is unknown
  const auto add_attribute = [&](const char* name, const auto& field, bool /*required*/) {
    add(attributes.contains(name));
    if (attributes.contains(name)) add_list(Attribute<ViewOf<decltype(field)>>(attributes, name));
  };
  Call fields;
  add_attribute("roles", std::string(), true);
  ForEachAttribute(fields, add_attribute);
  return key;
}

Buffers ReadBuffers(const Request& request, ffi::RemainingArgs args, ffi::RemainingRets rets,
                    size_t alignment) {
  Buffers buffers;
  for (size_t i = 0; i < request.roles.size(); ++i) {
    const Role& role = *request.roles[i];
    void* data = BufferAt(i, args, rets).untyped_data();
    if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
      throw std::invalid_argument(std::string(role.name) + " must be aligned to " +
                                  std::to_string(alignment) + " bytes");
    }
    role.bind(buffers, data);
  }
  return buffers;
}

}  // namespace rrconv
