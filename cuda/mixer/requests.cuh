// Brings the indices of an update into range, and shares out its work.
//
// A request's *head* is those of its first tokens that need its state. One thread computes them
// for its channels and then writes the new state, so no other thread touches that slot. The other
// tokens are the *body*, and need only x. A tree of drafts is all head, and writes no state.
#pragma once

#include "cuda/common/vector.cuh"
#include "cuda/mixer/mixer.h"

namespace rrconv::mixer {

__device__ __forceinline__ bool IsServed(const Update& u, int slot, int begin, int end) {
  return InRange(slot, u.capacity) && end > begin;
}

__device__ __forceinline__ int LongestHead(const Update& u) {
  return u.parents ? u.tokens : u.reach();
}

struct Request {
  int slot, begin, end;
  int kept;  // the state's rows that count, from its first
  int head_length;

  // Each bound is clamped between the one before it and the tokens. The whole warp must call this.
  __device__ __forceinline__ Request(const Update& u, int index, bool is_ragged)
      : slot(__ldg(u.slots + index)), begin(index), end(index + 1) {
    const int rejected = u.rejected ? __ldg(u.rejected + index) : 0;
    const bool has_state = !u.has_state || __ldg(u.has_state + index);
    if (is_ragged) {
      end = __ldg(u.cumulative_lengths + index + 1);
      begin = 0;
#pragma unroll 4
      for (int i = threadIdx.x % 32; i <= index; i += 32)
        begin = Max(begin, __ldg(u.cumulative_lengths + i));
      begin = Min(__reduce_max_sync(kAllLanes, begin), u.tokens);
      end = Min(Max(end, begin), u.tokens);
    }
    kept = has_state ? u.history - Min(Max(rejected, 0), u.history - u.reach()) : 0;
    head_length = is_ragged ? Min(length(), LongestHead(u)) : 1;
  }

  __device__ __forceinline__ int length() const { return end - begin; }
  // Row j of the new state is row j + shift of the old one, if that is below `kept`.
  __device__ __forceinline__ int shift(const Update& u) const {
    return kept + length() - u.history;
  }
};

// For 32 tokens from `first`, `step` apart: a bit for each that is in a served request's body, and
// for each that is in a head. The whole warp must call this.
struct BodyTokens {
  uint32_t served = 0, heads = 0;

  __device__ __forceinline__ BodyTokens(const Update& u, int first, int step) {
    const int lane = threadIdx.x % 32;
    const auto bound = [&](int i) {
      return Min(__ldg(u.cumulative_lengths + Min(i, u.requests)), u.tokens);
    };
    const auto before = [&](int token) {
      return __funnelshift_lc(~0u, 0, (Min(Max(token - first, 0), 32 * step) + step - 1u) / step);
    };
    int start = Max(bound(0), 0);  // of the next 32 requests
#pragma unroll 1
    for (int i = lane; i - lane < u.requests && start < first + 32 * step; i += 32) {
      int end = Max(bound(i + 1), start);
      const int last = __reduce_max_sync(kAllLanes, end);
      if (last > first) {
        const int slot = __ldg(u.slots + Min(i, u.requests - 1));
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
          end = Max(end, __shfl_up_sync(kAllLanes, end, distance));
        const int previous = __shfl_up_sync(kAllLanes, end, 1),
                  begin = lane == 0 ? start : previous;
        const uint32_t own = before(end) & ~before(begin),
                       head = own & before(begin + LongestHead(u));
        heads |= __reduce_or_sync(kAllLanes, head);
        served |= __reduce_or_sync(kAllLanes, IsServed(u, slot, begin, end) ? own & ~head : 0);
      }
      start = last;
    }
  }
};

}  // namespace rrconv::mixer
