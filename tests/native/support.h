// Random arrays in every type, and comparisons that count what each family has run.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string>

#include "cpu/family.h"

namespace rrconv::testing {

using Values = std::vector<double>;
using Bytes = std::vector<char>;

inline std::mt19937 generator;
inline int Draw(int least, int most) {
  return std::uniform_int_distribution(least, most)(generator);
}

template <typename T = double>
std::vector<T> Random(int64_t count, int least, int most) {
  std::vector<T> values(count);
  for (T& value : values) value = Draw(least, most);
  return values;
}

// The bits of a value, rounded to the type. In float16 it must be 0 or normal.
inline uint64_t Bits(double value, ValueType type) {
  uint64_t wide;
  uint32_t bits;
  const float narrow = value;
  std::memcpy(&wide, &value, sizeof wide);
  std::memcpy(&bits, &narrow, sizeof bits);
  if (type == ValueType::kBF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type != ValueType::kF16) return type == ValueType::kF64 ? wide : bits;
  const uint32_t size = ((bits & 0x7fffffff) + 0xfff + (bits >> 13 & 1)) >> 13;
  return value == 0 ? 0 : (bits >> 16 & 0x8000) | (size - (112 << 10));
}

inline Bytes Encode(const Values& values, ValueType type) {
  Bytes bytes(values.size() * SizeOf(type));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = Bits(values[i], type);
    std::memcpy(&bytes[i * SizeOf(type)], &bits, SizeOf(type));
  }
  return bytes;
}

inline double Decode(const Bytes& bytes, size_t index, ValueType type) {
  uint64_t bits = 0;
  std::memcpy(&bits, &bytes[index * SizeOf(type)], SizeOf(type));
  if (type == ValueType::kF16) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent ? std::ldexp(1024 + fraction, exponent - 25) : fraction * 0x1p-24;
    return exponent == 31 ? NAN : bits >> 15 ? -size : size;
  }
  if (type == ValueType::kBF16) bits <<= 16;
  double wide;
  float narrow;
  std::memcpy(&wide, &bits, sizeof wide);
  std::memcpy(&narrow, &bits, sizeof narrow);
  return type == ValueType::kF64 ? wide : narrow;
}

inline ValueType Accumulator(ValueType type) {
  return type == ValueType::kF64 ? type : ValueType::kF32;
}

inline double Activate(Activation activation, double z) {
  const double sigmoid = 1 / (1 + std::exp(-z));
  const double gelu = z / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (z + 0.044715 * z * z * z)));
  const double all[] = {z,
                        std::max(z, 0.),
                        sigmoid,
                        z * std::clamp(z + 3, 0., 6.) / 6,
                        z * sigmoid,
                        gelu,
                        z / 2 * std::erfc(-z / std::sqrt(2.)),
                        std::clamp(z, 0., 6.)};
  return all[static_cast<int>(activation)];
}

// Memory for a result, which starts as NaN, and what it should hold.
struct Result {
  const char* name;
  Values wanted;
  ValueType type;
  // 0 asks for the bits. Otherwise an error is measured against the value's size plus this.
  double slack = 0;
  Bytes bytes = Bytes(wanted.size() * SizeOf(type), -1);

  bool IsRight() const {
    if (slack == 0) return bytes == Encode(wanted, type);
    const double precisions[] = {2e-3, 1e-2, 1e-5, 1e-8};
    for (size_t i = 0; i < wanted.size(); ++i) {
      const double error = std::abs(Decode(bytes, i, type) - wanted[i]);
      if (!(error <= precisions[static_cast<int>(type)] * (std::abs(wanted[i]) + slack))) {
        return false;
      }
    }
    return true;
  }
};

inline std::map<std::string, int> launches;
inline int failures = 0;

inline void RunAndCheck(const std::string& what, const cpu::Job& job,
                        const std::vector<Result*>& results) {
  for (const cpu::Stage& stage : job.stages) {
    for (int64_t task = 0; task < stage.tasks; ++task) stage.run(task);
  }
  ++launches[what];
  for (Result* result : results) {
    if (!result->IsRight())
      ++failures, std::printf("%s: %s is wrong\n", what.c_str(), result->name);
    std::fill(result->bytes.begin(), result->bytes.end(), -1);
  }
}

// Each draws one problem, and runs it through every family that takes it.
void CheckConvolution();
void CheckMixer();
void CheckUpdate();

}  // namespace rrconv::testing
