// The steps that tally regions, and the kernel that takes them through a chunk.
#include "cuda/regions/finish.cuh"
#include "cuda/regions/list.cuh"

namespace rrconv::regions {
namespace {

// A step loads a batch of `Inputs`, all of the region that it has entered, and adds the first
// `count` of them to a thread's tallies. These steps read only x.
template <typename Channels, Step kStep>
struct OfValues {
  using A = typename Channels::A;
  static constexpr bool kMoments = kStep == Step::kMoments, kMaxima = kStep == Step::kMax;
  using Tally = std::conditional_t<kMoments, MomentTally<A>,
                                   std::conditional_t<kMaxima, MaxTally<A>, SumTally<A>>>;
  static constexpr int N = Channels::kCount, kBatch = Min(kLoadRegisters / Channels::kRegisters, 8);
  struct Inputs {
    typename Channels::Loaded x;
  };

  __device__ void Enter(const Plan&, const Channels&, int) {}
  static __device__ void Load(const Plan& p, const Channels& channels, int position, Inputs& in) {
    channels.Load(p.x, position, p.streams, in.x);
  }

  __device__ void Add(const Plan& p, const Inputs* in, int count,
                      Counted<Tally, int, N>& to) const {
    const A sign = kMaxima && p.step == Step::kMin ? -1 : 1;
    if constexpr (kMoments) {
      // The pivot starts as the first value, and moves to the mean each time that the count has
      // doubled. So an outlier costs few digits, even as the first value.
      if ((to.count & (to.count - 1)) == 0) {
        const A share = __fdividef(1, to.count);
        RR_UNROLL
        for (int i = 0; i < N; ++i) {
          Tally& t = to.of[i];
          t.MovePivot(to.count ? t.pivot + t.sum * share : A(in[0].x[i]), to.count);
        }
      }
    }
    RR_UNROLL
    for (int k = 0; k < kBatch * N; ++k) {
      const A x = in[k / N].x[k % N];
      if (k / N >= count) continue;
      if constexpr (kMoments) {
        to.of[k % N].Add(x);
      } else {
        to.of[k % N].Merge({sign * x}, 0, 0);
      }
    }
  }
};

template <typename Channels, bool kResidual>
struct Gradients : Norm<Channels, kResidual, Step::kGradientMeans> {
  using Tally = GradientTally<float>;
  static constexpr int N = Channels::kCount, kBatch = Gradients::Norm::kBatch;

  __device__ void Add(const Plan& p, const typename Gradients::Inputs* in, int count,
                      Counted<Tally, int, N>& to) const {
    float d[kBatch * N], dz[kBatch * N];
    this->template Evaluate<kBatch>(p, in, d, dz);
    RR_UNROLL
    for (int k = 0; k < kBatch * N; ++k) {
      if (k / N < count) to.of[k % N].Merge({dz[k], dz[k] * d[k]}, 0, 0);
    }
  }
};

// Merges the tallies of a warp's positions into those of its first `lanes` threads.
template <typename Tallies>
__device__ void MergeAcrossWarp(Tallies& own, int lanes) {
  constexpr int kWords = sizeof(Tallies) / 4;
#pragma unroll 1
  for (int distance = lanes; distance + lanes <= 32; distance *= 2) {
    uint32_t words[kWords];
    memcpy(words, &own, sizeof own);
    RR_UNROLL
    for (int w = 0; w < kWords; ++w) words[w] = __shfl_down_sync(kAllLanes, words[w], distance);
    Tallies other;
    memcpy(&other, words, sizeof other);
    if (threadIdx.x % 32 + distance < 32) own.Merge(other);
  }
}

// The first wave would otherwise leave the memory idle meanwhile.
__device__ void PrefetchDuringSort(const Plan& p, int row, int chunk, int slice_block) {
  const int first = chunk * p.chunk, positions = Min(p.chunk, p.positions - first);
  const char* start =
      static_cast<const char*>(p.x) + (int64_t{row} * p.positions + first) * p.position_bytes;
  const int64_t offset = (slice_block * kThreads + threadIdx.x) * int64_t{64};
  if (offset < int64_t{positions} * p.position_bytes) Prefetch(start + offset);
}

template <typename Channels, typename Reader, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks) Reduce(const __grid_constant__ Plan p) {
  constexpr int N = Channels::kCount, kBatch = Reader::kBatch;
  using Tally = typename Reader::Tally;
  using Tallies = Counted<Tally, int, N>;
  __shared__ List::Shared list_memory;
  // Where a part begins inside a region, its tallies for that wait here for the part before.
  __shared__ alignas(Tallies) char head_memory[kThreads * sizeof(Tallies)];
  __shared__ int head_labels[kWarps];
  Tallies* heads = reinterpret_cast<Tallies*>(head_memory);

  int row = blockIdx.x, own = threadIdx.x % 32;
  const int slice_block = p.slice_blocks.DivMod(row), chunk = p.chunks.DivMod(row);
  if (!p.channels_first) PrefetchDuringSort(p, row, chunk, slice_block);
  const List list(p, row, chunk, slice_block == 0, list_memory);

  // A warp takes `together` positions at a time, of which the thread has number `own`.
  const int warp = threadIdx.x / 32, parts = kWarps / p.block_slices, part = warp & (parts - 1);
  const Channels channels(p, row, slice_block * p.block_slices + warp / parts, p.lanes.DivMod(own));
  const int together = 32 / p.lanes, length = (list.size() + parts - 1) / parts;
  const int begin = Min(part * length, list.size());
  const int end = __any_sync(kAllLanes, channels.Has(0)) ? Min(begin + length, list.size()) : begin;
  const bool is_active = own < together && channels.Has(0);
  const bool has_head = part > 0 && begin < end && list.Label(begin - 1) == list.Label(begin);
  if (threadIdx.x % 32 == 0) head_labels[warp] = has_head ? list.Label(begin) : -1;

  Tallies tallies;
  int region = -1;  // whose piece this warp has yet to write
  const auto write_piece = [&] {
    if (own > 0 || region < 0) return;
    Tally* piece = p.Piece<Tally>(row, chunk, region);
    RR_UNROLL
    for (int i = 0; i < N; ++i) {
      if (channels.Has(i)) piece[channels[i]] = tallies.of[i];
    }
  };
  for (int first = begin; first < end && p.IsRegion(list.Label(first));) {
    write_piece();
    region = list.Label(first), tallies = {};
    const int last = list.EndOfRegion(first, end) - 1;
    Reader reader;
    if (is_active) reader.Enter(p, channels, region);
    for (int i = first + own; is_active && i <= last;) {
      typename Reader::Inputs inputs[kBatch];
      int count = 0;
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b, i += together) {
        Reader::Load(p, channels, list.Position(Min(i, last)), inputs[b]);
        count += i <= last;
      }
      reader.Add(p, inputs, count, tallies);
      tallies.count += count;
    }
    MergeAcrossWarp(tallies, p.lanes);
    if (has_head && first == begin) heads[threadIdx.x] = tallies, region = -1;
    first = last + 1;
  }

  __syncthreads();
  for (int w = 1; region >= 0 && part + w < parts && head_labels[warp + w] == region; ++w) {
    tallies.Merge(heads[threadIdx.x + 32 * w]);
  }
  write_piece();
}

template <Step kStep, bool kResidual = false>
cudaError_t Launch(const Plan& p, cudaStream_t stream) {
  if (p.order) RR_RETURN_IF_ERROR(cudaMemsetAsync(p.scratch, 0, p.pieces_offset, stream));
  return WithChannels<kStep>(p, [&](auto* channels) {
    using C = std::decay_t<decltype(*channels)>;
    using R = std::conditional_t<kStep == Step::kGradientMeans, Gradients<C, kResidual>,
                                 OfValues<C, kStep>>;
    RR_RETURN_IF_ERROR(
        Enqueue(Reduce<C, R, BlocksAtOnce(kStep)>, p.blocks(), kThreads, 0, stream, p));
    return LaunchFinish<typename R::Tally, typename C::A>(p, stream);
  });
}

}  // namespace

cudaError_t LaunchReduction(const Plan& p, cudaStream_t stream) {
  if (p.step == Step::kSum) return Launch<Step::kSum>(p, stream);
  if (p.step == Step::kMoments) return Launch<Step::kMoments>(p, stream);
  if (p.step != Step::kGradientMeans) return Launch<Step::kMax>(p, stream);
  return WithResidual(
      p, [&](auto residual) { return Launch<Step::kGradientMeans, residual.value>(p, stream); });
}

}  // namespace rrconv::regions
