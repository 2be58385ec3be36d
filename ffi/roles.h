// Every part that an array can play in a custom call. Exported programs hold these names, so they
// and their meanings are permanent. docs/formats.md lists them.
#pragma once

#include <string_view>
#include <type_traits>

#include "core/problem.h"

namespace rrconv {

using Steps = Problem::Steps;

struct Role {
  enum Shape {
    kInput,    // like x
    kSums,     // like the convolution's output
    kOutput,   // like y, which is kSums unless there is a pool
    kFactors,  // like kSums, or with one channel
    kKernel,
    kChannels,     // a value for each channel of each image of the result
    kSetChannels,  // the same for each set
    kInputPixels,
    kOutputPixels,
    kBytes,  // any number
  };
  enum Element { kValue, kValueOrInt32, kGradient, kAccumulator, kLabel, kFloat32, kUint8 };

  std::string_view name;
  Shape shape;
  Element element;
  // A letter for each direction that must, or may, have it: forward, input_grad, kernel_grad and
  // backward.
  std::string_view required, optional;
  void (*bind)(Buffers&, void*);
  BatchSteps Steps::* steps = nullptr;  // null for a result

  bool is_operand() const { return steps != nullptr; }
};

template <auto kMember>
void Bind(Buffers& buffers, void* data) {
  buffers.*kMember = static_cast<std::remove_reference_t<decltype(buffers.*kMember)>>(data);
}

inline constexpr Role kRoles[] = {
    {"x", Role::kInput, Role::kValue, "fkb", "", Bind<&Buffers::x>, &Steps::x},
    {"dy", Role::kOutput, Role::kValue, "ikb", "", Bind<&Buffers::dy>, &Steps::dy},
    {"output", Role::kOutput, Role::kValue, "", "b", Bind<&Buffers::output>, &Steps::output},
    {"given_sums", Role::kSums, Role::kValue, "", "b", Bind<&Buffers::output>, &Steps::output},
    {"output_winners", Role::kOutput, Role::kUint8, "", "ib", Bind<&Buffers::winners>,
     &Steps::winners},
    {"residual", Role::kSums, Role::kValue, "", "f", Bind<&Buffers::residual>, &Steps::residual},
    {"given_factors", Role::kFactors, Role::kAccumulator, "", "fb", Bind<&Buffers::factors>,
     &Steps::factors},
    {"quotients", Role::kSums, Role::kValue, "", "b", Bind<&Buffers::quotients>, &Steps::quotients},
    {"empty_value", Role::kChannels, Role::kAccumulator, "", "f", Bind<&Buffers::empty_value>,
     &Steps::empty_value},
    {"kernel", Role::kKernel, Role::kValue, "fib", "", Bind<&Buffers::kernel>, &Steps::kernel},
    {"bias", Role::kChannels, Role::kValueOrInt32, "", "fib", Bind<&Buffers::bias>, &Steps::bias},
    {"scale", Role::kChannels, Role::kFloat32, "", "f", Bind<&Buffers::scale>, &Steps::scale},
    {"out_scale", Role::kChannels, Role::kFloat32, "", "f", Bind<&Buffers::out_scale>,
     &Steps::out_scale},
    {"regions", Role::kInputPixels, Role::kLabel, "", "fikb", Bind<&Buffers::regions>,
     &Steps::regions},
    {"out_regions", Role::kOutputPixels, Role::kLabel, "", "fikb", Bind<&Buffers::out_regions>,
     &Steps::out_regions},
    {"y", Role::kOutput, Role::kValue, "f", "", Bind<&Buffers::y>},
    {"sums", Role::kSums, Role::kValue, "", "f", Bind<&Buffers::sums>},
    {"winners", Role::kOutput, Role::kUint8, "", "f", Bind<&Buffers::winners>},
    {"factors", Role::kFactors, Role::kAccumulator, "", "f", Bind<&Buffers::factors>},
    {"dz", Role::kSums, Role::kValue, "", "b", Bind<&Buffers::dz>},
    {"dx", Role::kInput, Role::kValue, "i", "b", Bind<&Buffers::dx>},
    {"dkernel", Role::kKernel, Role::kGradient, "k", "b", Bind<&Buffers::dkernel>},
    {"dbias", Role::kSetChannels, Role::kGradient, "", "b", Bind<&Buffers::dbias>},
    {"scratch", Role::kBytes, Role::kUint8, "", "fikb", Bind<&Buffers::scratch>},
};

// Null if there is no such role.
inline const Role* FindRole(std::string_view name) {
  for (const Role& role : kRoles) {
    if (role.name == name) return &role;
  }
  return nullptr;
}

}  // namespace rrconv
