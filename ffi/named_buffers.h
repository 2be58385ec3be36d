// Reads what XLA hands a handler: its attributes, and its buffers, found by their roles and
// checked.
#pragma once

#include <algorithm>
#include <bitset>
#include <optional>
#include <stdexcept>

#include "ffi/call.h"
#include "xla/ffi/api/ffi.h"

namespace rrconv {

namespace ffi = xla::ffi;
using Args = ffi::RemainingArgs;
using Rets = ffi::RemainingRets;
using Ints = ffi::Span<const int64_t>;

constexpr int64_t kAnySize = -1;

// A call is read at each launch, so its messages are put together only when it fails.
inline void Require(bool holds, std::string_view subject, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + rule);
}

template <typename T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  if (value.has_value()) return value.value();
  throw std::invalid_argument(std::string("the attribute ") + name +
                              " is missing or has the wrong type");
}

// Operands are counted first, and then results.
inline ffi::AnyBuffer BufferAt(size_t i, Args args, Rets rets) {
  return i < args.size() ? args.get<ffi::AnyBuffer>(i).value()
                         : *rets.get<ffi::AnyBuffer>(i - args.size()).value();
}

// After the axes of `shape` the buffer has `more_axes` of any size.
inline void Check(std::string_view role, const ffi::AnyBuffer& buffer, ffi::DataType type,
                  std::initializer_list<int64_t> shape, size_t more_axes = 0) {
  const auto sizes = buffer.dimensions();
  const auto fits = [](int64_t size) { return 0 < size && size < kMaxExtent; };
  const auto agrees = [](int64_t wanted, int64_t size) {
    return wanted == kAnySize || size == wanted;
  };
  Require(buffer.element_type() == type, role, "has the wrong type");
  Require(sizes.size() == shape.size() + more_axes &&
              std::all_of(sizes.begin(), sizes.end(), fits) &&
              std::equal(shape.begin(), shape.end(), sizes.begin(), agrees),
          role, "has a shape that disagrees with the other arrays, or an axis outside 1 to 2^30");
}

inline ValueType FloatType(std::string_view role, const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F16) return ValueType::kF16;
  if (type == ffi::BF16) return ValueType::kBF16;
  Require(type == ffi::F32 || type == ffi::F64, role, "must have a float type");
  return type == ffi::F32 ? ValueType::kF32 : ValueType::kF64;
}

// The attribute `roles` names the operands and then, if `names_results`, the results.
class NamedBuffers {
 public:
  NamedBuffers(Args args, Rets rets, const ffi::Dictionary& attributes, bool names_results)
      : args_(args),
        rets_(rets),
        roles_(Attribute<std::string_view>(attributes, "roles")),
        count_(args.size() + (names_results ? rets.size() : 0)) {}

  // The role's place among the operands and then the results, if the call has it.
  std::optional<size_t> IndexOf(std::string_view role, bool is_result) {
    size_t index = 0;
    for (size_t begin = 0, end; begin < roles_.size(); begin = end + 1, ++index) {
      end = std::min(roles_.find(' ', begin), roles_.size());
      if (roles_.substr(begin, end - begin) != role) continue;
      if (index >= std::min(count_, found_.size()) || is_result != (index >= args_.size())) break;
      found_.set(index);
      return index;
    }
    return std::nullopt;
  }

  std::optional<ffi::AnyBuffer> Find(std::string_view role, bool is_result = false) {
    const auto index = IndexOf(role, is_result);
    return index ? std::optional(BufferAt(*index, args_, rets_)) : std::nullopt;
  }

  ffi::AnyBuffer Get(std::string_view role, bool is_result = false) {
    const auto buffer = Find(role, is_result);
    Require(buffer.has_value(), role, "is missing");
    return *buffer;
  }

  // An operand, or null if the call does not have it.
  template <typename T = void>
  const T* Data(std::string_view role, ffi::DataType type, std::initializer_list<int64_t> shape) {
    const auto buffer = Find(role);
    if (buffer) Check(role, *buffer, type, shape);
    return buffer ? static_cast<const T*>(buffer->untyped_data()) : nullptr;
  }

  // An operand or a result that the call must have.
  void* Take(std::string_view role, bool is_result, ffi::DataType type,
             std::initializer_list<int64_t> shape) {
    const ffi::AnyBuffer buffer = Get(role, is_result);
    Check(role, buffer, type, shape);
    return buffer.untyped_data();
  }

  // After each known role has been asked for.
  void CheckAllFound() const {
    const size_t names = std::count(roles_.begin(), roles_.end(), ' ') + 1;
    Require(found_.count() == count_ && names == count_, "roles",
            count_ > args_.size() ? "must name each operand and then each result once"
                                  : "must name each operand once");
  }

 private:
  Args args_;
  Rets rets_;
  std::string_view roles_;
  size_t count_;
  std::bitset<64> found_;  // no call has so many roles
};

}  // namespace rrconv
