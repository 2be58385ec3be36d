#include "ffi/request.h"

namespace rrconv {
namespace {

std::string DtypeName(ffi::DataType type) {
  static const std::map<ffi::DataType, const char*> names = {
      {ffi::F16, "float16"}, {ffi::BF16, "bfloat16"}, {ffi::F32, "float32"}, {ffi::F64, "float64"},
      {ffi::S8, "int8"},     {ffi::U8, "uint8"},      {ffi::S32, "int32"},   {ffi::S64, "int64"}};
  return names.count(type) ? names.at(type) : "unsupported";
}

Call ReadAttributes(const ffi::Dictionary& attributes) {
  Call call;
  size_t known = 1;  // roles
  ForEachAttribute(call, [&](const char* name, auto& value, bool required) {
    if (!required && !attributes.contains(name)) return;
    ++known;
    constexpr bool kIsText = std::is_same_v<decltype(value), std::string&>;
    const auto view =
        Attribute<std::conditional_t<kIsText, std::string_view, Ints>>(attributes, name);
    value.assign(view.begin(), view.end());
  });
  // To ignore an attribute from a later release would be to compute something else.
  Require(attributes.size() == known, "the call",
          "has an attribute that this release does not know");
  return call;
}

}  // namespace

Request ReadRequest(Args args, Rets rets, const ffi::Dictionary& attributes) {
  NamedBuffers named(args, rets, attributes, /*names_results=*/true);
  std::vector<const Role*> roles(args.size() + rets.size());
  for (const Role& role : kRoles) {
    if (const auto index = named.IndexOf(role.name, !role.is_operand())) roles[*index] = &role;
  }
  named.CheckAllFound();
  Call call = ReadAttributes(attributes);
  size_t scratch_bytes = 0;
  for (size_t i = 0; i < roles.size(); ++i) {
    const ffi::AnyBuffer buffer = BufferAt(i, args, rets);
    const auto shape = buffer.dimensions();
    if (roles[i]->shape == Role::kBytes) {
      scratch_bytes = buffer.size_bytes();
    } else {
      call.arrays[std::string(roles[i]->name)] = {DtypeName(buffer.element_type()),
                                                  {shape.begin(), shape.end()}};
    }
  }
  Problem problem = Describe(call);
  // The handler chooses a family that fits the scratch memory at hand, so that a program exported
  // by one release runs on the kernels of another.
  problem.scratch_limit = scratch_bytes;
  return {problem, roles, call.direction, call.family};
}

std::string CallKey(int device, Args args, Rets rets, const ffi::Dictionary& attributes) {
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
  for (const std::string_view name : attributes) {
    add_list(name);
    if (attributes.contains<std::string_view>(name)) {
      add('s'), add_list(attributes.get<std::string_view>(name).value());
    } else if (const auto numbers = attributes.get<Ints>(name); numbers.has_value()) {
      add('i'), add_list(numbers.value());
    } else {
      add(attributes.contains<bool>(name) && attributes.get<bool>(name).value());
    }
  }
  return key;
}

Buffers ReadBuffers(const Request& request, Args args, Rets rets, size_t alignment) {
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
