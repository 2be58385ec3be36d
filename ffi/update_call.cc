#include "ffi/update_call.h"

#include <algorithm>
#include <optional>

#include "ffi/attributes.h"
#include "ffi/call.h"

namespace rrconv {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kAnySize = -1;

// A call is read at each launch, so its messages are put together only when it fails.
void Require(bool holds, std::string_view subject, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + rule);
}

void Check(std::string_view role, const ffi::AnyBuffer& buffer, ffi::DataType type,
           std::initializer_list<int64_t> shape) {
  const auto sizes = buffer.dimensions();
  const auto fits = [](int64_t size, int64_t wanted) {
    return 0 < size && size < kMaxExtent && (wanted == kAnySize || size == wanted);
  };
  Require(buffer.element_type() == type, role, "has the wrong type");
  Require(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), fits), role,
          "has a shape that disagrees with the other arrays, or an axis outside 1 to 2^30");
}

ValueType FloatType(std::string_view role, const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F16) return ValueType::kF16;
  if (type == ffi::BF16) return ValueType::kBF16;
  Require(type == ffi::F32 || type == ffi::F64, role, "must have a float type");
  return type == ffi::F32 ? ValueType::kF32 : ValueType::kF64;
}

class Operands {
 public:
  Operands(ffi::RemainingArgs args, std::string_view roles) : args_(args), roles_(roles) {}

  std::optional<ffi::AnyBuffer> Find(std::string_view role) {
    size_t index = 0;
    for (size_t begin = 0, end; begin < roles_.size(); begin = end + 1, ++index) {
      end = std::min(roles_.find(' ', begin), roles_.size());
      if (roles_.substr(begin, end - begin) != role || index >= args_.size()) continue;
      ++found_;
      return args_.get<ffi::AnyBuffer>(index).value();
    }
    return std::nullopt;
  }

  ffi::AnyBuffer Get(std::string_view role) {
    const auto buffer = Find(role);
    Require(buffer.has_value(), role, "is missing");
    return *buffer;
  }

  // Null if the call does not have it.
  template <typename T>
  const T* Data(std::string_view role, ffi::DataType type, int64_t size) {
    const auto buffer = Find(role);
    if (buffer) Check(role, *buffer, type, {size});
    return buffer ? static_cast<const T*>(buffer->untyped_data()) : nullptr;
  }

  // After each known role has been asked for once.
  void CheckAllFound() const {
    const size_t names = std::count(roles_.begin(), roles_.end(), ' ') + 1;
    Require(found_ == args_.size() && names == found_, "roles", "must name each operand once");
  }

 private:
  ffi::RemainingArgs args_;
  std::string_view roles_;
  size_t found_ = 0;
};

}  // namespace

Update ReadUpdate(ffi::RemainingArgs args, ffi::RemainingRets rets,
                  const ffi::Dictionary& attributes, std::string_view& family) {
  Update u;
  Operands operands(args, Attribute<std::string_view>(attributes, "roles"));
  const auto offsets = Attribute<ffi::Span<const int64_t>>(attributes, "offsets");
  u.activation =
      ActivationNamed(std::string(Attribute<std::string_view>(attributes, "activation")));
  family = Attribute<std::string_view>(attributes, "family");
  Require(attributes.size() == 4, "the call", "has an attribute that this release does not know");
  Require(offsets.size() == 4, "offsets", "must have 4 entries");
  Require(rets.size() == 2, "the call", "must give y and the pool");

  const ffi::AnyBuffer y = *rets.get<ffi::AnyBuffer>(0).value(), pool = operands.Get("pool");
  const ffi::AnyBuffer kernel = operands.Get("kernel"), slots = operands.Get("slots");
  const ffi::DataType type = y.element_type();
  u.type = FloatType("y", y);
  u.pool_type = FloatType("pool", pool);
  Require(u.pool_type == u.type || SizeOf(u.pool_type) > SizeOf(u.type), "pool", "must hold x");
  Check("y", y, type, {kAnySize, kAnySize});
  u.tokens = y.dimensions()[0];
  u.channels = y.dimensions()[1];
  Check("pool", pool, pool.element_type(), {kAnySize, kAnySize, u.channels});
  Check("kernel", kernel, type, {kAnySize, u.channels});
  u.capacity = pool.dimensions()[0];
  u.history = pool.dimensions()[1];
  u.window = kernel.dimensions()[0];
  Require(u.history >= u.window - 1, "pool", "must have a history of at least window - 1");
  u.y = y.untyped_data();
  u.pool = pool.untyped_data();
  u.kernel = kernel.untyped_data();
  Require(rets.get<ffi::AnyBuffer>(1).value()->untyped_data() == u.pool, "pool",
          "must be aliased to the second result");

  Check("slots", slots, ffi::S32, {kAnySize});
  u.requests = slots.dimensions()[0];
  u.slots = static_cast<const int32_t*>(slots.untyped_data());
  u.cumulative_lengths = operands.Data<int32_t>("cumulative_lengths", ffi::S32, u.requests + 1);
  u.rejected = operands.Data<int32_t>("rejected", ffi::S32, u.requests);
  u.has_state = operands.Data<uint8_t>("has_state", ffi::PRED, u.requests);
  u.bias = operands.Data<void>("bias", type, u.channels);
  Require(u.cumulative_lengths || u.requests == u.tokens, "slots", "must have one for each token");

  const auto columns = [&](std::string_view role, int64_t offset) -> Update::Columns {
    const auto buffer = operands.Find(role);
    if (!buffer) return {};
    Check(role, *buffer, type, {u.tokens, kAnySize});
    const int64_t width = buffer->dimensions()[1];
    Require(0 <= offset && offset <= width - u.channels, role, "lacks channels at its offset");
    return {static_cast<const char*>(buffer->untyped_data()) + offset * SizeOf(u.type), width};
  };
  u.x = columns("x", offsets[0]);
  u.in_gate = columns("in_gate", offsets[1]);
  u.out_gate = columns("out_gate", offsets[2]);
  u.skip = columns("skip", offsets[3]);
  Require(u.x.data != nullptr, "x", "is missing");
  operands.CheckAllFound();
  return u;
}

}  // namespace rrconv
