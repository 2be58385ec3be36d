#include "ffi/mixer_call.h"

#include <numeric>

#include "ffi/mixer_operands.h"

namespace rrconv {
namespace {

using Ints = ffi::Span<const int64_t>;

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

PackedMixer ReadPackedMixer(ffi::RemainingArgs args, ffi::RemainingRets rets,
                            const ffi::Dictionary& attributes, size_t own_attributes) {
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

  void* dx = dy ? buffers.Result("dx", type, {m.rows, m.length, width}) : nullptr;
  for (int i = 0; i < 4; ++i) {
    const auto& [role, gradient_role, values, gradient] = kTokenArrays[i];
    if (offsets[i] >= 0) {
      m.*values = ColumnsAt(role, m, x.untyped_data(), width, offsets[i]);
      if (dy) m.*gradient = ColumnsAt(role, m, dx, width, offsets[i]);
    } else if (const void* own = buffers.Data(role, type, tokens)) {
      m.*values = {const_cast<void*>(own), m.channels};
      if (dy) m.*gradient = {buffers.Result(gradient_role, type, tokens), m.channels};
    }
  }
  if (dy) {
    FindGaps(offsets, static_cast<char*>(dx), m);
    m.dkernel = buffers.Result("dkernel", parameter_type, {m.window, m.channels});
    if (m.bias) m.dbias = buffers.Result("dbias", parameter_type, {m.channels});
    if (m.past) m.dpast = buffers.Result("dpast", type, past);
    if (m.token_kernel) ReadPieces(buffers.Get("dtoken_kernel", true), m);
    const ffi::AnyBuffer scratch = buffers.Get("scratch", true);
    m.scratch = scratch.untyped_data();
    m.scratch_bytes = scratch.size_bytes();
  }
  buffers.CheckAllFound();
  return m;
}

}  // namespace rrconv
