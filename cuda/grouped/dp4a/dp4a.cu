// The dp4a family: 3x3 convolution in int8, for groups of 1, 2 or 4 channels. These would leave a
// tensor core's tiles nearly empty.
//
// A 32-bit *word* holds four channels of a pixel, and so whole groups. One `dp4a` instruction
// multiplies it by a word of weights, with zeros for the channels of other groups, and adds up the
// products. So a result takes nine of them. A thread keeps the 36 words of weights that four
// channels need, and walks down a *band* of rows, four pixels wide:
//
//   . . . . . .      .  the three rows of inputs that it holds
//   . o o o o .      o  the results of one step
//   . . . . . .
//   + + + + + +      +  the inputs that it loads meanwhile
//
// On an H100 the issue slots are 63% busy, and DRAM 44%. Two fifths of the instructions are `dp4a`,
// and as many turn sums into int8.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/gather.h"
#include "cuda/common/index.h"
#include "cuda/common/quantize.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/family.h"

namespace rrconv {
namespace dp4a {
namespace {

constexpr int kThreads = 128, kWindow = 3, kTaps = kWindow * kWindow, kWord = 4, kBandWidth = 4;
constexpr int kLongestBand = 32;

constexpr int BlocksPerSm(int stride) { return stride == 1 ? 5 : 4; }

using Word = Packed<int8_t, kWord>;

struct Plan {
  Problem p;
  Buffers b;
  Gather g;
  FastDivisor words, bands_across, bands_down, images;  // threads are numbered the other way round
  int band_rows;
  int64_t threads;
};

struct Band {
  int set, image, top, left, channel;

  __device__ __forceinline__ Band(const Plan& plan, int thread) : set(thread) {
    channel = plan.words.DivMod(set) * kWord;
    left = plan.bands_across.DivMod(set) * kBandWidth;
    top = plan.bands_down.DivMod(set) * plan.band_rows;
    image = plan.images.DivMod(set);
  }
};

// Byte i of weights[tap][c] leads from channel i of the word to channel c.
__device__ __forceinline__ void LoadWeights(const Plan& plan, const Band& band,
                                            int (&weights)[kTaps][kWord]) {
  const Problem& p = plan.p;
  const int group = p.in_per_group;
  const int8_t* kernel = static_cast<const int8_t*>(plan.b.kernel) +
                         p.steps.kernel(band.set, 0) * p.kernel_size() + band.channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    uint32_t from[kWord];
#pragma unroll
    for (int i = 0; i < kWord; ++i) {
      from[i] =
          Word::Load(Advance(kernel, tap * group + (i & group - 1), p.in_channels())).words[0];
    }
#pragma unroll
    for (int c = 0; c < kWord; ++c) {
      const uint32_t pairs = c < 2 ? 0x5140 : 0x7362;
      const uint32_t all =
          __byte_perm(__byte_perm(from[0], from[1], pairs), __byte_perm(from[2], from[3], pairs),
                      c % 2 ? 0x7632 : 0x5410);
      weights[tap][c] = all & ~0u >> 8 * (kWord - group) << 8 * (c & -group);
    }
  }
}

// Returns whether all four channels are ordinary, and have the same out_scale.
__device__ __forceinline__ bool LoadScales(const Plan& plan, const Band& band,
                                           ChannelScales (&scales)[kWord]) {
  const Problem& p = plan.p;
  const auto load = [&](const void* values, BatchSteps steps) {
    const int64_t first = steps(band.set, band.image) * p.out_channels() + band.channel;
    return Packed<float, kWord>::LoadIf(values, static_cast<const float*>(values) + first);
  };
  const auto bias = load(plan.b.bias, p.steps.bias), scale = load(plan.b.scale, p.steps.scale),
             out_scale = load(plan.b.out_scale, p.steps.out_scale);
  bool ordinary = true;
#pragma unroll
  for (int c = 0; c < kWord; ++c) {
    scales[c] = {static_cast<int>(bias.words[c]), scale[c], out_scale[c]};
    ordinary &= IsOrdinary(scales[c], LargestInt8Sum(p)) & (out_scale[c] == out_scale[0]);
  }
  return ordinary;
}

// The rows of inputs under a band, from the top. What lies outside the image is zero.
template <int kStride>
class InputRows {
 public:
  static constexpr int kWidth = (kBandWidth - 1) * kStride + kWindow;
  struct Row {
    int words[kWidth];
  };

  __device__ __forceinline__ InputRows(const Plan& plan, const Band& band)
      : p_(plan.p), y_(band.top * kStride - p_.height.pad) {
    const int left = band.left * kStride - p_.width.pad;
    const int64_t pixel =
        plan.g.src.first_value(band.set, band.image) + int64_t{y_} * p_.width.in + left;
    row_ = static_cast<const int8_t*>(plan.b.x) + pixel * p_.in_channels() + band.channel;
    columns_ = Range{0, kWidth}.Inside(left, 1, p_.width.in).Bits();
  }

  __device__ __forceinline__ Row Next() {
    const uint32_t inside = InRange(y_++, p_.height.in) ? columns_ : 0;
    Row row;
#pragma unroll
    for (int x = 0; x < kWidth; ++x) {
      row.words[x] = Word::LoadIf(TestBit(inside, x), Advance(row_, x, p_.in_channels())).words[0];
    }
    row_ = Advance(row_, p_.width.in, p_.in_channels());
    return row;
  }

 private:
  const Problem& p_;
  int y_;
  const int8_t* row_;
  uint32_t columns_;  // a bit for each that is inside the image
};

template <int kStride>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(kStride))
    WalkKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= plan.threads) return;
  const Band band(plan, thread);
  InputRows<kStride> inputs(plan, band);
  typename InputRows<kStride>::Row rows[kWindow + kStride];
#pragma unroll
  for (int y = 0; y < kWindow; ++y) rows[y] = inputs.Next();
  int weights[kTaps][kWord];
  LoadWeights(plan, band, weights);
  ChannelScales scales[kWord];
  const bool is_ordinary = LoadScales(plan, band, scales);

  const int64_t pixel =
      ((int64_t{band.set} * p.images + band.image) * p.height.out + band.top) * p.width.out +
      band.left;
  int8_t* results = static_cast<int8_t*>(plan.b.y) + pixel * p.out_channels() + band.channel;
  WithRequantizer(p.activation, is_ordinary, scales[0].out_scale, [&](auto requantize) {
#pragma unroll 1
    for (int steps = Min(plan.band_rows, p.height.out - band.top); steps > 0; --steps) {
#pragma unroll
      for (int y = kWindow; y < kWindow + kStride; ++y) rows[y] = inputs.Next();
#pragma unroll
      for (int x = 0; x < kBandWidth; ++x) {
        const auto result = [&](int c) {
          int sum = 0;
#pragma unroll
          for (int tap = 0; tap < kTaps; ++tap) {
            sum = __dp4a(rows[tap / kWindow].words[x * kStride + tap % kWindow], weights[tap][c],
                         sum);
          }
          return requantize(scales[c], sum);
        };
        const Word word = {PackInt8(result(0), result(1), PackInt8(result(2), result(3)))};
        word.StoreIf(band.left + x < p.width.out, Advance(results, x, p.out_channels()));
      }
      results = Advance(results, p.width.out, p.out_channels());
#pragma unroll
      for (int y = 0; y < kWindow; ++y) rows[y] = rows[y + kStride];
    }
  });
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  Plan plan = {p, {}, Gather(p, {}, false)};
  plan.words = p.out_channels() / kWord;
  plan.bands_across = CeilDiv(p.width.out, kBandWidth);
  plan.images = p.images;
  const int64_t across = p.batch() * plan.bands_across * plan.words;
  const int wave = gpu.multiprocessors * BlocksPerSm(p.width.stride) * kThreads;
  constexpr int kStepsForSetUp = 3;
  const auto cost = [&](int rows) {
    return CeilDiv(across * CeilDiv(p.height.out, rows), wave) * (rows + kStepsForSetUp);
  };
  plan.band_rows = 1;
  for (int rows = 2; rows <= kLongestBand; ++rows) {
    if (cost(rows) < cost(plan.band_rows)) plan.band_rows = rows;
  }
  plan.bands_down = CeilDiv(p.height.out, plan.band_rows);
  plan.threads = across * plan.bands_down;
  return plan;
}

const char* Limits(const Problem& p) {
  if (p.type != ValueType::kI8) return "takes only int8";
  if (p.in_per_group != p.out_per_group || kWord % p.in_per_group != 0) {
    return "needs groups of 1, 2 or 4 channels, in and out";
  }
  if (p.in_channels() % kWord != 0) return "needs a multiple of 4 channels";
  if (!p.depth.trivial() || p.height.taps != kWindow || p.width.taps != kWindow) {
    return "needs a 3x3 window";
  }
  if (p.height.dilation != 1 || p.width.dilation != 1) return "has no dilation";
  if (p.height.stride != p.width.stride || p.width.stride > 2) {
    return "needs both strides 1 or both 2";
  }
  if (p.out_pixels() > (int64_t{1} << 30) / p.batch() / (p.out_channels() / kWord)) {
    return "takes at most 2^32 results";
  }
  return nullptr;
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const auto launch = [plan = MakePlan(p, gpu)](const Buffers& b, cudaStream_t stream) {
    return Enqueue(plan.p.width.stride == 1 ? WalkKernel<1> : WalkKernel<2>,
                   CeilDiv(plan.threads, kThreads), kThreads, 0, stream, WithBuffers(plan, b));
  };
  return {0, launch};
}

}  // namespace
}  // namespace dp4a

extern const Family kDp4aFamily = {"dp4a", dp4a::MakeOffer};

}  // namespace rrconv
