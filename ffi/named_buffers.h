// The buffers of the custom call of a mixer or a statistic, found by their roles and checked.
#pragma once

#include <algorithm>
#include <optional>

#include "ffi/attributes.h"
#include "ffi/call.h"

namespace rrconv {

namespace ffi = xla::ffi;

constexpr int64_t kAnySize = -1;

// A call is read at each launch, so its messages are put together only when it fails.
inline void Require(bool holds, std::string_view subject, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + rule);
}

inline void Check(std::string_view role, const ffi::AnyBuffer& buffer, ffi::DataType type,
                  std::initializer_list<int64_t> shape) {
  const auto sizes = buffer.dimensions();
  const auto fits = [](int64_t size, int64_t wanted) {
    return 0 < size && size < kMaxExtent && (wanted == kAnySize || size == wanted);
  };
  Require(buffer.element_type() == type, role, "has the wrong type");
  Require(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), fits), role,
          "has a shape that disagrees with the other arrays, or an axis outside 1 to 2^30");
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
  NamedBuffers(ffi::RemainingArgs args, ffi::RemainingRets rets, const ffi::Dictionary& attributes,
               bool names_results)
      : args_(args),
        rets_(rets),
        roles_(Attribute<std::string_view>(attributes, "roles")),
        count_(args.size() + (names_results ? rets.size() : 0)) {}

  std::optional<ffi::AnyBuffer> Find(std::string_view role, bool is_result = false) {
    size_t index = 0;
    for (size_t begin = 0, end; begin < roles_.size(); begin = end + 1, ++index) {
      end = std::min(roles_.find(' ', begin), roles_.size());
      if (roles_.substr(begin, end - begin) != role || index >= count_) continue;
      if (is_result != (index >= args_.size())) break;
      ++found_;
      return is_result ? *rets_.get<ffi::AnyBuffer>(index - args_.size()).value()
                       : args_.get<ffi::AnyBuffer>(index).value();
    }
    return std::nullopt;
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

  void* Result(std::string_view role, ffi::DataType type, std::initializer_list<int64_t> shape) {
    const ffi::AnyBuffer buffer = Get(role, true);
    Check(role, buffer, type, shape);
    return buffer.untyped_data();
  }

  // After each known role has been asked for once.
  void CheckAllFound() const {
    const size_t names = std::count(roles_.begin(), roles_.end(), ' ') + 1;
    Require(found_ == count_ && names == found_, "roles", "must name each operand once");
  }

 private:
  ffi::RemainingArgs args_;
  ffi::RemainingRets rets_;
  std::string_view roles_;
  size_t count_, found_ = 0;
};

}  // namespace rrconv
