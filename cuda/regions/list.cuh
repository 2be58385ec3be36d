// A chunk's positions in the order of their labels.
#pragma once

#include "cuda/regions/channels.cuh"

namespace rrconv::regions {

// It follows every region's label.
constexpr int kNoRegion = INT_MAX;

struct Entry {
  int label, position;
};

class List {
 public:
  struct Shared {
    uint32_t entries[kLongestChunk];  // the label above the position in the chunk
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
    } else if (records) {
      RecordBounds(sizes + p.Entry(row, 0, 2));
    }
  }

  __device__ int size() const { return size_; }
  __device__ int Label(int i) const { return (*this)[i].label; }

  __device__ Entry operator[](int i) const {
    if (p_.order == nullptr) return Sorted(i);
    const int label = __ldg(p_.labels + origin_ + i), position = __ldg(p_.order + origin_ + i);
    return {p_.IsRegion(label) ? label : kNoRegion, InRange(position, p_.positions) ? position : 0};
  }

  // Entries `first + b * step`, with no region from `end` on. Each has a position that can be read.
  template <int N>
  __device__ void Read(int first, int step, int end, Entry (&entries)[N]) const {
    const auto read = [&](auto entry) {
      RR_UNROLL
      for (int b = 0, i = first; b < N; ++b, i += step) {
        entries[b] = entry(Min(i, end - 1));
        if (i >= end) entries[b].label = kNoRegion;
      }
    };
    if (p_.order == nullptr) return read([&](int i) { return Sorted(i); });
    read([&](int i) { return (*this)[i]; });
  }

 private:
  __device__ Entry Sorted(int i) const {
    return {int(shared_.entries[i] >> 16), first_ + int(shared_.entries[i] & 0xffff)};
  }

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
      shared_.entries[counts[labels[r]] + ranks[r]] = labels[r] << 16 | (own + 32 * r);
    }
    __syncthreads();
    return total;
  }

  // Where each region begins and ends in a sorted row. The table starts as zeros.
  __device__ void RecordBounds(int* bounds) const {
    const int32_t* labels = p_.labels + origin_ - first_;
    for (int i = first_ + threadIdx.x; i < first_ + size_; i += kThreads) {
      const int label = labels[i];
      if (!p_.IsRegion(label)) continue;
      if (i == 0 || labels[i - 1] != label) bounds[2 * label] = i;
      if (i + 1 == p_.positions || labels[i + 1] != label) bounds[2 * label + 1] = i + 1;
    }
  }

  const Plan& p_;
  Shared& shared_;
  int first_, size_;
  int64_t origin_;
};

}  // namespace rrconv::regions
