// A block of the banded family: its tiles, its shared memory, and the moves between that and
// channels-last arrays.
#pragma once

#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/copy.cuh"
#include "cuda/common/vector.cuh"
#include "cuda/depthwise/mma/banded/banded.h"

namespace rrconv::banded {

// Where a plane's pair 0 and column 0 would lie, in words from the start of the part that is kept.
// That starts at an even pair, and one group before the box, as a job may.
__device__ __forceinline__ int PlaneOrigin(const Plan& plan, const Box& box) {
  return 8 - (box.left & ~7) - PlanePair(plan.bands, plan.plane_pitch, box.top / 4 * 2);
}

// Pixels of a channels-last array. `origin` is channel 0 of pixel (0, 0), and steps count elements.
template <typename T>
struct Pixels {
  T* origin;
  int row_step, column_step;
  Box box;

  __device__ __forceinline__ T* At(int row, int column, int channel) const {
    return Advance(origin + (column * column_step + channel), row, row_step * int{sizeof(T)});
  }
};

class Block {
 public:
  int set, split, first_channel;

  __device__ __forceinline__ Block(const Plan& plan) : set(blockIdx.x), plan_(plan) {
    first_channel = plan.slices.DivMod(set) * plan.rounds * kWarps;
    split = plan.splits.DivMod(set);
  }

  // The block's tiles are [FirstTile(0), FirstTile(1)) of its set.
  __device__ __forceinline__ int FirstTile(int blocks_on) const {
    const int run = split + blocks_on;
    return run * plan_.shortest_run + min(run, plan_.longer_runs);
  }

  // Channels are counted from the block's first here.
  __device__ __forceinline__ uint32_t* PlaneWords(int channel) const {
    return Memory() + plan_.ChannelStart(channel);
  }
  __device__ __forceinline__ uint32_t* Filter(int channel) const {
    return PlaneWords(channel) + plan_.plane_words;
  }
  __device__ __forceinline__ const LabelRecord* Records() const {
    return reinterpret_cast<const LabelRecord*>(Memory());
  }

  // Clears the filters, and tells the strip family its share. Returns whether this family has one.
  __device__ __forceinline__ bool Start() const {
    // The families vote on a sample of tiles, one for each thread. Multiples of the golden ratio
    // spread it evenly, and every block takes the same sample, so all agree.
    const int gain = __ldg(plan_.gains + __umulhi(threadIdx.x * 0x9e3779b9u, plan_.scanned_tiles));
    for (int channel = threadIdx.x / 32; channel < plan_.rounds * kWarps; channel += kWarps) {
      uint4* filter = reinterpret_cast<uint4*>(Filter(channel));
      for (int i = threadIdx.x % 32; 4 * i < plan_.channel_words - plan_.plane_words; i += 32)
        filter[i] = {};
    }
    const int faster = __syncthreads_count(gain > 0), slower = __syncthreads_count(gain < 0);
    bool works = !plan_.weighs() || faster > slower;
    if (blockIdx.x != 0 && !plan_.direct) return works;
    bool left = false;
    for (int i = threadIdx.x; i < plan_.scanned_tiles; i += kThreads)
      left |= plan_.label_counts[i] < 0;
    left = __syncthreads_or(left);
    works &= !(plan_.direct && left);
    if (blockIdx.x == 0 && threadIdx.x == 0)
      *plan_.left = !works ? strip::kAllTiles : left ? strip::kMarkedTiles : strip::kNoTiles;
    return works;
  }

  __device__ __forceinline__ OutputTile TileAt(int index) const {
    // Hidden from the compiler, which would otherwise keep a tile in registers through the product.
    asm volatile("" : "+r"(index));
    return OutputTile(plan_, set * plan_.tiles_per_set + index);
  }

  template <typename T>
  __device__ __forceinline__ float Bias(int index, int channel) const {
    const Problem& p = plan_.p;
    if (!p.has_bias) return 0;
    const int64_t row = p.steps.bias(set, TileAt(index).image);
    return static_cast<const T*>(plan_.b.bias)[row * p.groups + first_channel + channel];
  }

  // Calls `f(index, labels)` for the tiles in [begin, end) that are this family's.
  template <typename F>
  __device__ __forceinline__ void ForEachTile(int begin, int end, F f) const {
    const auto count = [&](int i) {
      return i < end ? __ldg(plan_.label_counts + TileAt(i).record) : 0;
    };
    int next = count(begin);
#pragma unroll 1
    for (int index = begin; index < end; ++index) {
      const int labels = next;
      next = count(index + 1);
      if (labels >= 0) f(index, labels);
    }
  }

  // The block's channels of an array on one side, from pixel `first` of that array.
  template <typename T>
  __device__ __forceinline__ Pixels<T> PixelsOf(T* values, const Side& side, int64_t first,
                                                const Box& box) const {
    const int channels = plan_.p.groups;
    return {values + first * channels + first_channel, side.width * channels, channels, box};
  }

  template <typename T>
  __device__ __forceinline__ Pixels<T> TileOf(T* values, const BatchSteps& steps,
                                              const OutputTile& tile) const {
    const Side& dst = plan_.g.dst;
    return PixelsOf(values, dst,
                    steps(set, tile.image) * dst.pixels() + tile.FirstDestination(plan_),
                    tile.Destination(plan_));
  }

  // Copies pixels into pairs of rows. `word_of(channel, pair, column)` says where. A row that
  // completes a pair is zero.
  template <int kAtOnce, typename T, typename WordOf>
  __device__ __forceinline__ void Load(const Pixels<const T>& from, WordOf word_of) const {
    WithItems(from.box, [&](auto vector, int items, auto item_of) {
      using Vector = Packed<T, vector.value>;
#pragma unroll 1
      for (int first = threadIdx.x; first < items; first += kAtOnce * kThreads) {
        Vector rows[kAtOnce][2];
#pragma unroll
        for (int i = 0; i < 2 * kAtOnce; ++i) {
          const Item item = item_of(first + i / 2 * kThreads);
          const int row = 2 * item.pair + i % 2;
          rows[i / 2][i % 2] =
              Vector::LoadIf(item.exists & (from.box.top <= row) & (row < from.box.bottom),
                             from.At(row, item.column, item.channel));
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Item item = item_of(first + i * kThreads);
          if (!item.exists) continue;
          uint32_t* word = word_of(item.channel, item.pair, item.column);
#pragma unroll
          for (int c = 0; c < vector.value; ++c) {
            word[c * (plan_.channel_words + 4)] =
                Interleave(rows[i][0].words[c / 2], rows[i][1].words[c / 2], c % 2);
          }
        }
      }
    });
  }

  // The reverse, for a box that starts at row 0.
  template <typename T, typename WordOf>
  __device__ __forceinline__ void Store(const Pixels<T>& to, WordOf word_of) const {
    WithItems(to.box, [&](auto vector, int items, auto item_of) {
#pragma unroll 2
      for (int index = threadIdx.x; index < items; index += kThreads) {
        const Item item = item_of(index);
        if (!item.exists) continue;
        const uint32_t* word = word_of(item.channel, item.pair, item.column);
        Packed<T, vector.value> rows[2];
#pragma unroll
        for (int c = 0; c < vector.value; c += 2) {
          const uint32_t a = word[c * (plan_.channel_words + 4)],
                         b = word[(c + 1) * (plan_.channel_words + 4)];
          rows[0].words[c / 2] = Interleave(a, b, 0);
          rows[1].words[c / 2] = Interleave(a, b, 1);
        }
        rows[0].Store(to.At(2 * item.pair, item.column, item.channel));
        rows[1].StoreIf(2 * item.pair + 1 < to.box.bottom,
                        to.At(2 * item.pair + 1, item.column, item.channel));
      }
    });
  }

  // Loads a tile's records and planes.
  template <int kAtOnce, typename T>
  __device__ __forceinline__ void LoadTile(const OutputTile& tile, int labels) const {
    const uint4* records =
        reinterpret_cast<const uint4*>(plan_.records + int64_t{tile.record} * plan_.label_limit);
    for (int i = threadIdx.x; i < labels * int{sizeof(LabelRecord) / 16}; i += kThreads) {
      CopyAsync<16>(16 * i, records + i, true);
    }
    const Side& src = plan_.g.src;
    const Box box = tile.Source(plan_);
    const int origin = PlaneOrigin(plan_, box);
    const int64_t first = src.first_value(tile.set, tile.image) + tile.FirstSource(plan_);
    Load<kAtOnce>(PixelsOf(static_cast<const T*>(src.values), src, first, box),
                  [&](int channel, int pair, int column) {
                    return PlaneWords(channel) + origin +
                           PlanePair(plan_.bands, plan_.plane_pitch, pair) + column;
                  });
    AwaitCopies();
  }

 private:
  // A vector of channels in two pixels, one above the other.
  struct Item {
    int channel, pair, column;
    bool exists;
  };

  static __device__ __forceinline__ uint32_t* Memory() { return Shared<uint32_t>(0); }

  static __device__ __forceinline__ uint32_t Interleave(uint32_t a, uint32_t b, int half) {
    return __byte_perm(a, b, half ? 0x7632 : 0x5410);
  }

  // Calls `f(vector, count, item_of)`. Items are numbered (pair, column, channel), with the last
  // two rounded up to powers of two.
  template <typename F>
  __device__ __forceinline__ void WithItems(const Box& box, F f) const {
    const auto with_vector = [&](auto vector) {
      const int channel_bits = plan_.rounds + (vector.value == 8 ? -1 : 1);
      const int pair_shift = channel_bits + 32 - __clz(max(box.right - box.left - 1, 0));
      const int items = box.bottom > box.top ? (box.bottom + 1) / 2 - box.top / 2 << pair_shift : 0;
      const int channel = (threadIdx.x & (1 << channel_bits) - 1) * vector.value;
      if (first_channel + channel >= plan_.p.groups) return;
      f(vector, items, [&](int index) {
        const int column = box.left + ((index & (1 << pair_shift) - 1) >> channel_bits);
        return Item{channel, box.top / 2 + (index >> pair_shift), column,
                    (index < items) && (column < box.right)};
      });
    };
    if (plan_.p.groups % 8 == 0) return with_vector(std::integral_constant<int, 8>{});
    with_vector(std::integral_constant<int, 2>{});
  }

  const Plan& plan_;
};

}  // namespace rrconv::banded
