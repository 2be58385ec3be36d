#include "ffi/update_call.h"

#include "ffi/mixer_operands.h"

namespace rrconv {

Update ReadUpdate(ffi::RemainingArgs args, ffi::RemainingRets rets,
                  const ffi::Dictionary& attributes, std::string_view& family) {
  Update u;
  NamedBuffers operands(args, rets, attributes, /*names_results=*/false);
  const auto offsets = Attribute<ffi::Span<const int64_t>>(attributes, "offsets");
  ReadOptions(attributes, 4, u);
  family = Attribute<std::string_view>(attributes, "family");
  Require(offsets.size() == 4, "offsets", "must have 4 entries");
  Require(rets.size() == u.part_count + 1u, "the call", "must give y and the pool");

  const auto result = [&](int i) { return *rets.get<ffi::AnyBuffer>(i).value(); };
  const ffi::AnyBuffer y = result(0), pool = operands.Get("pool");
  const ffi::AnyBuffer slots = operands.Get("slots");
  const ffi::DataType type = y.element_type();
  u.type = FloatType("y", y);
  u.pool_type = FloatType("pool", pool);
  Require(u.pool_type == u.type || SizeOf(u.pool_type) > SizeOf(u.type), "pool", "must hold x");
  Check("y", y, type, {kAnySize, kAnySize});
  u.tokens = y.dimensions()[0];
  ReadParts(type, {u.tokens}, result, u);
  ReadParameters(operands, type, {u.tokens}, u);
  Check("pool", pool, pool.element_type(), {kAnySize, kAnySize, u.channels});
  u.capacity = pool.dimensions()[0];
  u.history = pool.dimensions()[1];
  Require(u.history >= u.reach(), "pool", "must have a history of at least the window's reach");
  u.pool = pool.untyped_data();
  Require(result(u.part_count).untyped_data() == u.pool, "pool",
          "must be aliased to the last result");

  Check("slots", slots, ffi::S32, {kAnySize});
  u.requests = slots.dimensions()[0];
  u.slots = static_cast<const int32_t*>(slots.untyped_data());
  u.cumulative_lengths = operands.Data<int32_t>("cumulative_lengths", ffi::S32, {u.requests + 1});
  u.rejected = operands.Data<int32_t>("rejected", ffi::S32, {u.requests});
  u.has_state = operands.Data<uint8_t>("has_state", ffi::PRED, {u.requests});
  u.parents = operands.Data<int32_t>("parents", ffi::S32, {u.tokens});
  Require(u.cumulative_lengths || u.requests == u.tokens, "slots", "must have one for each token");

  const auto columns = [&](std::string_view role, int64_t offset) -> Columns {
    const auto buffer = operands.Find(role);
    if (!buffer) return {};
    Check(role, *buffer, type, {u.tokens, kAnySize});
    return ColumnsAt(role, u, buffer->untyped_data(), buffer->dimensions()[1], offset);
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
