// The steps that tally regions, and the kernel that takes them through a chunk.
#include "cuda/regions/finish.cuh"
#include "cuda/regions/list.cuh"

#ifndef RED_REGS
#define RED_REGS 16
#endif
namespace rrconv::regions {
namespace {

// A step loads a batch of `Inputs`, and adds those of the region that it has entered to a thread's
// tallies. This is what those that read only x have in common.
template <typename Channels>
struct OfValues {
  using A = typename Channels::A;
  static constexpr int N = Channels::kWidth;
  static constexpr int kBatch = RED_REGS / Channels::kRegisters;
  struct Inputs {
    typename Channels::Loaded x;
  };

  __device__ void Enter(const Plan&, const Channels&, int) {}
  static __device__ void Load(const Plan& p, const Channels& channels, int position, Inputs& in) {
    channels.Load(p.x, position, in.x);
  }
};

template <typename Channels, typename A = typename Channels::A>
struct Sums : OfValues<Channels> {
  using Tally = SumTally<A>;
  __device__ void Add(const Plan&, const typename Sums::Inputs& in, Tally* tallies, int) const {
    RR_UNROLL
    for (int i = 0; i < Sums::N; ++i) tallies[i].sum += A(in.x[i]);
  }
};

template <typename Channels, typename A = typename Channels::A>
struct Maxima : OfValues<Channels> {
  using Tally = MaxTally<A>;
  __device__ void Add(const Plan& p, const typename Maxima::Inputs& in, Tally* tallies, int) const {
    const A sign = p.step == Step::kMin ? -1 : 1;
    RR_UNROLL
    for (int i = 0; i < Maxima::N; ++i) tallies[i].Merge({sign * A(in.x[i])}, 0, 0);
  }
};

template <typename Channels>
struct Spreads : OfValues<Channels> {
  using Tally = MomentTally<float>;
  // The pivot starts as the first value, and moves to the mean each time that the count has grown
  // fourfold. So an outlier costs few digits, even as the first value.
  __device__ void Add(const Plan&, const typename Spreads::Inputs& in, Tally* tallies,
                      int count) const {
    if ((count & (count - 1)) == 0 && (count & 0xaaaaaaab) == 0) {
      const float share = __fdividef(1, count);
      RR_UNROLL
      for (int i = 0; i < Spreads::N; ++i) {
        Tally& t = tallies[i];
        t.MovePivot(count ? fmaf(t.sum, share, t.pivot) : float(in.x[i]), count);
      }
    }
    RR_UNROLL
    for (int i = 0; i < Spreads::N; ++i) tallies[i].Add(float(in.x[i]));
  }
};

template <typename Channels, typename Residual>
struct Gradients : Norm<Channels, Residual::value, true> {
  using A = float;
  using Tally = GradientTally<float>;
  static constexpr int N = Channels::kWidth;

  __device__ void Add(const Plan& p, const typename Gradients::Inputs& in, Tally* tallies,
                      int) const {
    float d[N], dz[N];
    this->Evaluate(p, in, d, dz);
    RR_UNROLL
    for (int i = 0; i < N; ++i) tallies[i].Merge({dz[i], dz[i] * d[i]}, 0, 0);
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

template <typename Channels, typename Reader, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks)
    Reduce(const __grid_constant__ Plan p) {
  constexpr int N = Channels::kWidth, kBatch = Reader::kBatch;
  using Tally = typename Reader::Tally;
  using Tallies = Counted<Tally, int, N>;
  __shared__ List::Shared list_memory;
  // Where a part begins inside a region, its tallies for that wait here for the part before.
  __shared__ alignas(Tallies) char head_memory[kThreads * sizeof(Tallies)];
  __shared__ int head_labels[kWarps];
  Tallies* heads = reinterpret_cast<Tallies*>(head_memory);

  int row = blockIdx.x, own = threadIdx.x % 32;
  const int slice_block = p.slice_blocks.DivMod(row), chunk = p.chunks.DivMod(row);
  const List list(p, row, chunk, slice_block == 0, list_memory);

  // A warp takes `together` positions at a time, of which the thread has number `own`.
  const int warp = threadIdx.x / 32, parts = kWarps / p.block_slices, part = warp & (parts - 1);
  const Channels channels(p, row, slice_block * p.block_slices + warp / parts, p.lanes.DivMod(own));
  const int together = 32 / p.lanes, length = (list.size() + parts - 1) / parts;
  const int begin = Min(part * length, list.size());
  const int end = __any_sync(kAllLanes, channels.Has(0)) ? Min(begin + length, list.size()) : begin;
  const bool is_active = own < together && channels.Has(0);

  Reader reader;
  Tallies tallies;
  int region = begin < end ? list.Label(begin) : kNoRegion;
  bool is_head = part > 0 && region != kNoRegion && list.Label(begin - 1) == region;
  if (threadIdx.x % 32 == 0) head_labels[warp] = is_head ? region : -1;
  const auto enter = [&] {
    if (is_active && region != kNoRegion) reader.Enter(p, channels, region);
  };
  const auto write_piece = [&] {
    if (own > 0 || region == kNoRegion) return;
    auto* piece = reinterpret_cast<Tally*>(static_cast<char*>(p.scratch) + p.pieces_offset);
    piece += p.Piece(row, chunk, region);
    RR_UNROLL
    for (int i = 0; i < N; ++i) {
      if (channels.Has(i)) piece[channels[i]] = tallies.of[i];
    }
  };

  enter();
  for (int first = begin; first < end && region != kNoRegion; first += kBatch * together) {
    Entry entries[kBatch];
    typename Reader::Inputs inputs[kBatch];
    list.Read(is_active ? first + own : end, together, end, entries);
    RR_UNROLL
    for (int b = 0; b < kBatch; ++b) Reader::Load(p, channels, entries[b].position, inputs[b]);
    while (true) {
      int next = kNoRegion;
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) {
        if (entries[b].label == region) reader.Add(p, inputs[b], tallies.of, tallies.count++);
        if (entries[b].label > region) next = Min(next, entries[b].label);
      }
      if ((next = __reduce_min_sync(kAllLanes, next)) == kNoRegion) break;
      MergeAcrossWarp(tallies, p.lanes);
      if (is_head) {
        heads[threadIdx.x] = tallies;
      } else {
        write_piece();
      }
      region = next, is_head = false, tallies = {};
      enter();
    }
  }

  MergeAcrossWarp(tallies, p.lanes);
  if (is_head) heads[threadIdx.x] = tallies;
  __syncthreads();
  if (is_head) return;
  for (int later = 1; part + later < parts && head_labels[warp + later] == region; ++later) {
    tallies.Merge(heads[threadIdx.x + 32 * later]);
  }
  write_piece();
}

template <Step kStep, template <typename...> typename Reader, typename... Options>
cudaError_t Launch(const Plan& p, cudaStream_t stream) {
  if (p.order) RR_RETURN_IF_ERROR(cudaMemsetAsync(p.scratch, 0, p.pieces_offset, stream));
  return WithChannels<kStep>(p, [&](auto* channels) {
    using C = std::decay_t<decltype(*channels)>;
    using R = Reader<C, Options...>;
    RR_RETURN_IF_ERROR(Enqueue(Reduce<C, R, BlocksAtOnce(kStep)>, p.blocks(), kThreads, 0, stream, p));
    return LaunchFinish<typename R::Tally, typename C::A>(p, stream);
  });
}

}  // namespace

cudaError_t LaunchReduction(const Plan& p, cudaStream_t stream) {
  if (p.step == Step::kSum) return Launch<Step::kSum, Sums>(p, stream);
  if (p.step == Step::kMoments) return Launch<Step::kMoments, Spreads>(p, stream);
  if (p.step != Step::kGradientSums) return Launch<Step::kMax, Maxima>(p, stream);
  return WithResidual(p, [&](auto residual) {
    return Launch<Step::kGradientSums, Gradients, decltype(residual)>(p, stream);
  });
}

}  // namespace rrconv::regions
