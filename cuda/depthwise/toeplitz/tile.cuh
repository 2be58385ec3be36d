// What the toeplitz kernels share: loading a tile, and reading it one label at a time.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/prefetch.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/toeplitz/toeplitz.h"

namespace rrconv::toeplitz {

// A *quad* is four tokens: 16 bytes of a plane, and a row of one of `ldmatrix`'s matrices.
constexpr int kQuads = kSegmentTokens / 4;

// Lane 4 * r + t holds token t of each quad, in the segments r and r + 8.
using Fragment = uint32_t[kQuads][2];

__device__ __forceinline__ uint32_t* Words(int offset) { return Shared<uint32_t>(4 * offset); }
__device__ __forceinline__ int InPlane(unsigned token) { return token + token / kSegmentTokens * (kSegmentPitch - kSegmentTokens); }

struct Block {
  int set, split, part, channel;

  __device__ __forceinline__ explicit Block(const Plan& plan) : set(blockIdx.x) {
    channel = plan.slices.DivMod(set) * 2 * kPairs;
    part = plan.parts.DivMod(set);
    split = plan.splits.DivMod(set);
  }
};

struct Tile {
  int image, first, first_source;

  __device__ __forceinline__ Tile(const Plan& plan, const Block& block, int index) : image(index) {
    first = plan.tiles_per_row.DivMod(image) * kTileTokens;
    first_source = first - plan.before + block.part * kPartTaps;
  }
};

// A thread moves a quad of 4 pairs at a time, which it transposes in its registers.
struct Mover {
  static constexpr int kTokenStep = kThreads;
  int thread = FreshThreadIndex(), token = thread & ~3, pair = thread % 4 * 4;
};

// Tokens outside the row read as zeros. Half types are all copied alike.
template <int kAtOnce>
__device__ __forceinline__ void LoadPlanes(const Plan& plan, const Block& block, const Side& side, int image, int first, const Planes& planes) {
  using Vector = Packed<__half, 8>;
  const Mover mover;
  const int channels = plan.p.groups, channel = block.channel + 2 * mover.pair, count = planes.segments * kSegmentTokens;
  const __half* row = static_cast<const __half*>(side.values) + side.first_value(block.set, image) * channels + channel;
#pragma unroll 1
  for (int start = mover.token; start < count; start += kAtOnce * Mover::kTokenStep) {
    Vector tokens[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int token = start + i / 4 * Mover::kTokenStep + i % 4;
      const bool exists = token < count && channel < channels && InRange(first + token, side.width);
      tokens[i / 4][i % 4] = Vector::LoadIf(exists, Advance(row, first + token, 2 * channels));
    }
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int token = start + i / 4 * Mover::kTokenStep, w = i % 4;
      const Vector(&quad)[4] = tokens[i / 4];
      uint32_t* words = Words(planes.Plane(mover.pair + w) + InPlane(token));
      if (token < count) *reinterpret_cast<uint4*>(words) = {quad[0].words[w], quad[1].words[w], quad[2].words[w], quad[3].words[w]};
    }
  }
}

__device__ __forceinline__ void PrefetchPlanes(const Plan& plan, const Block& block, const Side& side, int image, int first, const Planes& planes) {
  const __half* row = static_cast<const __half*>(side.values) + side.first_value(block.set, image) * plan.p.groups + block.channel;
  for (int token = first + threadIdx.x; token < Min(first + planes.segments * kSegmentTokens, side.width); token += kThreads) {
    if (token >= 0) Prefetch(Advance(row, token, 2 * plan.p.groups));
  }
}

// Holds a tile's labels in registers, so that they are on their way while the values load.
class TileLabels {
 public:
  __device__ __forceinline__ TileLabels(const Plan& plan, const Block& block, const Tile& tile) {
    const auto load = [&](const Side& side, int token) {
      const int* row = static_cast<const int*>(side.labels) + side.first_label(block.set, tile.image);
      return plan.p.labelled() && InRange(token, side.width) ? __ldg(row + token) : 0;
    };
#pragma unroll
    for (int i = 0; i < kSourceLabels; ++i) src_[i] = load(plan.g.src, tile.first_source + i * kThreads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < kTileTokens / kThreads; ++i) dst_[i] = load(plan.g.dst, tile.first + i * kThreads + threadIdx.x);
  }

  __device__ __forceinline__ void Store(const Plan& plan) const {
#pragma unroll
    for (int i = 0; i < kSourceLabels; ++i) {
      const int token = i * kThreads + threadIdx.x;
      if (token < plan.src.segments * kSegmentTokens) *Words(plan.src_labels + InPlane(token)) = src_[i];
      if (i < kTileTokens / kThreads) *Words(plan.dst_labels + InPlane(token)) = dst_[i];
    }
  }

 private:
  static constexpr int kSourceLabels = (kSegments + kMaxReach) * kSegmentTokens / kThreads;
  int src_[kSourceLabels], dst_[kTileTokens / kThreads];
};

// Two quads of the 16 segments that start at `offset`: the first operand of an `mma`.
__device__ __forceinline__ void LoadQuads(uint32_t* words, int offset, int quad) {
  const int lane = threadIdx.x % 32;
  LoadMatrices<4>(words, 4 * (offset + lane % 16 * kSegmentPitch + (quad + lane / 16) * 4));
}

// A warp's passes over a tile.
class Passes {
 public:
  __device__ __forceinline__ Passes(const Plan& plan, const Tile& tile) : plan_(plan) {
    const int lane = threadIdx.x % 32;
    const uint32_t padding = plan.p.has_pad_label && plan.p.pad_label == int(plan.p.pad_label) ? WithLabels(plan.p.pad_label, plan.p.pad_label) : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int left = plan.g.dst.width - tile.first - (lane / 4 + 8 * half) * kSegmentTokens - lane % 4;
      to_do_ |= ((1 << Min(Max(left + 3, 0) / 4, kQuads)) - 1) << kQuads * half;
    }
    to_do_ &= ~padding;
  }

  // Starts the next pass, if there is one.
  __device__ __forceinline__ bool Next() {
    if (!__any_sync(kAllLanes, to_do_)) return false;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int token = 4 * (__ffs(to_do_ >> kQuads * half | 1 << kQuads) - 1) + lane % 4;
      token = Min(token, __shfl_xor_sync(kAllLanes, token, 1));
      token = Min(token, __shfl_xor_sync(kAllLanes, token, 2));
      labels_[half] = *Words(plan_.dst_labels + (lane / 4 + 8 * half) * kSegmentPitch + token % kSegmentTokens);
    }
    taken_ = to_do_ & WithLabels(labels_[0], labels_[1]);
    to_do_ ^= taken_;
    return true;
  }

  // Whether this pass does an element of a Fragment of the destination.
  __device__ __forceinline__ bool Takes(int quad, int half) const { return TestBit(taken_, kQuads * half + quad); }

  // As LoadQuads, from the source `segment` segments on, with other labels' values cleared.
  __device__ __forceinline__ void LoadSource(uint32_t* words, int pair, int segment, int quad) const {
    uint32_t labels[4];
    LoadQuads(words, plan_.src.Plane(pair) + segment * kSegmentPitch, quad);
    LoadQuads(labels, plan_.src_labels + segment * kSegmentPitch, quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = labels[i] == labels_[i % 2] ? words[i] : 0;
  }

 private:
  __device__ __forceinline__ uint32_t WithLabels(uint32_t first, uint32_t second) const {
    uint32_t bits = 0, labels[4];
#pragma unroll
    for (int quad = 0; quad < kQuads; quad += 2) {
      LoadQuads(labels, plan_.dst_labels, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (labels[i] == (i % 2 ? second : first)) bits |= 1 << (i % 2 * kQuads + quad + i / 2);
      }
    }
    return bits;
  }

  const Plan& plan_;
  uint32_t to_do_ = 0, taken_, labels_[2];
};

// `choose(T{})` gives the kernel for a half type.
template <typename Choose>
cudaError_t EnqueueBlocks(const Plan& plan, cudaStream_t stream, Choose choose) {
  const auto kernel = plan.p.type == ValueType::kF16 ? choose(__half{}) : choose(__nv_bfloat16{});
  RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kPortableSharedBytes));
  return Enqueue(kernel, int64_t{plan.p.sets} * plan.splits * plan.parts * plan.slices, kThreads, plan.shared_bytes(), stream, plan);
}

}  // namespace rrconv::toeplitz
