#include "ffi/call.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "core/activation.h"
#include "ffi/roles.h"

namespace rrconv {
namespace {

void Require(bool holds, const std::string& rule) {
  if (!holds) throw std::invalid_argument(rule);
}

// NVIDIA's libraries obey this variable, and so lax does.
bool EnvironmentForbidsTf32() {
  const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
  return value != nullptr && std::string_view(value) == "0";
}

template <typename T>
const T& Lookup(const std::map<std::string, T>& table, const std::string& key, const char* what) {
  const auto found = table.find(key);
  Require(found != table.end(), std::string("unexpected ") + what + " '" + key + "'");
  return found->second;
}

// The axis of a convolution or of a pool.
Axis MakeAxis(int64_t in, int64_t out, int64_t taps, int64_t stride, int64_t dilation,
              int64_t pad) {
  for (const int64_t size : {in, out, taps, stride, dilation}) {
    Require(0 < size && size <= kMaxExtent,
            "sizes, windows, strides and dilation must be from 1 to 2^30");
  }
  Require(-kMaxExtent <= pad && pad <= kMaxExtent, "the padding must be at most 2^30");
  const int64_t reach = (out - 1) * stride + (taps - 1) * dilation;
  Require(std::max(reach, in) + std::abs(pad) <= kMaxExtent,
          "a padded spatial axis must have at most 2^30 positions");
  return {static_cast<int>(in),     static_cast<int>(out),      static_cast<int>(taps),
          static_cast<int>(stride), static_cast<int>(dilation), static_cast<int>(pad)};
}

// Whether the product of positive factors is at most `limit`.
bool ProductAtMost(const std::vector<int64_t>& factors, int64_t limit) {
  for (const int64_t factor : factors) limit /= factor;
  return limit > 0;
}

const std::map<std::string, Direction> kDirections = {
    {"forward", Direction::kForward},
    {"input_grad", Direction::kInputGrad},
    {"kernel_grad", Direction::kKernelGrad},
    {"backward", Direction::kBackward},
};
const std::map<std::string, Activation> kActivations = {
    {"", Activation::kNone},
    {"relu", Activation::kRelu},
    {"sigmoid", Activation::kSigmoid},
    {"hard_swish", Activation::kHardSwish},
    {"silu", Activation::kSilu},
    {"gelu", Activation::kGelu},
    {"gelu_exact", Activation::kGeluExact},
    {"relu6", Activation::kRelu6},
};
const std::map<std::string, ValueType> kValueTypes = {
    {"float16", ValueType::kF16}, {"bfloat16", ValueType::kBF16}, {"float32", ValueType::kF32},
    {"float64", ValueType::kF64}, {"int8", ValueType::kI8},
};
const std::map<std::string, bool> kAllowsTf32 = {{"", false}, {"tf32", true}};
const std::map<std::string, Pool> kPools = {
    {"", Pool::kNone}, {"max", Pool::kMax}, {"avg", Pool::kAvg}};
const std::map<std::string, Normalize> kNormalizations = {
    {"", Normalize::kNone}, {"count", Normalize::kCount}, {"weight", Normalize::kWeight}};
const std::map<std::string, Padding> kPaddings = {
    {"zeros", Padding::kZeros},         {"wrap", Padding::kWrap}, {"reflect", Padding::kReflect},
    {"symmetric", Padding::kSymmetric}, {"edge", Padding::kEdge},
};
const std::map<std::string, bool> kIsMaximum = {{"", false}, {"max", true}};
const std::map<std::string, bool> kImagesFirstLayouts = {{"", false}, {"images_first", true}};
const std::map<std::string, LabelType> kLabelTypes = {
    {"int32", LabelType::kInt32},
    {"int64", LabelType::kInt64},
};

class Describer {
 public:
  explicit Describer(const Call& call) : call_(call) {}

  Problem Run() {
    ReadRoles();
    ReadLayout();
    ReadReduction();
    ReadPooling();
    ReadSizes();
    ReadPaddingModes();
    ReadLabelsAndEpilogue();
    ReadNormalization();
    CheckQuantization();
    CheckShapes();
    p_.forced = !call_.family.empty() && call_.family.back() != '?';
    return p_;
  }

 private:
  bool Has(const std::string& role) const { return call_.arrays.count(role) != 0; }

  // The first of two roles with the same shape that the call has.
  const ArrayType& Either(const char* role, const char* other) const {
    const ArrayType& array = call_.arrays.at(Has(role) ? role : other);
    Require(array.shape.size() == 7, "values and kernels must have 7 axes");
    return array;
  }

  void ReadRoles() {
    p_.direction = Lookup(kDirections, call_.direction, "direction");
    const auto lists = [&](std::string_view letters) {
      return letters.find(call_.direction[0]) != letters.npos;
    };
    for (const Role& role : kRoles) {
      const std::string name(role.name);
      Require(Has(name) || !lists(role.required), name + " is missing");
    }
    for (const auto& [role, array] : call_.arrays) {
      const Role* known = FindRole(role);
      Require(known && (lists(known->required) || lists(known->optional)),
              call_.direction + " takes no " + role);
      for (const int64_t size : array.shape) {
        Require(0 < size && size <= kMaxExtent,
                "each axis of " + role + " must have 1 to 2^30 elements");
      }
    }
  }

  // From here on, every shape has the sets first.
  void ReadLayout() {
    p_.images_first = Lookup(kImagesFirstLayouts, call_.layout, "layout");
    for (auto& [role, array] : call_.arrays) {
      const bool has_images = FindRole(role)->shape != Role::kKernel && array.shape.size() >= 2;
      if (p_.images_first && has_images) std::swap(array.shape[0], array.shape[1]);
    }
  }

  void ReadReduction() {
    p_.maximum = Lookup(kIsMaximum, call_.reduction, "reduction");
    const bool is_gradient = p_.direction == Direction::kInputGrad;
    Require(!is_gradient || Has("output_winners") == p_.maximum,
            "an input gradient takes output_winners if, and only if, it is that of a maximum");
    if (!p_.maximum) return;
    Require(!p_.sums_over_batch() && call_.pool.empty() && call_.activation.empty() &&
                call_.normalize.empty() && !Has("bias") && !Has("residual") &&
                !Has("given_factors") && call_.dilation == std::vector<int64_t>{1, 1, 1},
            "a maximum has no kernel gradient, pool, dilation or epilogue");
    const auto& kernel = Either("kernel", "").shape;
    Require(
        !(Has("winners") || is_gradient) || ProductAtMost({kernel[1], kernel[2], kernel[3]}, 255),
        "winners needs a window of at most 255 taps");
  }

  void ReadPooling() {
    Pooling& pooling = p_.pooling;
    pooling.kind = Lookup(kPools, call_.pool, "pool");
    pooling.has_winners = !p_.maximum && (Has("winners") || Has("output_winners"));
    Require(!pooling.has_winners || pooling.kind == Pool::kMax, "winners needs max pooling");
    for (const auto* list :
         {&call_.pool_input, &call_.pool_window, &call_.pool_strides, &call_.pool_padding}) {
      Require(list->size() == (p_.pooled() ? 3 : 0),
              "pool_input, pool_window, pool_strides and pool_padding come with pool, and have 3 "
              "entries each");
    }
    if (!p_.pooled()) return;
    Require((p_.direction == Direction::kForward || Has("output_winners")) && !Has("regions"),
            "pooling is for calls without labels that go forward or have output_winners");
    const ArrayType& out = Either("y", "dy");
    int i = 0;
    for (Axis* axis : {&pooling.depth, &pooling.height, &pooling.width}) {
      *axis = MakeAxis(call_.pool_input[i], out.shape[2 + i], call_.pool_window[i],
                       call_.pool_strides[i], 1, call_.pool_padding[i]);
      ++i;
    }
    Require(ProductAtMost(call_.pool_window, kMaxExtent),
            "a pool window must have at most 2^30 positions");
    Require(!pooling.has_winners || pooling.taps() <= 256,
            "winners needs a pool window of at most 256 positions");
    // No buffer has the convolution's output shape, so nothing else bounds it.
    Require(ProductAtMost(call_.pool_input, kMaxExtent * kMaxExtent),
            "pool_input must have at most 2^60 positions");
  }

  void ReadSizes() {
    const ArrayType &in = Either("x", "dx"), &out = Either("y", "dy");
    const ArrayType& kernel = Either("dkernel", "kernel");
    p_.type = ValueTypeNamed(in.dtype);
    p_.tf32 = Lookup(kAllowsTf32, call_.precision, "precision") && p_.type == ValueType::kF32 &&
              !EnvironmentForbidsTf32();
    for (const char* role : {"dkernel", "dbias"}) {
      if (!Has(role) || SizeOf(p_.type) != 2) continue;
      p_.wide_gradients |= call_.arrays.at(role).dtype == "float32";
    }
    p_.sets = kernel.shape[0];
    for (const auto& [role, array] : call_.arrays) {
      if (role == "kernel" || role == "dkernel" || array.shape.size() < 2) continue;
      p_.sets = std::max<int>(p_.sets, array.shape[0]);
      p_.images = std::max<int>(p_.images, array.shape[1]);
    }
    p_.in_per_group = kernel.shape[4];
    p_.groups = kernel.shape[5];
    p_.out_per_group = kernel.shape[6];
    Require(p_.batch() <= kMaxExtent &&
                int64_t{p_.groups} * std::max(p_.in_per_group, p_.out_per_group) <= kMaxExtent,
            "the batch and the channels must each number at most 2^30");

    Require(call_.strides.size() == 3 && call_.dilation.size() == 3 && call_.padding.size() == 3,
            "strides, dilation and padding must have 3 entries each");
    int i = 0;
    for (Axis* axis : {&p_.depth, &p_.height, &p_.width}) {
      *axis = MakeAxis(in.shape[2 + i], p_.pooled() ? call_.pool_input[i] : out.shape[2 + i],
                       kernel.shape[1 + i], call_.strides[i], call_.dilation[i], call_.padding[i]);
      ++i;
    }
  }

  void ReadPaddingModes() {
    if (call_.padding_mode.empty()) return;
    std::istringstream names(call_.padding_mode);
    for (Axis* axis : {&p_.depth, &p_.height, &p_.width}) {
      std::string name;
      names >> name;
      axis->mode = Lookup(kPaddings, name, "padding mode");
    }
    Require(names.eof(), "padding_mode must have 3 names");
  }

  void ReadNormalization() {
    p_.normalize = Lookup(kNormalizations, call_.normalize, "normalize");
    p_.has_empty_value = Has("empty_value");
    p_.has_quotients = Has("quotients");
    if (p_.normalize != Normalize::kNone) {
      Require(p_.direction == Direction::kForward && !Has("given_factors"),
              "normalize is for a forward pass without given_factors");
      const bool counts = p_.normalize == Normalize::kCount;
      if (Has("factors")) p_.factors = counts ? Factors::kByPixel : Factors::kByChannel;
    } else {
      Require(!Has("factors") && !p_.has_empty_value, "factors and empty_value need normalize");
      Require(Has("given_factors") || !p_.has_quotients, "quotients needs given_factors");
      if (!Has("given_factors")) return;
      const auto& shape = Either("given_factors", "").shape;
      p_.factors = shape[5] * shape[6] == 1 ? Factors::kByPixel : Factors::kByChannel;
    }
    Require(!p_.pooled() && !p_.has_output && p_.type != ValueType::kI8,
            "a normalised call has no pool, no output operand and no int8");
  }

  void ReadLabelsAndEpilogue() {
    Require(Has("regions") == Has("out_regions"), "regions and out_regions come together");
    if (Has("regions")) {
      p_.labels = Lookup(kLabelTypes, call_.arrays.at("regions").dtype, "label type");
    }
    Require(call_.pad_label.size() <= (p_.labelled() ? 1 : 0),
            "pad_label is one label, given labels");
    p_.has_pad_label = !call_.pad_label.empty();
    p_.pad_label = p_.has_pad_label ? call_.pad_label[0] : 0;
    p_.has_bias = Has("bias");
    p_.has_residual = Has("residual");
    p_.activation = ActivationNamed(call_.activation);
    Require(p_.activation == Activation::kNone || p_.direction != Direction::kKernelGrad,
            call_.direction + " takes no activation");
    Require(p_.has_bias || !Has("dbias"), "dbias needs bias");
    p_.has_output = !p_.maximum && (Has("output") || Has("output_winners") || Has("given_sums"));
    p_.keeps_sums = Has("sums");
    Require(!(p_.keeps_sums || Has("given_sums")) ||
                (SlopeNeedsSums(p_.activation) && !p_.pooled() && !Has("output") &&
                 !Has("given_factors") && call_.normalize.empty() && p_.type != ValueType::kI8),
            "sums are kept for an activation other than relu, without a pool, normalisation or "
            "int8");
    p_.gives_dz = Has("dz");
    p_.stops_at_dz = p_.gives_dz && !Has("dkernel");
    Require(!p_.gives_dz || ((p_.has_output || Has("quotients")) && !Has("dx")),
            "dz comes from the output or the quotients, in place of dx");
    Require(!p_.stops_at_dz || (Has("dbias") && !p_.pooled() && !Has("given_factors")),
            "dz without dkernel comes with dbias, and without a pool or factors");
    if (p_.has_output) {
      Require(Has("dkernel") || p_.gives_dz, "a backward pass from the output gives dkernel or dz");
      Require(Has("given_sums") ||
                  p_.activation == (Has("output") ? Activation::kRelu : Activation::kNone),
              "a backward pass from the output takes output with relu, and no other activation");
    } else if (p_.direction == Direction::kBackward && Has("given_factors")) {
      Require(!p_.has_bias && p_.activation == Activation::kNone,
              "a normalised backward pass takes no bias or activation");
    } else if (p_.direction == Direction::kBackward && !p_.has_bias &&
               p_.activation == Activation::kNone) {
      Require(Has("dx") && Has("dkernel"), "a linear backward pass gives dx and dkernel");
    }
  }

  void CheckQuantization() const {
    const bool quantized = p_.type == ValueType::kI8;
    Require(Has("scale") == quantized && Has("out_scale") == quantized,
            "int8 needs scale and out_scale, and no other type takes them");
    Require(!quantized || !(p_.labelled() || p_.has_residual || p_.pooled()),
            "int8 takes no labels, residual or pooling");
  }

  std::string ElementOf(const Role& role) const {
    const std::string& value = Either("x", "dx").dtype;
    switch (role.element) {
      case Role::kValueOrInt32:
        return p_.type == ValueType::kI8 ? "int32" : value;
      case Role::kGradient:
        return p_.wide_gradients ? "float32" : value;
      case Role::kAccumulator:
        return p_.type == ValueType::kF64 ? "float64" : "float32";
      case Role::kLabel:
        return p_.labels == LabelType::kInt64 ? "int64" : "int32";
      case Role::kFloat32:
        return "float32";
      case Role::kUint8:
        return "uint8";
      default:
        return value;
    }
  }

  // If it is not shared along the batch.
  std::vector<int64_t> ShapeOf(const Role& role) const {
    const bool pooled = role.shape == Role::kOutput && p_.pooled();
    const Axis &d = pooled ? p_.pooling.depth : p_.depth,
               &h = pooled ? p_.pooling.height : p_.height,
               &w = pooled ? p_.pooling.width : p_.width;
    switch (role.shape) {
      case Role::kInput:
        return {p_.sets, p_.images, d.in, h.in, w.in, p_.groups, p_.in_per_group};
      case Role::kKernel:
        return {p_.sets, d.taps, h.taps, w.taps, p_.in_per_group, p_.groups, p_.out_per_group};
      case Role::kChannels:
        return {p_.sets, p_.images, p_.groups, p_.result_channels() / p_.groups};
      case Role::kSetChannels:
        return {p_.sets, 1, p_.groups, p_.out_per_group};
      case Role::kInputPixels:
        return {p_.sets, p_.images, d.in, h.in, w.in};
      case Role::kOutputPixels:
        return {p_.sets, p_.images, d.out, h.out, w.out};
      case Role::kFactors:
        if (p_.factors == Factors::kByPixel) return {p_.sets, p_.images, d.out, h.out, w.out, 1, 1};
        [[fallthrough]];
      default:
        return {p_.sets, p_.images, d.out, h.out, w.out, p_.groups, p_.out_per_group};
    }
  }

  // Checks each array's type and shape, and finds the batch steps of the operands, which alone may
  // be shared.
  void CheckShapes() {
    for (const Role& role : kRoles) {
      const std::string name(role.name);
      if (!Has(name) || role.shape == Role::kBytes) continue;
      const ArrayType& array = call_.arrays.at(name);
      Require(array.dtype == ElementOf(role), name + " must be " + ElementOf(role));
      const size_t batch_axes = role.shape == Role::kKernel ? 1 : 2;
      std::vector<int64_t> shape = ShapeOf(role);
      for (size_t i = 0; role.is_operand() && i < std::min(batch_axes, array.shape.size()); ++i) {
        if (array.shape[i] == 1) shape[i] = 1;
      }
      Require(array.shape == shape, "the shape of " + name + " disagrees with the other arrays");
      if (!role.is_operand()) continue;
      const int sets = shape[0], images = batch_axes == 2 ? shape[1] : 1;
      const BatchSteps dense = p_.images_first ? BatchSteps{1, sets} : BatchSteps{images, 1};
      p_.steps.*role.steps = {sets > 1 ? dense.per_set : 0, images > 1 ? dense.per_image : 0};
    }
  }

  Call call_;
  Problem p_;
};

}  // namespace

Activation ActivationNamed(std::string_view name) {
  return Lookup(kActivations, std::string(name), "activation");
}

ValueType ValueTypeNamed(const std::string& name) {
  return Lookup(kValueTypes, name, "value type");
}

Problem Describe(const Call& call) { return Describer(call).Run(); }

}  // namespace rrconv
