#include "ffi/statistic_call.h"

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

class Reader : public NamedBuffers {
 public:
  Reader(Args args, Rets rets, const ffi::Dictionary& attributes, Statistic& s)
      : NamedBuffers(args, rets, attributes, /*names_results=*/true), s_(s) {}

  // The first array of positions, and the first table, give the sizes.
  void ReadSizes(const char* array_role, const char* table_role, bool table_is_result) {
    const ffi::AnyBuffer array = Get(array_role, s_.step == Step::kBroadcast);
    const auto table = Get(table_role, table_is_result).dimensions();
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
    if (!Find(role)) return {};
    const bool is_shared = Get(role).element_count() == size_t(s_.channels);
    return {Take(role, false, wide_, {is_shared ? 1 : s_.rows, s_.channels}),
            is_shared ? 0 : s_.channels};
  }

 private:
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
  if (read.Find("residual")) s.residual = read.Array("residual", false);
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

Statistic ReadStatistic(Args args, Rets rets, const ffi::Dictionary& attributes) {
  Statistic s;
  s.step = StepNamed(Attribute<std::string_view>(attributes, "step"));
  s.channels_first = Attribute<bool>(attributes, "channels_first");
  Require(attributes.size() == (IsOfNorm(s.step) ? 7 : 4), "the call",
          "has other attributes than its step has in this release");

  Reader read(args, rets, attributes, s);
  if (IsOfNorm(s.step)) {
    s.center = Attribute<bool>(attributes, "center");
    s.epsilon = Attribute<double>(attributes, "epsilon");
    s.activation = ActivationNamed(Attribute<std::string_view>(attributes, "activation"));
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
  if (s.reduces()) s.order = read.Data<int32_t>("order", ffi::S32, {s.rows, s.positions});
  if (const auto scratch = read.Find("scratch", true)) {
    s.scratch = scratch->untyped_data(), s.scratch_bytes = scratch->size_bytes();
  }
  read.CheckAllFound();
  return s;
}

}  // namespace rrconv
