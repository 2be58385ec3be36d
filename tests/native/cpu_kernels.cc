// Runs random problems through every CPU family, without Python, so that an emulator can test
// another architecture. Values are small integers, whose sums are exact in any order.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <tuple>

#include "cpu/family.h"

namespace {

using namespace rrconv;

std::mt19937 generator;
int Draw(int least, int most) { return std::uniform_int_distribution(least, most)(generator); }

// The bits of a whole number that is below 2048, rounded to the type.
uint64_t Bits(double value, ValueType type) {
  uint64_t wide;
  uint32_t bits;
  const float narrow = value;
  std::memcpy(&wide, &value, sizeof wide);
  std::memcpy(&bits, &narrow, sizeof bits);
  if (type == ValueType::kBF16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (type != ValueType::kF16) return type == ValueType::kF64 ? wide : bits;
  return value == 0 ? 0 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
}

std::vector<char> Encode(const std::vector<double>& values, ValueType type) {
  std::vector<char> bytes(values.size() * SizeOf(type));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = Bits(values[i], type);
    std::memcpy(&bytes[i * SizeOf(type)], &bits, SizeOf(type));
  }
  return bytes;
}

template <typename T>
std::vector<T> Random(int64_t count, int least, int most) {
  std::vector<T> values(count);
  for (T& value : values) value = Draw(least, most);
  return values;
}

Problem DrawProblem() {
  Problem p;
  p.type = static_cast<ValueType>(Draw(0, 3));
  p.images = Draw(1, 2);
  const int rank = Draw(1, 3), longest[] = {400, 40, 9};
  Axis* const axes[] = {&p.width, &p.height, &p.depth};
  for (int i = 0; i < rank; ++i) {
    const auto step = [] { return Draw(0, 1) ? 1 : Draw(0, 9) ? Draw(2, 4) : Draw(5, 50); };
    const int in = Draw(1, longest[rank - 1]), stride = step();
    *axes[i] = {in,         Draw(1, in / stride + 2), Draw(1, 8 - 2 * rank + 1), stride, step(),
                Draw(-2, 6)};
  }
  const bool depthwise = Draw(0, 2);
  p.groups = Draw(1, depthwise ? 20 : 4);
  p.in_per_group = depthwise ? 1 : Draw(1, 6);
  p.out_per_group = depthwise ? 1 : Draw(1, 9);
  p.labels = Draw(0, 2) ? LabelType::kInt32 : LabelType::kNone;
  p.has_pad_label = p.labelled() && Draw(0, 1);
  p.steps.x = p.steps.dy = p.steps.regions = p.steps.out_regions = p.dense_steps();
  return p;
}

// Calls f(input pixel, output pixel, tap) for each tap inside an image.
template <typename F>
void ForEachTap(const Problem& p, F f) {
  for (int64_t out = 0; out < p.images * p.out_pixels(); ++out) {
    for (int64_t tap = 0; tap < p.taps(); ++tap) {
      int64_t o = out, k = tap, in = 0, step = 1;
      bool inside = true;
      for (const Axis& a : {p.width, p.height, p.depth}) {
        const int i =
            cpu::DivMod(o, a.out) * a.stride + cpu::DivMod(k, a.taps) * a.dilation - a.pad;
        inside &= 0 <= i && i < a.in;
        in += i * step;
        step *= a.in;
      }
      if (inside) f(o * step + in, out, tap);
    }
  }
}

// The number of wrong results. `runs` counts the launches of each family.
int Check(Problem p, std::vector<int>& runs) {
  const int64_t ins = p.images * p.in_pixels(), outs = p.images * p.out_pixels();
  const auto x = Random<double>(ins * p.in_channels(), -1, 1);
  const auto dy = Random<double>(outs * p.out_channels(), -1, 1);
  const auto kernel = Random<double>(p.kernel_size(), -1, 1);
  const int last_label = Draw(1, 3), first_label = Draw(0, 1);
  const auto regions = Random<int32_t>(ins, first_label, last_label);
  const auto out_regions = Random<int32_t>(outs, first_label, last_label);
  std::vector<double> y(dy.size()), dx(x.size()), dkernel(kernel.size());
  ForEachTap(p, [&](int64_t in, int64_t out, int64_t tap) {
    if (p.labelled() && regions[in] != out_regions[out]) return;
    if (p.has_pad_label && regions[in] == p.pad_label) return;
    for (int c = 0; c < p.out_channels(); ++c) {
      for (int j = 0; j < p.in_per_group; ++j) {
        const int64_t i = in * p.in_channels() + c / p.out_per_group * p.in_per_group + j;
        const int64_t o = out * p.out_channels() + c;
        const int64_t w = (tap * p.in_per_group + j) * p.out_channels() + c;
        y[o] += x[i] * kernel[w];
        dx[i] += dy[o] * kernel[w];
        dkernel[w] += x[i] * dy[o];
      }
    }
  });

  const std::vector<char> operands[] = {Encode(x, p.type), Encode(kernel, p.type),
                                        Encode(dy, p.type)};
  int wrong = 0;
  for (const auto& [direction, member, sums] :
       {std::tuple(Direction::kForward, &Buffers::y, &y),
        {Direction::kInputGrad, &Buffers::dx, &dx},
        {Direction::kKernelGrad, &Buffers::dkernel, &dkernel}}) {
    p.direction = direction;
    const std::vector<char> wanted = Encode(*sums, p.type);
    for (size_t i = 0; i < runs.size(); ++i) {
      const cpu::Choice choice = cpu::Choose(p, cpu::Families()[i]->name);
      if (choice.family == nullptr) continue;
      std::vector<char> result(wanted.size(), -1), scratch(choice.offer.scratch_bytes, -1);
      Buffers b = {operands[0].data(), operands[1].data(), operands[2].data(), regions.data(),
                   out_regions.data()};
      b.scratch = scratch.data();
      b.*member = result.data();
      for (const cpu::Stage& stage : choice.offer.launch(b).stages) {
        for (int64_t task = 0; task < stage.tasks; ++task) stage.run(task);
      }
      ++runs[i];
      if (result == wanted) continue;
      ++wrong;
      std::printf("%s is wrong in direction %d\n", choice.family->name,
                  static_cast<int>(direction));
    }
  }
  return wrong;
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<int> runs(cpu::Families().size());
  for (int seed = 0; seed < (count > 1 ? std::atoi(arguments[1]) : 1000); ++seed) {
    generator.seed(seed);
    if (Check(DrawProblem(), runs) != 0) return std::printf("The seed was %d\n", seed), 1;
  }
  for (size_t i = 0; i < runs.size(); ++i) {
    std::printf("%s: %d launches, all exact\n", cpu::Families()[i]->name, runs[i]);
  }
  return std::count(runs.begin(), runs.end(), 0) != 0;
}
