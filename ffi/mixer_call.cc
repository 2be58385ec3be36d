#include "ffi/mixer_call.h"

#include <numeric>

namespace rrconv {
namespace {

// The arrays of tokens, in the order of the attribute `offsets`.
constexpr struct {
  const char *role, *gradient_role;
  Columns Mixer::* values;
  Columns PackedMixer::* gradient;
} kTokenArrays[] = {
    {"x", "dx", &Mixer::x, &PackedMixer::dx},
    {"in_gate", "din_gate", &Mixer::in_gate, &PackedMixer::din_gate},
    {"out_gate", "dout_gate", &Mixer::out_gate, &PackedMixer::dout_gate},
    {"skip", "dskip", &Mixer::skip, &PackedMixer::dskip},
};

// A call has `required` attributes, and those of the options that it uses.
void ReadOptions(const ffi::Dictionary& attributes, size_t required, Mixer& m) {
  m.activation = ActivationNamed(Attribute<std::string_view>(attributes, "activation"));
  const bool is_dilated = attributes.contains("dilation"), has_parts = attributes.contains("heads");
  Require(attributes.size() == required + is_dilated + 2 * has_parts, "the call",
          "has an attribute that this release does not know");
  if (is_dilated) {
    const auto dilation = Attribute<Ints>(attributes, "dilation");
    Require(dilation.size() == 1 && 1 <= dilation[0] && dilation[0] <= Mixer::kMostDilation,
            "dilation", "must be one number from 1 to 2^24");
    m.dilation = dilation[0];
  }
  if (!has_parts) return;
  const auto heads = Attribute<Ints>(attributes, "heads");
  Require(1 <= heads.size() && heads.size() <= Mixer::kMostParts, "heads",
          "must have 1 to 4 entries");
  m.part_count = heads.size();
  for (int i = 0; i < m.part_count; ++i) {
    Require(0 <= heads[i] && heads[i] < kMaxExtent, "heads", "must be from 0 to 2^30");
    m.parts[i].head = heads[i];
  }
  m.epsilon = Attribute<double>(attributes, "l2_epsilon");
}

// `buffer_of(i)` is part i of y, or of its cotangent. Together they give the channels.
template <typename F>
void ReadParts(ffi::DataType type, std::initializer_list<int64_t> tokens, F buffer_of, Mixer& m) {
  for (int i = 0; i < m.part_count; ++i) {
    const ffi::AnyBuffer buffer = buffer_of(i);
    Check("y", buffer, type, tokens, /*more_axes=*/1);
    Part& part = m.parts[i];
    part = {buffer.untyped_data(), m.channels, int(buffer.dimensions().back()), part.head};
    Require(part.head == 0 || part.channels % part.head == 0, "heads", "must divide their parts");
    Require((m.channels += part.channels) < kMaxExtent, "y", "must have under 2^30 channels");
  }
}

// Reads the two kernels and the bias. Returns the type of those that all tokens share.
ffi::DataType ReadParameters(NamedBuffers& buffers, ffi::DataType type,
                             std::initializer_list<int64_t> tokens, Mixer& m) {
  const auto own = buffers.Find("token_kernel"), bias = buffers.Find("bias");
  const auto kernel = own ? buffers.Find("kernel") : buffers.Get("kernel");
  const ffi::DataType shared = kernel ? kernel->element_type() : bias ? bias->element_type() : type;
  m.wide_parameters = shared == ffi::F32 && SizeOf(m.type) == 2;
  Require(shared == type || m.wide_parameters, "kernel", "has the wrong type");
  if (own) {
    Check("token_kernel", *own, type, tokens, /*more_axes=*/2);
    m.token_kernel = own->untyped_data();
    m.window = own->dimensions()[tokens.size()];
    m.token_heads = own->dimensions().back();
    Require(m.channels % m.token_heads == 0, "token_kernel", "must have whole heads");
  }
  if (kernel) {
    Check("kernel", *kernel, shared, {own ? m.window : kAnySize, m.channels});
    m.kernel = kernel->untyped_data();
    m.window = kernel->dimensions()[0];
  }
  if (bias) {
    Check("bias", *bias, shared, {m.channels});
    m.bias = bias->untyped_data();
  }
  Require(int64_t{m.window} * m.dilation <= kMaxExtent, "the window",
          "must span at most 2^30 tokens");
  return shared;
}

// The mixer's channels of an array of this width, from an offset.
Columns ColumnsAt(std::string_view role, const Mixer& mixer, void* data, int64_t width,
                  int64_t offset) {
  Require(0 <= offset && offset <= width - mixer.channels, role, "lacks channels at its offset");
  return {static_cast<char*>(data) + offset * SizeOf(mixer.type), width};
}

void ReadLabels(NamedBuffers& buffers, Ints pad_label, PackedMixer& m) {
  const auto regions = buffers.Find("regions");
  Require(pad_label.size() <= regions.has_value(), "pad_label", "is one label, given labels");
  if (!regions) return;
  const bool is_wide = regions->element_type() == ffi::S64;
  const int64_t length = m.length + (m.past ? m.reach() : 0);
  Check("regions", *regions, is_wide ? ffi::S64 : ffi::S32, {kAnySize, length});
  const int64_t rows = regions->dimensions()[0];
  Require(rows == 1 || rows == m.rows, "regions", "must have one row, or those of x");
  m.regions = regions->untyped_data();
  m.labels = is_wide ? LabelType::kInt64 : LabelType::kInt32;
  m.label_pitch = rows == 1 ? 0 : length;
  m.has_pad_label = pad_label.size() == 1;
  m.pad_label = m.has_pad_label ? pad_label[0] : 0;
}

// Lists the columns of dx that no slice covers.
void FindGaps(Ints offsets, char* dx, PackedMixer& m) {
  int64_t starts[] = {offsets[0], offsets[1], offsets[2],
                      offsets[3] == offsets[0] ? -1 : offsets[3], m.x.width};
  std::sort(starts, std::end(starts));
  PackedMixer::Gap* gap = m.gaps;
  int64_t covered = 0;
  for (const int64_t start : starts) {
    if (start < 0) continue;
    Require(start >= covered, "offsets",
            "must not overlap in a backward pass, unless the skip is x");
    if (start > covered)
      *gap++ = {{dx + covered * SizeOf(m.type), m.x.width}, static_cast<int>(start - covered)};
    covered = start + m.channels;
  }
}

void ReadPieces(const ffi::AnyBuffer& gradient, PackedMixer& m) {
  Check("dtoken_kernel", gradient, m.type == ValueType::kF64 ? ffi::F64 : ffi::F32,
        {m.rows, m.length, m.window, kAnySize});
  m.dtoken_kernel = gradient.untyped_data();
  m.pieces = gradient.dimensions().back();
  int common = m.channels / m.token_heads;
  for (const Part& part : m.parts) common = std::gcd(common, std::gcd(part.channels, part.head));
  Require(m.channels % m.pieces == 0 && common % (m.channels / m.pieces) == 0, "dtoken_kernel",
          "must have equal pieces that cross no head or part");
}

}  // namespace

PackedMixer ReadPackedMixer(Args args, Rets rets, const ffi::Dictionary& attributes,
                            size_t own_attributes) {
  PackedMixer m;
  NamedBuffers buffers(args, rets, attributes, /*names_results=*/true);
  const auto offsets = Attribute<Ints>(attributes, "offsets");
  ReadOptions(attributes, 4 + own_attributes, m);
  Require(offsets.size() == 4 && offsets[0] >= 0, "offsets", "must have 4 entries, and one for x");

  const ffi::AnyBuffer x = buffers.Get("x");
  const ffi::DataType type = x.element_type();
  m.type = FloatType("x", x);
  Check("x", x, type, {kAnySize, kAnySize, kAnySize});
  m.rows = x.dimensions()[0];
  m.length = x.dimensions()[1];
  Require(int64_t{m.rows} * (m.length + m.dilation - 1) < kMaxExtent, "x",
          "must have fewer than 2^30 tokens");
  m.tokens = m.rows * m.length;
  const int64_t width = x.dimensions()[2];
  const std::optional<ffi::AnyBuffer> dy = buffers.Find("dy");
  const auto part = [&](int i) {
    constexpr const char *kResults[] = {"y", "y1", "y2", "y3"},
                         *kCotangents[] = {"dy", "dy1", "dy2", "dy3"};
    return !dy ? buffers.Get(kResults[i], true) : i == 0 ? *dy : buffers.Get(kCotangents[i]);
  };
  ReadParts(type, {m.rows, m.length}, part, m);
  const ffi::DataType parameter_type = ReadParameters(buffers, type, {m.rows, m.length}, m);
  const std::initializer_list<int64_t> tokens = {m.rows, m.length, m.channels},
                                       past = {m.rows, m.reach(), m.channels};
  m.past = buffers.Data("past", type, past);
  if (!m.past) m.dilation = std::min(m.dilation, m.length);  // further strands would be empty
  ReadLabels(buffers, Attribute<Ints>(attributes, "pad_label"), m);

  void* dx = dy ? buffers.Take("dx", true, type, {m.rows, m.length, width}) : nullptr;
  for (int i = 0; i < 4; ++i) {
    const auto& [role, gradient_role, values, gradient] = kTokenArrays[i];
    if (offsets[i] >= 0) {
      m.*values = ColumnsAt(role, m, x.untyped_data(), width, offsets[i]);
      if (dy) m.*gradient = ColumnsAt(role, m, dx, width, offsets[i]);
    } else if (const void* own = buffers.Data(role, type, tokens)) {
      m.*values = {const_cast<void*>(own), m.channels};
      if (dy) m.*gradient = {buffers.Take(gradient_role, true, type, tokens), m.channels};
    }
  }
  if (dy) {
    FindGaps(offsets, static_cast<char*>(dx), m);
    m.dkernel = buffers.Take("dkernel", true, parameter_type, {m.window, m.channels});
    if (m.bias) m.dbias = buffers.Take("dbias", true, parameter_type, {m.channels});
    if (m.past) m.dpast = buffers.Take("dpast", true, type, past);
    if (m.token_kernel) ReadPieces(buffers.Get("dtoken_kernel", true), m);
    const ffi::AnyBuffer scratch = buffers.Get("scratch", true);
    m.scratch = scratch.untyped_data();
    m.scratch_bytes = scratch.size_bytes();
  }
  buffers.CheckAllFound();
  return m;
}

Update ReadUpdate(Args args, Rets rets, const ffi::Dictionary& attributes) {
  Update u;
  NamedBuffers operands(args, rets, attributes, /*names_results=*/false);
  const auto offsets = Attribute<Ints>(attributes, "offsets");
  ReadOptions(attributes, 4, u);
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

  for (int i = 0; i < 4; ++i) {
    const char* role = kTokenArrays[i].role;
    const auto buffer = i == 0 ? operands.Get(role) : operands.Find(role);
    if (!buffer) continue;
    Check(role, *buffer, type, {u.tokens, kAnySize});
    u.*kTokenArrays[i].values =
        ColumnsAt(role, u, buffer->untyped_data(), buffer->dimensions()[1], offsets[i]);
  }
  operands.CheckAllFound();
  return u;
}

}  // namespace rrconv
