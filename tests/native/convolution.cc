// Convolutions and maxima against loops. Values are small integers, so plain sums are exact.
#include <algorithm>

#include "tests/native/support.h"

namespace rrconv::testing {
namespace {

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
  const auto width = [&] { return depthwise ? 1 : Draw(0, 3) ? Draw(1, 6) : Draw(7, 24); };
  p.in_per_group = width();
  p.out_per_group = width();
  p.labels = Draw(0, 2) ? LabelType::kInt32 : LabelType::kNone;
  p.has_pad_label = p.labelled() && Draw(0, 1);
  auto& s = p.steps;
  s.x = s.dy = s.regions = s.out_regions = s.residual = s.factors = s.quotients = s.winners =
      p.dense_steps();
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

struct Output {
  void* Buffers::* buffer;
  Result result;
};

class Checker {
 public:
  void Sums() const {
    const Products sums = Multiply(x_, dy_);
    Run("forward", In(Direction::kForward), b_, {{&Buffers::y, {"y", sums.y, p_.type}}});
    Run("input_grad", In(Direction::kInputGrad), b_, {{&Buffers::dx, {"dx", sums.dx, p_.type}}});
    Run("kernel_grad", In(Direction::kKernelGrad), b_,
        {{&Buffers::dkernel, {"dkernel", sums.dkernel, p_.type}}});
  }

  void Epilogue() const {
    Problem p = In(Direction::kForward);
    p.has_bias = true;
    p.activation = static_cast<Activation>(Draw(0, 7));
    Values y = Multiply(x_, dy_).y, dz = dy_, dbias(bias_.size());
    for (size_t i = 0; i < y.size(); ++i) {
      const double z = y[i] + bias_[i % bias_.size()], live = Live(i / bias_.size());
      y[i] = live * Activate(p.activation, z + dy_[i]);
      dbias[i % bias_.size()] += dz[i] *= live * (z > 0);
    }
    Problem backward = p;
    p.has_residual = true;
    Run("epilogue", p, b_, {{&Buffers::y, {"y", y, p.type, 1}}});

    backward.direction = Direction::kBackward;
    backward.activation = Activation::kRelu;
    const Products sums = Multiply(x_, dz);
    Run("backward", backward, b_,
        {{&Buffers::dx, {"dx", sums.dx, p.type}},
         {&Buffers::dkernel, {"dkernel", sums.dkernel, p.type}},
         {&Buffers::dbias, {"dbias", dbias, p.type}}});
  }

  void Normalization() const {
    Problem p = In(Direction::kForward);
    const bool weighs = Draw(0, 1);
    p.normalize = weighs ? Normalize::kWeight : Normalize::kCount;
    p.factors = weighs ? Factors::kByChannel : Factors::kByPixel;
    const int share = weighs ? 1 : p.out_channels();  // the outputs that have one factor
    const Values ones(x_.size(), 1);
    Values y = Multiply(x_, dy_).y, factors = Multiply(ones, dy_).y;
    if (!weighs) {
      factors.assign(y.size() / share, 0);
      ForEachKeptTap([&](int64_t, int64_t out, int64_t) { factors[out] += 1. / p.taps(); });
    }
    for (double& factor : factors) factor = factor == 0 ? 0 : 1 / factor;
    for (size_t i = 0; i < y.size(); ++i) y[i] *= factors[i / share];
    Run("normalized", p, b_,
        {{&Buffers::y, {"y", y, p.type, 1}},
         {&Buffers::factors, {"factors", factors, Accumulator(p.type), 1}}});

    // Any factors and quotients will do, and whole ones keep the gradients exact.
    p.direction = Direction::kBackward;
    p.normalize = Normalize::kNone;
    p.has_quotients = weighs;
    factors = Random(factors.size(), 0, 2);
    const Values quotients = Random(y.size(), -weighs, weighs);
    Values scaled = dy_, centred = dy_;
    for (size_t i = 0; i < y.size(); ++i)
      centred[i] = (scaled[i] *= factors[i / share]) * quotients[i];
    Products sums = Multiply(x_, scaled);
    const Values losses = Multiply(ones, centred).dkernel;
    for (size_t i = 0; i < losses.size(); ++i) sums.dkernel[i] -= losses[i];
    Bytes given[] = {Encode(factors, Accumulator(p.type)), Encode(quotients, p.type)};
    Buffers b = b_;
    b.factors = given[0].data(), b.quotients = given[1].data();
    Run("scaled backward", p, b,
        {{&Buffers::dx, {"dx", sums.dx, p.type}},
         {&Buffers::dkernel, {"dkernel", sums.dkernel, p.type}}});
  }

  void Maxima() const {
    if (!p_.depthwise()) return;
    const int channels = p_.groups;
    Values y(dy_.size()), dx(x_.size());
    std::vector<int64_t> sources(y.size(), -1);
    ForEachKeptTap([&](int64_t in, int64_t out, int64_t) {
      for (int64_t i = in * channels, o = out * channels; i < (in + 1) * channels; ++i, ++o) {
        if (sources[o] < 0 || x_[i] > y[o]) y[o] = x_[i], sources[o] = i;
      }
    });
    for (size_t o = 0; o < y.size(); ++o) {
      if (sources[o] >= 0) dx[sources[o]] += dy_[o];
    }
    Problem p = In(Direction::kForward);
    p.maximum = true;
    std::vector<uint8_t> winners(y.size());
    Buffers b = b_;
    b.winners = winners.data();
    Run("forward", p, b, {{&Buffers::y, {"y", y, p.type}}});
    p.direction = Direction::kInputGrad;
    Run("input_grad", p, b, {{&Buffers::dx, {"dx", dx, p.type}}});
  }

 private:
  struct Products {
    Values y, dx, dkernel;
  };

  Problem In(Direction direction) const {
    Problem p = p_;
    p.direction = direction;
    return p;
  }

  bool Live(int64_t out) const { return !p_.has_pad_label || out_regions_[out] != p_.pad_label; }

  template <typename F>
  void ForEachKeptTap(F f) const {
    ForEachTap(p_, [&](int64_t in, int64_t out, int64_t tap) {
      if (!p_.labelled() || (regions_[in] == out_regions_[out] && Live(out))) f(in, out, tap);
    });
  }

  Products Multiply(const Values& x, const Values& dy) const {
    const Problem& p = p_;
    Products sums = {Values(dy.size()), Values(x.size()), Values(kernel_.size())};
    ForEachKeptTap([&](int64_t in, int64_t out, int64_t tap) {
      for (int c = 0; c < p.out_channels(); ++c) {
        for (int j = 0; j < p.in_per_group; ++j) {
          const int64_t i = in * p.in_channels() + c / p.out_per_group * p.in_per_group + j;
          const int64_t o = out * p.out_channels() + c;
          const int64_t w = (tap * p.in_per_group + j) * p.out_channels() + c;
          sums.y[o] += x[i] * kernel_[w];
          sums.dx[i] += dy[o] * kernel_[w];
          sums.dkernel[w] += x[i] * dy[o];
        }
      }
    });
    return sums;
  }

  static void Run(const char* what, const Problem& p, Buffers b, std::vector<Output> outputs) {
    std::vector<Result*> results;
    for (Output& output : outputs) {
      b.*output.buffer = output.result.bytes.data();
      results.push_back(&output.result);
    }
    for (const cpu::Family* family : cpu::Families()) {
      const auto choice = cpu::Rank(p, family->name)[0];
      if (choice.offer.cannot) continue;
      Bytes scratch(choice.offer.scratch_bytes, -1);
      b.scratch = scratch.data();
      RunAndCheck(std::string(family->name) + " " + what, choice.offer.launch(b), results);
    }
  }

  const Problem p_ = DrawProblem();
  const int64_t ins_ = p_.images * p_.in_pixels(), outs_ = p_.images * p_.out_pixels();
  const Values x_ = Random(ins_ * p_.in_channels(), -1, 1),
               kernel_ = Random(p_.kernel_size(), -1, 1),
               dy_ = Random(outs_ * p_.out_channels(), -1, 1),
               bias_ = Random(p_.out_channels(), -1, 1);
  const int first_label_ = Draw(0, 1), last_label_ = Draw(1, 3);
  const std::vector<int32_t> regions_ = Random<int32_t>(ins_, first_label_, last_label_),
                             out_regions_ = Random<int32_t>(outs_, first_label_, last_label_);
  const Bytes encoded_[4] = {Encode(x_, p_.type), Encode(kernel_, p_.type), Encode(dy_, p_.type),
                             Encode(bias_, p_.type)};
  // dy is the residual too.
  const Buffers b_ = {encoded_[0].data(),  encoded_[1].data(), encoded_[2].data(), regions_.data(),
                      out_regions_.data(), encoded_[3].data(), encoded_[2].data()};
};

}  // namespace

void CheckConvolution() {
  const Checker check;
  check.Sums();
  check.Epilogue();
  check.Normalization();
  check.Maxima();
}

}  // namespace rrconv::testing
