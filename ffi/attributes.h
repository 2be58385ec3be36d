// Reads the attributes of a custom call.
#pragma once

#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace rrconv {

template <typename T>
T Attribute(const xla::ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  if (!value.has_value()) {
    throw std::invalid_argument(std::string("the attribute ") + name +
                                " is missing or has the wrong type");
  }
  return value.value();
}

}  // namespace rrconv
