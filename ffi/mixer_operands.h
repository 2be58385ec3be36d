// What the custom calls of a mixer and of an update share.
#pragma once

#include "core/mixer.h"
#include "ffi/named_buffers.h"

namespace rrconv {

// A call has `required` attributes, and those of the options that it uses.
inline void ReadOptions(const ffi::Dictionary& attributes, size_t required, Mixer& m) {
  m.activation =
      ActivationNamed(std::string(Attribute<std::string_view>(attributes, "activation")));
  const bool is_dilated = attributes.contains("dilation"), has_parts = attributes.contains("heads");
  Require(attributes.size() == required + is_dilated + 2 * has_parts, "the call",
          "has an attribute that this release does not know");
  if (is_dilated) {
    const auto dilation = Attribute<ffi::Span<const int64_t>>(attributes, "dilation");
    Require(dilation.size() == 1 && 1 <= dilation[0] && dilation[0] <= Mixer::kMostDilation,
            "dilation", "must be one number from 1 to 2^24");
    m.dilation = dilation[0];
  }
  if (!has_parts) return;
  const auto heads = Attribute<ffi::Span<const int64_t>>(attributes, "heads");
  Require(1 <= heads.size() && heads.size() <= Mixer::kMostParts, "heads",
          "must have 1 to 4 entries");
  m.part_count = heads.size();
  for (int i = 0; i < m.part_count; ++i) {
    Require(0 <= heads[i] && heads[i] < kMaxExtent, "heads", "must be from 0 to 2^30");
    m.parts[i].head = heads[i];
  }
  m.epsilon = Attribute<double>(attributes, "l2_epsilon");
}

// Checks an array whose first axes are `tokens`, and which has `rank` more.
inline void CheckTokens(std::string_view role, const ffi::AnyBuffer& buffer, ffi::DataType type,
                        std::initializer_list<int64_t> tokens, size_t rank) {
  const auto sizes = buffer.dimensions();
  const auto fits = [](int64_t size) { return 0 < size && size < kMaxExtent; };
  Require(buffer.element_type() == type, role, "has the wrong type");
  Require(sizes.size() == tokens.size() + rank && std::all_of(sizes.begin(), sizes.end(), fits) &&
              std::equal(tokens.begin(), tokens.end(), sizes.begin()),
          role, "has a shape that disagrees with the other arrays, or an axis outside 1 to 2^30");
}

// `buffer_of(i)` is part i of y, or of its cotangent. Together they give the channels.
template <typename F>
void ReadParts(ffi::DataType type, std::initializer_list<int64_t> tokens, F buffer_of, Mixer& m) {
  for (int i = 0; i < m.part_count; ++i) {
    const ffi::AnyBuffer buffer = buffer_of(i);
    CheckTokens("y", buffer, type, tokens, 1);
    Part& part = m.parts[i];
    part = {buffer.untyped_data(), m.channels, int(buffer.dimensions().back()), part.head};
    Require(part.head == 0 || part.channels % part.head == 0, "heads", "must divide their parts");
    Require((m.channels += part.channels) < kMaxExtent, "y", "must have under 2^30 channels");
  }
}

// Reads the two kernels and the bias. Returns the type of those that all tokens share.
inline ffi::DataType ReadParameters(NamedBuffers& buffers, ffi::DataType type,
                                    std::initializer_list<int64_t> tokens, Mixer& m) {
  const auto own = buffers.Find("token_kernel"), bias = buffers.Find("bias");
  const auto kernel = own ? buffers.Find("kernel") : buffers.Get("kernel");
  const ffi::DataType shared = kernel ? kernel->element_type() : bias ? bias->element_type() : type;
  m.wide_parameters = shared == ffi::F32 && SizeOf(m.type) == 2;
  Require(shared == type || m.wide_parameters, "kernel", "has the wrong type");
  if (own) {
    CheckTokens("token_kernel", *own, type, tokens, 2);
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
inline Columns ColumnsAt(std::string_view role, const Mixer& mixer, void* data, int64_t width,
                         int64_t offset) {
  Require(0 <= offset && offset <= width - mixer.channels, role, "lacks channels at its offset");
  return {static_cast<char*>(data) + offset * SizeOf(mixer.type), width};
}

}  // namespace rrconv
