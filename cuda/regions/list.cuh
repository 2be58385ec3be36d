// A chunk's positions in the order of their labels.
#pragma once

#include "cuda/regions/channels.cuh"

namespace rrconv::regions {

class List {
 public:
  struct Shared {
    int positions[kLongestChunk], labels[kLongestChunk];
    uint16_t counts[kWarps][kFewRegions];
    int warp_totals[kWarps];
  };

  // All threads of the block make it together. If `records`, they write the sizes of the chunk's
  // pieces to scratch memory.
  __device__ List(const Plan& p, int row, int chunk, bool records, Shared& shared)
      : p_(p),
        shared_(shared),
        first_(chunk * p.chunk),
        size_(Min(p.chunk, p.positions - first_)),
        origin_(int64_t{row} * p.positions + first_) {
    int* sizes = static_cast<int*>(p.scratch);
    if (p.order == nullptr) {
      const int size = Sort();
      if (records && threadIdx.x < p.regions) {
        sizes[p.Entry(row, threadIdx.x, p.chunks) + chunk] = size;
      }
    } else {
      Copy(records ? sizes + p.Entry(row, 0, 2) : nullptr);
    }
    __syncthreads();
  }

  __device__ int size() const { return size_; }
  __device__ int Label(int i) const { return shared_.labels[i]; }
  __device__ int Position(int i) const { return shared_.positions[i]; }

  // The end of the entries with the label of `first`, or `end`. A whole warp searches together.
  __device__ int EndOfRegion(int first, int end) const {
    static_assert(kLongestChunk <= 64 * 32);
    const int label = Label(first);
    if (Label(end - 1) == label) return end;
    const auto skip = [&](int step) {
      const int i = first + (threadIdx.x % 32 + 1) * step;
      first += step * (__ffs(__ballot_sync(kAllLanes, i >= end || Label(i) != label)) - 1);
    };
    skip(64), skip(2), skip(1);
    return first + 1;
  }

 private:
  // A stable counting sort, which leaves out what is in no region. Returns how many positions have
  // the label `threadIdx.x`.
  __device__ int Sort() {
    constexpr int kMostRounds = kLongestChunk / kThreads;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int rounds = (size_ + kThreads - 1) / kThreads, own = warp * rounds * 32 + lane;
    uint16_t* counts = shared_.counts[warp];
    int labels[kMostRounds], ranks[kMostRounds];
    RR_UNROLL
    for (int r = 0; r < kMostRounds; ++r) {
      const int i = own + 32 * r;
      labels[r] = r < rounds && i < size_ ? __ldg(p_.labels + origin_ + i) : -1;
    }
    for (int label = lane; label < p_.regions; label += 32) counts[label] = 0;

    // Each position's rank among those of its warp with the same label.
    RR_UNROLL
    for (int r = 0; r < kMostRounds; ++r) {
      if (r >= rounds) break;
      const unsigned peers = __match_any_sync(kAllLanes, labels[r]);
      const int before = __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (p_.IsRegion(labels[r])) ranks[r] = counts[labels[r]] + before;
      __syncwarp();
      if (p_.IsRegion(labels[r]) && before == 0) counts[labels[r]] = ranks[r] + __popc(peers);
    }
    __syncthreads();

    // Each count becomes the place in the list where that label and warp begin.
    int by_warp[kWarps], total = 0;
    RR_UNROLL
    for (int w = 0; w < kWarps; ++w) {
      total += by_warp[w] = threadIdx.x < p_.regions ? shared_.counts[w][threadIdx.x] : 0;
    }
    int place = total;
    RR_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, place, distance);
      if (lane >= distance) place += earlier;
    }
    if (lane == 31) shared_.warp_totals[warp] = place;
    __syncthreads();
    place -= total, size_ = 0;
    RR_UNROLL
    for (int w = 0; w < kWarps; ++w) {
      size_ += shared_.warp_totals[w];
      if (w < warp) place += shared_.warp_totals[w];
    }
    RR_UNROLL
    for (int w = 0; w < kWarps; place += by_warp[w++]) shared_.counts[w][threadIdx.x] = place;
    __syncthreads();

    RR_UNROLL
    for (int r = 0; r < kMostRounds; ++r) {
      if (!p_.IsRegion(labels[r])) continue;
      const int i = counts[labels[r]] + ranks[r];
      shared_.labels[i] = labels[r], shared_.positions[i] = first_ + own + 32 * r;
    }
    return total;
  }

  // From a sorted row. Any `bounds` start as zeros, and get where each region begins and ends.
  __device__ void Copy(int* bounds) {
    const int32_t* labels = p_.labels + origin_;
    RR_UNROLL
    for (int round = 0; round < kLongestChunk / kThreads; ++round) {
      const int own = round * kThreads + threadIdx.x, i = Min(own, size_ - 1);
      const int position = __ldg(p_.order + origin_ + i);
      shared_.labels[own] = __ldg(labels + i);
      shared_.positions[own] = InRange(position, p_.positions) ? position : 0;
    }
    for (int i = threadIdx.x, at = first_ + i; bounds && i < size_; i += kThreads, at += kThreads) {
      const int label = shared_.labels[i];
      if (!p_.IsRegion(label)) continue;
      if (at == 0 || __ldg(labels + i - 1) != label) bounds[2 * label] = at;
      if (at + 1 == p_.positions || __ldg(labels + i + 1) != label) bounds[2 * label + 1] = at + 1;
    }
  }

  const Plan& p_;
  Shared& shared_;
  int first_, size_;
  int64_t origin_;
};

}  // namespace rrconv::regions
