// What the toeplitz kernels share: loading a tile and its passes.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/mma/toeplitz/toeplitz.h"

namespace rrconv::toeplitz {

// A *quad* is four tokens: 16 bytes of a plane, and a row of one of `ldmatrix`'s matrices.
constexpr int kQuads = kSegmentTokens / 4;

__device__ __forceinline__ uint32_t* Words(int offset) { return Shared<uint32_t>(4 * offset); }
__device__ __forceinline__ int InPlane(unsigned token) {
  return token + token / kSegmentTokens * (kSegmentPitch - kSegmentTokens);
}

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

  __device__ __forceinline__ Tile(const Plan& plan, int part, int index) : image(index) {
    first = plan.tiles_per_row.DivMod(image) * plan.dst.tokens();
    first_source = first - plan.before + part * kPartTaps;
  }
};

__device__ __forceinline__ Pass* Passes(const Plan& plan, int set, int part, int index) {
  const int tile = (set * plan.parts + part) * plan.tiles_per_set + index;
  return static_cast<Pass*>(plan.b.scratch) + int64_t{tile} * plan.most_passes;
}

// A thread moves a quad of 4 pairs at a time, which it transposes in its registers.
struct Mover {
  static constexpr int kTokenStep = kThreads;
  int thread = FreshThreadIndex(), token = thread & ~3, pair = thread % 4 * 4;
};

// A thread's share of some planes, on its way from global memory. Tokens outside the row read as
// zeros. Half types are all copied alike.
template <int kSteps>
class PlaneCopy {
 public:
  __device__ __forceinline__ PlaneCopy(const Plan& plan, const Block& block, const Side& side,
                                       int image, int first, const Planes& planes)
      : planes_(planes) {
    const int channels = plan.p.groups, channel = block.channel + 2 * mover_.pair;
    const __half* row = static_cast<const __half*>(side.values) +
                        side.first_value(block.set, image) * channels + channel;
    const int end = channel < channels ? Max(Min(first + planes.tokens(), side.width), 0) : 0;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int token = first + mover_.token + i / 4 * Mover::kTokenStep + i % 4;
      quads_[i / 4][i % 4] = Vector::LoadIf(InRange(token, end), Advance(row, token, 2 * channels));
    }
  }

  __device__ __forceinline__ void Store() const {
    uint32_t* first = Words(planes_.Plane(mover_.pair) + InPlane(mover_.token));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (mover_.token + step * Mover::kTokenStep >= planes_.tokens()) break;
      const Vector(&quad)[4] = quads_[step];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        *reinterpret_cast<uint4*>(first + w * planes_.pitch + InPlane(step * Mover::kTokenStep)) = {
            quad[0].words[w], quad[1].words[w], quad[2].words[w], quad[3].words[w]};
      }
    }
  }

 private:
  using Vector = Packed<__half, 8>;

  const Planes& planes_;
  const Mover mover_;
  Vector quads_[kSteps][4];
};

constexpr int kSourceSteps = (kRows + kMaxReach) * kSegmentTokens / kThreads,
              kResultSteps = kRows * kSegmentTokens / kThreads;

// A thread's share of a pass, on its way from the scratch memory.
class PassCopy {
 public:
  __device__ __forceinline__ explicit PassCopy(const Pass* pass) {
    if (thread_ < kVectors) bits_ = __ldg(reinterpret_cast<const uint4*>(pass) + thread_);
  }

  // Passes take turns with two places, so that one is written while slower warps read the other.
  __device__ __forceinline__ void Store(int number) const {
    if (thread_ < kVectors) Shared<uint4>(number % 2 * sizeof(Pass))[thread_] = bits_;
  }

 private:
  static constexpr int kVectors = sizeof(Pass) / sizeof(uint4);

  const int thread_ = FreshThreadIndex();
  uint4 bits_ = {};
};

// Calls `f(pass)` for each pass over the tile, once its copies and its first pass are stored.
template <typename F>
__device__ __forceinline__ void ForEachPass(const Plan& plan, const Block& block, int index, F f) {
#pragma unroll 1
  for (int number = 0;;) {
    __syncthreads();
    const Pass& pass = Shared<Pass>(0)[number % 2];
    if (pass.jobs > 0) f(pass);
    if (++number * kRows >= pass.jobs) return;
    PassCopy(Passes(plan, block.set, block.part, index) + number).Store(number);
  }
}

// The address that this lane gives to `ldmatrix` for the first two quads of the pass's rows: those
// of rows 0 to 7 and 8 to 15 of one quad and then of the next, or with kQuadsFirst the other way
// round.
template <bool kQuadsFirst = false>
__device__ __forceinline__ uint32_t RowAddress(const Pass& pass, int plane) {
  const int lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
  return SharedAddress(4 *
                       (plane + pass.segments[lane % 8][kQuadsFirst ? high : low] * kSegmentPitch +
                        4 * (kQuadsFirst ? low : high)));
}

}  // namespace rrconv::toeplitz
