// Every part that an array can play in a custom call. Exported programs hold these names, so they
// and their meanings are permanent. docs/formats.md lists them.
#pragma once

#include <string_view>
#include <type_traits>

#include "core/problem.h"

namespace rrconv {

struct Role {
  enum Access { kOperand, kResult };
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
  Access access;
  Shape shape;
  Element element;
  // A letter for each direction that must, or may, have it: forward, input_grad, kernel_grad and
  // backward.
  std::string_view required, optional;
  void (*bind)(Buffers&, void*);
  BatchSteps Problem::Steps::* steps = nullptr;  // of an operand
};

template <auto kMember>
void Bind(Buffers& buffers, void* data) {
  buffers.*kMember = static_cast<std::remove_reference_t<decltype(buffers.*kMember)>>(data);
}

inline constexpr Role kRoles[] = {
    {"x", Role::kOperand, Role::kInput, Role::kValue, "fkb", "", Bind<&Buffers::x>,
     &Problem::Steps::x},
    {"dy", Role::kOperand, Role::kOutput, Role::kValue, "ikb", "", Bind<&Buffers::dy>,
     &Problem::Steps::dy},
    {"output", Role::kOperand, Role::kOutput, Role::kValue, "", "b", Bind<&Buffers::output>,
     &Problem::Steps::output},
    {"given_sums", Role::kOperand, Role::kSums, Role::kValue, "", "b", Bind<&Buffers::output>,
     &Problem::Steps::output},
    {"output_winners", Role::kOperand, Role::kOutput, Role::kUint8, "", "ib",
     Bind<&Buffers::winners>, &Problem::Steps::winners},
    {"residual", Role::kOperand, Role::kSums, Role::kValue, "", "f", Bind<&Buffers::residual>,
     &Problem::Steps::residual},
    {"given_factors", Role::kOperand, Role::kFactors, Role::kAccumulator, "", "fb",
     Bind<&Buffers::factors>, &Problem::Steps::factors},
    {"quotients", Role::kOperand, Role::kSums, Role::kValue, "", "b", Bind<&Buffers::quotients>,
     &Problem::Steps::quotients},
    {"empty_value", Role::kOperand, Role::kChannels, Role::kAccumulator, "", "f",
     Bind<&Buffers::empty_value>, &Problem::Steps::empty_value},
    {"kernel", Role::kOperand, Role::kKernel, Role::kValue, "fib", "", Bind<&Buffers::kernel>,
     &Problem::Steps::kernel},
    {"bias", Role::kOperand, Role::kChannels, Role::kValueOrInt32, "", "fib", Bind<&Buffers::bias>,
     &Problem::Steps::bias},
    {"scale", Role::kOperand, Role::kChannels, Role::kFloat32, "", "f", Bind<&Buffers::scale>,
     &Problem::Steps::scale},
    {"out_scale", Role::kOperand, Role::kChannels, Role::kFloat32, "", "f",
     Bind<&Buffers::out_scale>, &Problem::Steps::out_scale},
    {"regions", Role::kOperand, Role::kInputPixels, Role::kLabel, "", "fikb",
     Bind<&Buffers::regions>, &Problem::Steps::regions},
    {"out_regions", Role::kOperand, Role::kOutputPixels, Role::kLabel, "", "fikb",
     Bind<&Buffers::out_regions>, &Problem::Steps::out_regions},
    {"y", Role::kResult, Role::kOutput, Role::kValue, "f", "", Bind<&Buffers::y>},
    {"sums", Role::kResult, Role::kSums, Role::kValue, "", "f", Bind<&Buffers::sums>},
    {"winners", Role::kResult, Role::kOutput, Role::kUint8, "", "f", Bind<&Buffers::winners>},
    {"factors", Role::kResult, Role::kFactors, Role::kAccumulator, "", "f",
     Bind<&Buffers::factors>},
    {"dz", Role::kResult, Role::kSums, Role::kValue, "", "b", Bind<&Buffers::dz>},
    {"dx", Role::kResult, Role::kInput, Role::kValue, "i", "b", Bind<&Buffers::dx>},
    {"dkernel", Role::kResult, Role::kKernel, Role::kGradient, "k", "b", Bind<&Buffers::dkernel>},
    {"dbias", Role::kResult, Role::kSetChannels, Role::kGradient, "", "b", Bind<&Buffers::dbias>},
    {"scratch", Role::kResult, Role::kBytes, Role::kUint8, "", "fikb", Bind<&Buffers::scratch>},
};

// Null if there is no such role.
inline const Role* FindRole(std::string_view name) {
  for (const Role& role : kRoles) {
    if (role.name == name) return &role;
  }
  return nullptr;
}

}  // namespace rrconv
