// The dp4a family: 3x3 convolution in int8, for groups of 1, 2 or 4 channels. These would leave a
// tensor core's tiles nearly empty.
//
// A word of a pixel holds whole groups. One `dp4a` instruction multiplies it by a word of weights,
// with zeros for the channels of other groups, and adds up the products. So a result takes nine of
// them. A thread has four channels, their 36 words of weights, and a band four pixels wide.
//
// On an H100 the issue slots are 63% busy, and DRAM 44%. Two fifths of the instructions are `dp4a`,
// and as many turn sums into int8.
#include "cuda/common/dispatch.cuh"
#include "cuda/family.h"
#include "cuda/grouped/int8/band.cuh"

namespace rrconv {
namespace dp4a {
namespace {

using namespace int8;

constexpr int kThreads = 128, kBandWidth = 4, kLongestBand = 32, kStepsForSetUp = 3;

constexpr int BlocksPerSm(int stride) { return stride == 1 ? 5 : 4; }

// Threads are numbered (set, image, band down, band across, word).
struct Plan : BandPlan {
  FastDivisor words, images;
  int64_t threads;
};

__device__ __forceinline__ Band FindBand(const Plan& plan, int thread) {
  Band band = {thread};
  band.channel = plan.words.DivMod(band.set) * kWord;
  band.left = plan.bands_across.DivMod(band.set) * kBandWidth;
  band.top = plan.bands_down.DivMod(band.set) * plan.band_rows;
  band.image = plan.images.DivMod(band.set);
  return band;
}

// Byte i of weights[tap][c] leads from channel i of the word to channel c.
__device__ __forceinline__ void LoadWeights(const Plan& plan, const Band& band,
                                            int (&weights)[kTaps][kWord]) {
  const Problem& p = plan.p;
  const int group = p.in_per_group;
  const int8_t* kernel = static_cast<const int8_t*>(plan.b.kernel) +
                         p.steps.kernel(band.set, 0) * p.kernel_size() + band.channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    Word from[kWord];
#pragma unroll
    for (int i = 0; i < kWord; ++i) {
      from[i] = Word::Load(Advance(kernel, tap * group + (i & group - 1), p.in_channels()));
    }
#pragma unroll
    for (int c = 0; c < kWord; ++c) {
      weights[tap][c] = Column(from, c) & ~0u >> 8 * (kWord - group) << 8 * (c & -group);
    }
  }
}

template <int kStride>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(kStride))
    WalkKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= plan.threads) return;
  const Band band = FindBand(plan, thread);
  InputRows<kWord, kBandWidth, kStride> inputs(plan, band);
  decltype(inputs.Next()) rows[kWindow + kStride];
#pragma unroll
  for (int y = 0; y < kWindow; ++y) rows[y] = inputs.Next();
  int weights[kTaps][kWord];
  LoadWeights(plan, band, weights);
  ChannelScales scales[kWord];
  const bool is_ordinary = LoadScales(plan, band, scales);

  int8_t* results = band.FirstResult(plan);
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
            const int seen = rows[tap / kWindow].pixels[x * kStride + tap % kWindow].words[0];
            sum = __dp4a(seen, weights[tap][c], sum);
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
  const int words = p.out_channels() / kWord;
  const int wave = gpu.multiprocessors * BlocksPerSm(p.width.stride) * kThreads;
  const auto threads = [&](int64_t bands) { return p.batch() * bands * words; };
  const BandPlan cut = CutIntoBands(p, kBandWidth, kLongestBand, kStepsForSetUp,
                                    [&](int64_t bands) { return CeilDiv(threads(bands), wave); });
  return {cut, words, p.images, threads(cut.bands_down * cut.bands_across)};
}

const char* Limits(const Problem& p) {
  if (const char* limit = BandLimits(p)) return limit;
  if (kWord % p.in_per_group != 0) return "needs groups of 1, 2 or 4 channels";
  return p.in_channels() % kWord ? "needs a multiple of 4 channels" : nullptr;
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const auto launch = [](const Plan& plan, cudaStream_t stream) {
    return Enqueue(plan.p.width.stride == 1 ? WalkKernel<1> : WalkKernel<2>,
                   CeilDiv(plan.threads, kThreads), kThreads, 0, stream, plan);
  };
  const Plan plan = MakePlan(p, gpu);
  return OfferToLaunch(plan, launch,
                       {{{"rows", 1. * plan.threads * plan.band_rows}, {"steps", plan.steps}}});
}

}  // namespace
}  // namespace dp4a

extern const Family kDp4aFamily = {"dp4a", dp4a::MakeOffer};

}  // namespace rrconv
