// What the toeplitz kernels share: loading a tile, and dealing its jobs into passes.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/gpu.h"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/toeplitz/toeplitz.h"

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

  __device__ __forceinline__ Tile(const Plan& plan, const Block& block, int index) : image(index) {
    first = plan.tiles_per_row.DivMod(image) * plan.dst.tokens();
    first_source = first - plan.before + block.part * kPartTaps;
  }
};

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

// Whether a destination token is in any job. The pad label adds nothing to a kernel gradient.
__device__ __forceinline__ bool HasJob(const Plan& plan, const Tile& tile, int token, int label) {
  return token < Min(plan.dst.tokens(), plan.g.dst.width - tile.first) &&
         !(plan.kernel_grad() && IsPad(plan.p, label));
}

// Likewise for a tile's labels.
class LabelCopy {
 public:
  __device__ __forceinline__ LabelCopy(const Plan& plan, const Block& block, const Tile& tile) {
    const auto load = [&](const Side& side, int token) {
      const int* row =
          static_cast<const int*>(side.labels) + side.first_label(block.set, tile.image);
      return plan.p.labelled() && InRange(token, side.width) ? __ldg(row + token) : 0;
    };
#pragma unroll
    for (int i = 0; i < kSourceSteps; ++i)
      src_[i] = load(plan.g.src, tile.first_source + i * kThreads + threadIdx.x);
#pragma unroll
    for (int i = 0; i < kResultSteps; ++i)
      dst_[i] = load(plan.g.dst, tile.first + i * kThreads + threadIdx.x);
  }

  __device__ __forceinline__ void Store(const Plan& plan, const Tile& tile) const {
    Tables& tables = *Shared<Tables>(0);
#pragma unroll
    for (int i = 0; i < kSourceSteps; ++i) tables.src_labels[i * kThreads + threadIdx.x] = src_[i];
#pragma unroll
    for (int i = 0; i < kResultSteps; ++i) {
      const int token = i * kThreads + threadIdx.x, lane = threadIdx.x % 32;
      const bool leads = __ffs(__match_any_sync(kAllLanes, dst_[i])) - 1 == lane;
      const uint32_t leaders =
          __ballot_sync(kAllLanes, leads && HasJob(plan, tile, token, dst_[i]));
      tables.dst_labels[token] = dst_[i];
      if (lane == 0) tables.leaders[token / kSegmentTokens] = leaders;
    }
  }

 private:
  int src_[kSourceSteps], dst_[kResultSteps];
};

// Writes pass `number` of the tile, whose jobs are in the order of their segments, and returns how
// many jobs the tile has. A barrier must follow.
__device__ __forceinline__ int DealPass(const Plan& plan, const Tile& tile, int number) {
  Tables& tables = *Shared<Tables>(0);
  Pass& pass = tables.passes[number % 2];
  const int thread = FreshThreadIndex(), lane = thread % 32, r = thread / 32;
  // Each half of the warp finds one job.
  const uint32_t leaders = tables.leaders[lane % kRows];
  int end = __popc(leaders);
#pragma unroll
  for (int step = 1; step < kRows; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, end, step, kRows);
    if (lane % kRows >= step) end += earlier;
  }
  const int from_last = end - 1 - (number * kRows + r + lane / kRows * 8);
  const bool holds = InRange(from_last, __popc(leaders));
  uint32_t earlier_leaders = leaders;
  for (int i = 0; holds && i < from_last; ++i)
    earlier_leaders ^= 1u << (31 - __clz(earlier_leaders));
  const int leader = lane % kRows * kSegmentTokens + 31 - __clz(earlier_leaders);
  const uint32_t holders = __ballot_sync(kAllLanes, holds);

  const int token = lane % kQuads * 4 + lane / kQuads;  // whose bit this lane gives to a ballot
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const uint32_t holder = holders & 0xffffu << kRows * h;
    const int first = holder != 0 ? __shfl_sync(kAllLanes, leader, __ffs(holder) - 1) : 0;
    const int label = tables.dst_labels[first],
              at = first / kSegmentTokens * kSegmentTokens + token;
    const bool is_live = holder != 0 && !IsPad(plan.p, label);
    const auto write = [&](uint8_t (&bytes)[4][8][2], bool bit) {
      const uint32_t bits = __ballot_sync(kAllLanes, bit);
      if (lane < 4) bytes[lane][r][h] = bits >> 8 * lane;
    };
    write(pass.results,
          holder != 0 && tables.dst_labels[at] == label && HasJob(plan, tile, at, label));
#pragma unroll 1
    for (int s = 0; s <= plan.reach; ++s)
      write(pass.sources[s], is_live && tables.src_labels[at + s * kSegmentTokens] == label);
    if (lane == 0) pass.segments[r][h] = first / kSegmentTokens, pass.is_live[r][h] = is_live;
  }
  return __shfl_sync(kAllLanes, end, kRows - 1);
}

// Calls `f(pass)` for each pass over the tile, once its copies are stored.
template <typename F>
__device__ __forceinline__ void ForEachPass(const Plan& plan, const Tile& tile, F f) {
  __syncthreads();
#pragma unroll 1
  for (int number = 0, jobs = 1; number * kRows < jobs; ++number) {
    jobs = DealPass(plan, tile, number);
    __syncthreads();
    if (jobs > 0) f(Shared<Tables>(0)->passes[number % 2]);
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

// `choose(T{})` gives the kernel for a half type.
template <typename Choose>
cudaError_t EnqueueBlocks(const Plan& plan, cudaStream_t stream, Choose choose) {
  const auto kernel = plan.p.type == ValueType::kF16 ? choose(__half{}) : choose(__nv_bfloat16{});
  RR_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          kPortableSharedBytes));
  return Enqueue(kernel, int64_t{plan.p.sets} * plan.splits * plan.parts * plan.slices, kThreads,
                 plan.shared_bytes(), stream, plan);
}

}  // namespace rrconv::toeplitz
