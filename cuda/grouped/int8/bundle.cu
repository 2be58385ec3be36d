// The bundle family: 3x3 convolution in int8, for groups of 8 to 32 channels.
//
// A *bundle* is as many whole groups as fit in 32 channels. A warp holds its weights, with zeros
// between different groups, so that a tap is four `mma`. Each four lanes have a band two pixels
// wide, and eight channels a lane.
//
// On an H100 with groups of 24, the L2 cache is 81% busy, the issue slots 44% and DRAM 23%. On
// narrower groups than 8 the dp4a family is faster.
#include <numeric>

#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/family.h"
#include "cuda/grouped/int8/band.cuh"

namespace rrconv {
namespace bundle {
namespace {

using namespace int8;

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kMostChannels = 32, kLaneChannels = 8, kFragments = 4;
constexpr int kWarpBands = 8, kBandWidth = 2, kLongestBand = 64, kStepsForSetUp = 5;

constexpr int BlocksPerSm(int stride) { return stride == 1 ? 3 : 2; }

// Warps are numbered (set, run of bands, bundle), and a set's bands (image, down, across).
struct Plan : BandPlan {
  int bundle_channels;
  FastDivisor bundles, runs;
  int64_t warps;
};

struct LaneBand : Band {
  int first_channel, channels;  // of the bundle

  __device__ __forceinline__ LaneBand(const Plan& plan, int warp) : Band{warp} {
    const int lane = threadIdx.x % 32;
    first_channel = plan.bundles.DivMod(set) * plan.bundle_channels;
    channels = Min(plan.bundle_channels, plan.p.in_channels() - first_channel);
    channel = first_channel + lane % 4 * kLaneChannels;
    image = plan.runs.DivMod(set) * kWarpBands + lane / 4;
    left = plan.bands_across.DivMod(image) * kBandWidth;
    top = plan.bands_down.DivMod(image) * plan.band_rows;
    exists = image < plan.p.images && lane % 4 * kLaneChannels < channels;
  }
};

// The right operands of the `mma`. Column n of fragment f is the bundle's output channel 4 * n + f,
// so that a lane's sums belong to the same eight channels as its inputs.
__device__ __forceinline__ void LoadWeights(const Plan& plan, const LaneBand& band,
                                            uint32_t (&weights)[kTaps][kFragments][2]) {
  const Problem& p = plan.p;
  const int lane = threadIdx.x % 32, out = lane / 4 * kWord, group = p.in_per_group;
  const int8_t* kernel = static_cast<const int8_t*>(plan.b.kernel) +
                         p.steps.kernel(band.set, 0) * p.kernel_size() + band.first_channel + out;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const int in = lane % 4 * kLaneChannels + word * kWord - out / group * group;
    const bool share_a_group = InRange(in, group) && out < band.channels;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      Word from[kWord];
#pragma unroll
      for (int i = 0; i < kWord; ++i) {
        from[i] =
            Word::LoadIf(share_a_group, Advance(kernel, tap * group + in + i, p.out_channels()));
      }
#pragma unroll
      for (int f = 0; f < kFragments; ++f) weights[tap][f][word] = Column(from, f);
    }
  }
}

template <int kStride>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(kStride))
    WalkKernel(const __grid_constant__ Plan plan) {
  const Problem& p = plan.p;
  const int warp = blockIdx.x * kWarps + threadIdx.x / 32;
  if (warp >= plan.warps) return;
  const LaneBand band(plan, warp);
  InputRows<kLaneChannels, kBandWidth, kStride> inputs(plan, band);
  const auto next_row = [&] {
    // Registers hold too few loads in flight to cover the latency of DRAM.
    Prefetch(inputs.At(kWindow * p.width.in + threadIdx.x % 4));
    return inputs.Next();
  };
  decltype(next_row()) rows[kWindow + kStride];
#pragma unroll
  for (int y = 0; y < kWindow; ++y) rows[y] = next_row();
  uint32_t weights[kTaps][kFragments][2];
  LoadWeights(plan, band, weights);
  ChannelScales scales[kLaneChannels];
  const bool is_ordinary = __all_sync(kAllLanes, LoadScales(plan, band, scales) || !band.exists);

  int8_t* results = band.FirstResult(plan);
  const int stored_rows = band.exists ? p.height.out - band.top : 0;
  WithRequantizer(p.activation, is_ordinary, scales[0].out_scale, [&](auto requantize) {
#pragma unroll 1
    for (int step = 0; step < plan.band_rows; ++step) {
#pragma unroll
      for (int y = kWindow; y < kWindow + kStride; ++y) rows[y] = next_row();
      int sums[kFragments][4] = {};
      __syncwarp();  // `mma` needs the whole warp.
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const auto* seen = rows[tap / kWindow].pixels + tap % kWindow;
        const uint32_t a[4] = {seen[0].words[0], seen[kStride].words[0], seen[0].words[1],
                               seen[kStride].words[1]};
#pragma unroll
        for (int f = 0; f < kFragments; ++f) Mma(int8_t(), sums[f], a, weights[tap][f]);
      }
#pragma unroll
      for (int x = 0; x < kBandWidth; ++x) {
        const auto word = [&](int w) {
          const auto of = [&](int f) {
            return requantize(scales[kWord * w + f], sums[f][2 * x + w]);
          };
          return PackInt8(of(0), of(1), PackInt8(of(2), of(3)));
        };
        const Packed<int8_t, kLaneChannels> pixel = {{word(0), word(1)}};
        pixel.StoreIf(step < stored_rows && band.left + x < p.width.out,
                      Advance(results, x, p.out_channels()));
      }
      results = Advance(results, p.width.out, p.out_channels());
#pragma unroll
      for (int y = 0; y < kWindow; ++y) rows[y] = rows[y + kStride];
    }
  });
}

// Zero if no run of whole groups and whole lanes fits.
int BundleChannels(const Problem& p) {
  const int64_t least = std::lcm<int64_t>(p.in_per_group, kLaneChannels);
  return kMostChannels / least * least;
}

Plan MakePlan(const Problem& p, const Gpu& gpu) {
  const int channels = BundleChannels(p), bundles = CeilDiv(p.out_channels(), channels);
  const int wave = gpu.multiprocessors * BlocksPerSm(p.width.stride) * kWarps;
  const auto runs = [&](int64_t bands) { return CeilDiv(p.images * bands, kWarpBands); };
  const auto warps = [&](int64_t bands) { return p.sets * runs(bands) * bundles; };
  const BandPlan cut = CutIntoBands(p, kBandWidth, kLongestBand, kStepsForSetUp,
                                    [&](int64_t bands) { return CeilDiv(warps(bands), wave); });
  const int bands = cut.bands_down * cut.bands_across;
  return {cut, channels, bundles, runs(bands), warps(bands)};
}

const char* Limits(const Problem& p) {
  if (const char* limit = BandLimits(p)) return limit;
  if (p.in_per_group <= kWord || p.in_per_group % kWord != 0 || BundleChannels(p) == 0) {
    return "needs groups of 8, 12, 16, 24 or 32 channels";
  }
  return p.in_channels() % kLaneChannels ? "needs a multiple of 8 channels" : nullptr;
}

Offer MakeOffer(const Problem& p, const Gpu& gpu) {
  if (const char* limit = Limits(p)) return Offer::Cannot(limit);
  const auto launch = [](const Plan& plan, cudaStream_t stream) {
    return Enqueue(plan.p.width.stride == 1 ? WalkKernel<1> : WalkKernel<2>,
                   CeilDiv(plan.warps, kWarps), kThreads, 0, stream, plan);
  };
  const Plan plan = MakePlan(p, gpu);
  return OfferToLaunch(plan, launch,
                       {{{"rows", 1. * plan.warps * plan.band_rows}, {"steps", plan.steps}}});
}

}  // namespace
}  // namespace bundle

extern const Family kBundleFamily = {"bundle", bundle::MakeOffer};

}  // namespace rrconv
