// Repairs dkernel. A weight sums over a whole batch, of which few pixels may be to blame, so those
// are found first. The kernel has four phases:
//
//   1. Find witnesses, as witnesses.cuh says.
//   2. Screen each run with the witnesses' products, and list those that are left.
//   3. Sum the listed runs over equal parts of the batch, a thread for each run and part.
//   4. Add up the parts, a warp for each run.
#include "cuda/repair/witnesses.cuh"

namespace rrconv::repair {
namespace {

constexpr int kPhases = 4;
constexpr int kShortestPart = 16;  // pixels

// An input pixel and an output pixel, by their places in the arrays of values and of labels.
struct Pair {
  bool exists;
  int x, regions, dy, out_regions;

  static __device__ __forceinline__ Pair Of(const Gather& g, const Pixel& in, const Pixel& out,
                                            bool exists) {
    return {exists, in.Index(g.src, g.src.value_steps), in.Index(g.src, g.src.label_steps),
            out.Index(g.dst, g.dst.value_steps), out.Index(g.dst, g.dst.label_steps)};
  }
};

// A run of weights, which differ in their output channel.
template <typename Call>
struct Run {
  using T = typename Call::T;
  static constexpr int N = Call::N;

  const Plan& plan;
  int64_t first;  // in dkernel
  int set, in_channel, out_channel;
  Tap tap;

  __device__ __forceinline__ Run(const Plan& plan, int number)
      : plan(plan), first(int64_t{number} * N) {
    const Problem& p = plan.p;
    const int line_runs = p.out_channels() / N;
    int line = number / line_runs, group = out_channel = number % line_runs * N;
    plan.dst_per_group.DivMod(group);
    in_channel = group * p.in_per_group + plan.src_per_group.DivMod(line);
    tap = Tap::Numbered(plan, plan.taps.DivMod(line));
    set = line;
  }

  __device__ __forceinline__ uint32_t StoredNans() const {
    float values[N];
#pragma unroll
    for (int c = 0; c < N; ++c) {
      values[c] = plan.p.wide_gradients ? static_cast<float*>(plan.b.dkernel)[first + c]
                                        : float(static_cast<T*>(plan.b.dkernel)[first + c]);
    }
    return Nans<N>(values);
  }
  __device__ __forceinline__ void Store(int c, float sum) const {
    StoreGradient<T>(plan.b.dkernel, first + c, sum, plan.p.wide_gradients);
  }
  __device__ __forceinline__ void Store(uint32_t wanted, const Sums<N>& sums) const {
#pragma unroll
    for (int c = 0; c < N; ++c) {
      if (TestBit(wanted, c)) Store(c, sums.values[c]);
    }
  }

  // Adds the products of those pairs whose labels match.
  __device__ __forceinline__ void Add(Sums<N>& sums, Pair (&pairs)[kAtOnce]) const {
    const Problem& p = plan.p;
    WithLabelType(p, [&](auto zero) {
      using Label = decltype(zero);
#pragma unroll
      for (Pair& pair : pairs) {
        const Label in = LabelIf<Label>(pair.exists, plan.b.regions, pair.regions);
        const Label out = LabelIf<Label>(pair.exists, plan.b.out_regions, pair.out_regions);
        pair.exists &= (in == out) & !IsPad(p, in);
      }
    });
    bool any = false;
#pragma unroll
    for (const Pair& pair : pairs) any |= pair.exists;
    if (!any) return;
    const T* x = static_cast<const T*>(plan.b.x) + in_channel;
    // The channels of a group all read one value of x.
    const auto add = [&](auto count) {
      constexpr int kSources = count.value;
      Packed<T, kSources> sources[kAtOnce];
      Packed<T, N> cotangents[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Pair& pair = pairs[i];
        sources[i] =
            sources[i].LoadIf(pair.exists, Advance(x, pair.x, p.in_channels() * sizeof(T)));
        cotangents[i] = Call::Cotangents(plan, pair.dy, out_channel, pair.exists);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float first = sources[i][0];
#pragma unroll
        for (int c = 0; c < N; ++c)
          sums.values[c] = fmaf(c % kSources ? sources[i][c % kSources] : first, cotangents[i][c],
                                sums.values[c]);
      }
    };
    p.depthwise() ? add(std::integral_constant<int, N>()) : add(std::integral_constant<int, 1>());
  }

  // Over the set's output pixels [begin, end), or until all that are wanted are NaN. After each row
  // it pools its `Ends` with those of the run's other parts, in `shared_ends` if there is room.
  __device__ __forceinline__ Sums<N> Sum(int begin, int end, uint32_t wanted,
                                         unsigned* shared_ends) const {
    const Axis& across = plan.p.width;
    const int left = tap.x * across.dilation - across.pad;
    Sums<N> sums;
#pragma unroll 1
    for (uint32_t ends = 0; begin < end && sums.OpenAmong(wanted, ends);) {
      Pixel out = Pixel::Numbered(plan, begin), in;
      const Range row = {out.x, Min(across.out, out.x + end - begin)};
      const Range inside = row.Inside(left, across.stride, across.in);
      begin += row.end - row.begin;
      out.set = set, out.x = inside.begin;
      if (!tap.Joins<false>(plan.p, out, in)) continue;
      const Pair start = Pair::Of(plan.g, in, out, true);
      Sums<N> of_row;  // two levels of sums keep rounding errors small
#pragma unroll 1
      for (int next = 0; next < inside.end - inside.begin;) {
        Pair pairs[kAtOnce];
#pragma unroll
        for (Pair& pair : pairs) {
          const int moved = next * across.stride;
          pair = {next < inside.end - inside.begin, start.x + moved, start.regions + moved,
                  start.dy + next, start.out_regions + next};
          ++next;
        }
        Add(of_row, pairs);
      }
#pragma unroll
      for (int c = 0; c < N; ++c) sums.values[c] += of_row.values[c];
      const uint32_t own = sums.Ends();
      if (shared_ends && own & ~ends) atomicOr(shared_ends, own);
      ends = own | (shared_ends ? __ldcg(shared_ends) : 0);
    }
    return sums;
  }
};

template <typename Call>
__device__ __forceinline__ void ScreenRuns(const Plan& plan, Task task, Progress& progress) {
  // A warp gathers each side's witnesses, without the gaps.
  __shared__ Pixel witnesses[2][kWitnesses];
  __shared__ int counts[2];
  if (const int side = threadIdx.x / 32, lane = threadIdx.x % 32; side < 2) {
    const Side& grid = side ? plan.g.dst : plan.g.src;
    int count = 0;
#pragma unroll 1
    for (int i = lane; i < kWitnesses; i += 32) {
      const uint32_t hash = __ldcg(progress.findings[side].witnesses + i);
      const uint32_t found = __ballot_sync(kAllLanes, hash != 0);
      if (hash != 0) {
        witnesses[side][count + __popc(found & (1u << lane) - 1)] =
            Pixel::Numbered(plan, Unhashed(hash), grid.depth, grid.height, grid.width);
      }
      count += __popc(found);
    }
    if (lane == 0) counts[side] = count;
  }
  __syncthreads();
  const bool settles_infinities = InfinitiesAgree(progress);
#pragma unroll 1
  for (int number = task.thread(); number < plan.weight_runs(); number += task.threads()) {
    const Run<Call> run(plan, number);
    const uint32_t wanted = run.StoredNans();
    uint32_t open = wanted;
    Sums<Call::N> sums;
#pragma unroll 1
    for (int side = 1; side >= 0; --side) {
#pragma unroll 1
      for (int next = 0; next < counts[side] && open;) {
        Pair pairs[kAtOnce];
#pragma unroll
        for (Pair& pair : pairs) {
          Pixel in = witnesses[side][Min(next, counts[side] - 1)], out = in;
          const bool joins = side ? run.tap.template Joins<false>(plan.p, out, in)
                                  : run.tap.template Joins<true>(plan.p, in, out);
          pair = Pair::Of(plan.g, in, out, (next++ < counts[side]) & (in.set == run.set) & joins);
        }
        run.Add(sums, pairs);
        open = settles_infinities ? wanted & sums.Finite() : sums.Open(wanted);
      }
    }
    if (settles_infinities) run.Store(wanted & ~open, sums);
    // The order of the list varies, and no result depends on it.
    if (open) static_cast<int*>(plan.b.scratch)[atomicAdd(&progress.listed, 1)] = number;
  }
}

// The listed runs, and after them in the scratch memory their sums over each part of the batch.
template <typename Call>
struct List {
  static constexpr int N = Call::N;

  const Plan& plan;
  unsigned* ends;
  int size, parts;
  Sums<N>* partials = reinterpret_cast<Sums<N>*>(static_cast<char*>(plan.b.scratch) +
                                                 RoundUp(size * sizeof(int), 16));

  __device__ __forceinline__ List(const Plan& plan, Task task, Progress& progress)
      : plan(plan), ends(progress.ends), size(__ldcg(&progress.listed)) {
    const int64_t room =
        static_cast<char*>(plan.b.scratch) + plan.scratch_bytes - reinterpret_cast<char*>(partials);
    const int64_t most = min(room / int64_t{sizeof(Sums<N>)}, int64_t{task.threads()});
    parts = Max(Min(most / Max(size, 1), pixels() / kShortestPart), 1);
  }

  __device__ __forceinline__ int pixels() const { return plan.p.images * plan.p.out_pixels(); }
  __device__ __forceinline__ Run<Call> operator[](int i) const {
    return {plan, __ldcg(static_cast<const int*>(plan.b.scratch) + i)};
  }

  __device__ __forceinline__ void SumParts(Task task) const {
#pragma unroll 1
    for (int i = task.thread(); i < size * parts; i += task.threads()) {
      const Run<Call> run = (*this)[i % size];
      const int64_t part = i / size;
      const uint32_t wanted = run.StoredNans();
      const Sums<N> sums = run.Sum(part * pixels() / parts, (part + 1) * pixels() / parts, wanted,
                                   i % size < kSharingRuns ? ends + i % size : nullptr);
      if (parts > 1) {
        partials[i] = sums;
      } else {
        run.Store(wanted, sums);
      }
    }
  }

  __device__ __forceinline__ void JoinParts(Task task) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int i = task.thread() / 32; i < size && parts > 1; i += task.threads() / 32) {
      const Run<Call> run = (*this)[i];
      const uint32_t wanted = run.StoredNans();
      Sums<N> sums;
#pragma unroll 4
      for (int part = lane; part < parts; part += 32) {
#pragma unroll
        for (int c = 0; c < N; ++c) sums.values[c] += __ldcg(partials[part * size + i].values + c);
      }
      const float sum = sums.OfWarp();
      __syncwarp();
      if (TestBit(wanted, lane)) run.Store(lane, sum);
    }
  }
};

// Blocks take tasks in order, so one waits only for tasks that have begun. A barrier across the
// grid would need all blocks to be resident, and would make every call wait for any running
// collective.
template <typename Call>
__global__ void __launch_bounds__(kThreads, 1) WeightsKernel(const __grid_constant__ Plan plan) {
  const Report report(plan.b);
  if (!report.exists()) return;
  Progress& progress = report.progress();
  __shared__ int ticket;
#pragma unroll 1
  while (true) {
    if (threadIdx.x == 0) {
      ticket = atomicAdd(&progress.tasks_begun, 1);
      const unsigned earlier = ticket / gridDim.x * gridDim.x;
      while (ticket < kPhases * gridDim.x && atomicAdd(&progress.tasks_ended, 0) < earlier) {
        __nanosleep(200);
      }
      __threadfence();
    }
    __syncthreads();
    const int phase = ticket / gridDim.x;
    const Task task = {static_cast<int>(ticket % gridDim.x)};
    if (phase >= kPhases) break;
    if (phase == 0) FindWitnesses<Call>(plan, task, progress);
    if (phase == 1) ScreenRuns<Call>(plan, task, progress);
    if (phase == 2) List<Call>(plan, task, progress).SumParts(task);
    if (phase == 3) List<Call>(plan, task, progress).JoinParts(task);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(&progress.tasks_ended, 1);
  }
  report.Close();
}

}  // namespace

cudaError_t LaunchWeights(const Plan& plan, cudaStream_t stream) {
  return EnqueueRepair(plan, stream, [&](auto zero, auto run) {
    using T = decltype(zero);
    // Only the stem family goes through a pool, and its runs are the longest.
    return plan.p.pooled() && !plan.p.gives_dz
               ? WeightsKernel<Operands<T, run.value, run.value == 8>>
               : WeightsKernel<Operands<T, run.value, false>>;
  });
}

}  // namespace rrconv::repair
