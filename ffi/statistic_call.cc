#include "ffi/statistic_call.h"

#include "ffi/named_buffers.h"

namespace rrconv {
namespace {

// In the order of `Step`.
constexpr struct {
  std::string_view name;
  const char* direction;
} kSteps[] = {{"sum", "forward"},
              {"max", "forward"},
              {"min", "forward"},
              {"moments", "forward"},
              {"gradient_means", "backward"},
              {"broadcast", "input_grad"},
              {"normalize", "forward"},
              {"input_grad", "backward"}};

class Reader {
 public:
  Reader(NamedBuffers& buffers, Statistic& s) : buffers_(buffers), s_(s) {}

  // The first array of positions, and the first table, give the sizes.
  void ReadSizes(const char* array_role, const char* table_role, bool table_is_result) {
    const ffi::AnyBuffer array = Peek(array_role, s_.step == Step::kBroadcast);
    const auto table = Peek(table_role, table_is_result).dimensions();
    type_ = array.element_type(), wide_ = type_ == ffi::F64 ? ffi::F64 : ffi::F32;
    s_.type = FloatType(array_role, array);
    Check(array_role, array, type_, {kAnySize, kAnySize, kAnySize});
    s_.rows = array.dimensions()[0];
    s_.positions = array.dimensions()[1 + s_.channels_first];
    s_.channels = array.dimensions()[2 - s_.channels_first];
    Require(table.size() >= 3 && table[2] > 0 && s_.channels % table[2] == 0, table_role,
            "must have groups that divide the channels");
    s_.regions = table[1], s_.groups = table[2];
  }

  void* Array(const char* role, bool is_result) {
    const int64_t inner = s_.channels_first ? s_.positions : s_.channels;
    return Take(role, is_result, type_, {s_.rows, s_.row_pitch() / inner, inner});
  }
  void* ByChannel(const char* role, bool is_result) {
    return Take(role, is_result, wide_, {s_.rows, s_.regions, s_.channels});
  }
  void* ByGroup(const char* role, bool is_result, int64_t numbers) {
    return Take(role, is_result, wide_, {s_.rows, s_.regions, s_.groups, numbers});
  }

  Statistic::Parameter Parameter(const char* role) {
    if (!Has(role, false)) return {};
    const bool is_shared = Peek(role, false).element_count() == size_t(s_.channels);
    return {Take(role, false, wide_, {is_shared ? 1 : s_.rows, s_.channels}),
            is_shared ? 0 : s_.channels};
  }

  bool Has(const char* role, bool is_result) const {
    return NamedBuffers(buffers_).Find(role, is_result).has_value();
  }

  void* Take(const char* role, bool is_result, ffi::DataType type,
             std::initializer_list<int64_t> shape) {
    const ffi::AnyBuffer buffer = buffers_.Get(role, is_result);
    Check(role, buffer, type, shape);
    return buffer.untyped_data();
  }

 private:
  // A copy does the finding, so that the role does not count as found.
  ffi::AnyBuffer Peek(const char* role, bool is_result) const {
    return NamedBuffers(buffers_).Get(role, is_result);
  }

  NamedBuffers& buffers_;
  Statistic& s_;
  ffi::DataType type_, wide_;
};

void ReadNorm(Reader& read, Statistic& s) {
  const bool finds_moments = s.step == Step::kMoments;
  read.ReadSizes("x", "moments", finds_moments);
  s.x = read.Array("x", false);
  s.moments = read.ByGroup("moments", finds_moments, 4);
  if (finds_moments) return;
  s.scale = read.Parameter("scale"), s.bias = read.Parameter("bias");
  if (read.Has("residual", false)) s.residual = read.Array("residual", false);
  if (s.step == Step::kNormalize) return void(s.y = read.Array("y", true));
  s.dy = read.Array("dy", false);
  s.gradient_means = read.ByGroup("gradient_means", s.reduces(), 2);
  if (s.reduces()) {
    if (s.scale.data) s.dscale = read.ByChannel("dscale", true);
    if (s.bias.data) s.dbias = read.ByChannel("dbias", true);
  } else {
    s.y = read.Array("dx", true);
    if (s.residual) s.dresidual = read.Array("dresidual", true);
  }
}

}  // namespace

Step StepNamed(std::string_view name) {
  const auto found = std::find_if(std::begin(kSteps), std::end(kSteps),
                                  [&](const auto& step) { return step.name == name; });
  Require(found != std::end(kSteps), name, "is no step that this release knows");
  return static_cast<Step>(found - kSteps);
}

const char* DirectionOf(const Statistic& call) {
  return kSteps[static_cast<int>(call.step)].direction;
}

Statistic ReadStatistic(ffi::RemainingArgs args, ffi::RemainingRets rets,
                        const ffi::Dictionary& attributes, std::string_view& family) {
  Statistic s;
  s.step = StepNamed(Attribute<std::string_view>(attributes, "step"));
  s.channels_first = Attribute<bool>(attributes, "channels_first");
  family = Attribute<std::string_view>(attributes, "family");
  Require(attributes.size() == (IsOfNorm(s.step) ? 7 : 4), "the call",
          "has other attributes than its step has in this release");

  NamedBuffers buffers(args, rets, attributes, /*names_results=*/true);
  Reader read(buffers, s);
  if (IsOfNorm(s.step)) {
    s.center = Attribute<bool>(attributes, "center");
    s.epsilon = Attribute<double>(attributes, "epsilon");
    s.activation =
        ActivationNamed(std::string(Attribute<std::string_view>(attributes, "activation")));
    ReadNorm(read, s);
  } else {
    read.ReadSizes(s.reduces() ? "x" : "y", "values", s.reduces());
    s.values = read.ByChannel("values", s.reduces());
    if (s.reduces()) {
      s.x = read.Array("x", false);
      s.sizes = static_cast<int32_t*>(read.Take("sizes", true, ffi::S32, {s.rows, s.regions}));
    } else {
      s.y = read.Array("y", true);
    }
  }
  s.labels = static_cast<int32_t*>(read.Take("regions", false, ffi::S32, {s.rows, s.positions}));
  if (s.reduces()) s.order = buffers.Data<int32_t>("order", ffi::S32, {s.rows, s.positions});
  if (const auto scratch = buffers.Find("scratch", true)) {
    s.scratch = scratch->untyped_data(), s.scratch_bytes = scratch->size_bytes();
  }
  buffers.CheckAllFound();
  return s;
}

}  // namespace rrconv
