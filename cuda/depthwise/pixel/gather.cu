// The pixel family's forward pass and input gradient.
#include "cuda/depthwise/pixel/window.cuh"

namespace rrconv::pixel {
namespace {

// The epilogue's view of one channel of a run. Results go to shared memory, where the channels
// meet.
template <typename T, typename L>
struct RunOutputs : BasicOutputs {
  using Vector = typename ElementOutput<T>::Vector;

  const Plan& plan;
  const PixelTile& tile;
  const Run<L>& run;
  int channel;

  template <typename F>
  __device__ __forceinline__ void ReadBias(const Operand& bias, F f) const {
    const Accumulator<T> value = Read(bias, bias.steps(tile.set, tile.image));
#pragma unroll
    for (int i = 0; i < kRun; ++i) f(i, 0, value);
  }
  template <typename F>
  __device__ __forceinline__ void ReadResidual(const Operand& residual, F f) const {
    const int64_t first = residual.steps(tile.set, tile.image) * plan.p.out_pixels() + run.first;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (Live(i)) f(i, 0, Read(residual, first + i * run.step));
    }
  }
  __device__ __forceinline__ bool AllLive() const { return run.live == run.inside; }
  __device__ __forceinline__ bool Live(int i) const { return run.live >> i & 1; }
  __device__ __forceinline__ void Store(int i, const Vector& vector) const {
    const int place = RunRow() * plan.result_pitch + (RunColumn() + i) * plan.channels + channel;
    Shared<T>(plan.results_offset)[place] = vector.value;
  }

  __device__ __forceinline__ Accumulator<T> Read(const Operand& operand, int64_t row) const {
    return static_cast<const T*>(operand.data)[row * plan.channels + channel];
  }
};

template <typename T>
__device__ __forceinline__ void LoadWeights(const Plan& plan, const Pass& pass, int set,
                                            int channel) {
  using A = Accumulator<T>;
  const Problem& p = plan.p;
  const T* kernel = static_cast<const T*>(plan.b.kernel) + p.steps.kernel(set, 0) * p.kernel_size();
  constexpr int kSide = 16;
#pragma unroll 1
  for (int row = threadIdx.x / kSide; row < pass.rows.count; row += kThreads / kSide) {
#pragma unroll 1
    for (int column = threadIdx.x % kSide; column < pass.columns.count; column += kSide) {
      Shared<A>(plan.weights_offset)[row * plan.weight_pitch + column] =
          A(__ldg(kernel + pass.Weight(p, row, column, channel)));
    }
  }
}

template <bool kCompares, typename A, typename L>
__device__ __forceinline__ void AddProducts(const Plan& plan, const Pass& pass, const Run<L>& run,
                                            A (&sums)[kRun][1]) {
  ForEachChunk<A, kCompares, L>(plan, pass, [&](const auto& chunk, int first, int taps) {
    A weights[kChunk];
#pragma unroll
    for (int k = 0; k < kChunk; ++k) {
      if (k == taps) break;
      if (k % kQuad == 0) ReadQuad(Shared<A>(plan.weights_offset) + first + k, weights + k);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (chunk.Counts(run, i, k)) sums[i][0] = fma(chunk.values[i + k], weights[k], sums[i][0]);
      }
    }
  });
}

// A warp copies its own results, with neighbouring lanes on neighbouring elements.
template <typename T>
__device__ __forceinline__ void StoreResults(const Plan& plan, const PixelTile& tile) {
  const Side& dst = plan.g.dst;
  const int channels = plan.channels;
  const int64_t plane = (int64_t{tile.set} * plan.images + tile.image) * dst.depth + tile.z;
  T* results = static_cast<T*>(plan.g.result) + plane * dst.height * dst.width * channels;
  const unsigned row_step = tile.grid.IndexStep(dst);
#pragma unroll 1
  for (int i = WarpColumn() * channels + threadIdx.x % 32;
       i < (WarpColumn() + kWarpWidth) * channels; i += 32) {
    int column = i;
    T* first = results + plan.channels.DivMod(column);
    const unsigned top = tile.grid.Index(dst, WarpRow(), column);
    const auto store = [&](int r) {
      *Advance(first, top + r * row_step, channels * sizeof(T)) =
          Shared<T>(plan.results_offset)[(WarpRow() + r) * plan.result_pitch + i];
    };
    if (tile.grid.Inside(dst, WarpRow() + kWarpHeight - 1, column)) {
#pragma unroll
      for (int r = 0; r < kWarpHeight; ++r) store(r);
    } else {
#pragma unroll 1
      for (int r = 0; tile.grid.Inside(dst, WarpRow() + r, column); ++r) store(r);
    }
  }
}

template <typename T, typename L>
__global__ void __launch_bounds__(kThreads, BlocksPerSm(sizeof(T), sizeof(L)))
    GatherKernel(const __grid_constant__ Plan plan) {
  const PixelTile tile = PixelTile::At(plan, blockIdx.x);
  Run<L> run(plan, tile);
  bool compares = false;
#pragma unroll 1
  for (int channel = 0; channel < plan.channels; ++channel) {
    Accumulator<T> sums[kRun][1] = {};
#pragma unroll 1
    for (int index = 0; index < plan.passes; ++index) {
      const Pass pass = Pass::At(plan, tile, index);
      if (pass.empty()) continue;
      const bool has_labels = channel > 0 && plan.passes == 1;
      if (channel > 0 || index > 0) __syncthreads();  // the last halo is used up
      const bool may_differ = LoadHalo<T>(plan, tile, pass, run, channel, has_labels);
      LoadWeights<T>(plan, pass, tile.set, channel);
      AwaitCopies();
      __syncthreads();
      run.FindLive(plan.p);
      if (!__any_sync(kAllLanes, run.live)) continue;
      if (!has_labels) compares = may_differ && !SeesOneLabel(plan, pass, run);
      if (compares) {
        AddProducts<true>(plan, pass, run, sums);
      } else {
        AddProducts<false>(plan, pass, run, sums);
      }
    }
    run.FindLive(plan.p);
    const Epilogue epilogue = plan.g.transposed ? Epilogue{} : Epilogue::Of(plan.p, plan.b);
    Finish(epilogue, RunOutputs<T, L>{{}, plan, tile, run, channel}, sums);
  }
  __syncwarp();
  StoreResults<T>(plan, tile);
}

}  // namespace

cudaError_t LaunchGather(const Plan& plan, cudaStream_t stream) {
  return EnqueueTiles(
      plan, int64_t{plan.p.sets} * plan.tiles_per_set, stream,
      [](auto value, auto label) { return GatherKernel<decltype(value), decltype(label)>; });
}

}  // namespace rrconv::pixel
