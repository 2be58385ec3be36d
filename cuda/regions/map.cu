// The steps that write an array of positions. A thread keeps what it needs of a region in
// registers, and reads that again where its positions' label changes.
#include "cuda/regions/channels.cuh"

namespace rrconv::regions {
namespace {

template <typename Channels>
struct Broadcast {
  using A = typename Channels::A;
  static constexpr int N = Channels::kCount, kBatch = 4;
  struct Inputs {};

  A values[N];

  __device__ void Enter(const Plan& p, const Channels& channels, int region) {
    channels.ForEachPlace(region,
                          [&](int i, Place at) { values[i] = OfChannel<A>(p, p.values, at); });
  }
  static __device__ void Load(const Plan&, const Channels&, int, Inputs&) {}
  static __device__ void Expect(const Plan&, const Channels&, int) {}
  __device__ void Write(const Plan& p, const Channels& channels, int position, Inputs) const {
    channels.Store(values, p.y, position);
  }
};

// Writes y, or in a backward pass dx and any gradient of the residual.
template <typename Channels, bool kResidual, Step kStep>
struct Normalize : Norm<Channels, kResidual, kStep> {
  static constexpr int N = Channels::kCount;

  __device__ void Write(const Plan& p, const Channels& channels, int position,
                        const typename Normalize::Inputs& in) const {
    float d[N], z[N];
    this->template Evaluate<1>(p, &in, d, z);
    if constexpr (kStep == Step::kInputGrad) {
      if (p.dresidual) channels.Store(z, p.dresidual, position);
      RR_UNROLL
      for (int i = 0; i < N; ++i) {
        const Coefficients<float>& c = this->of[i];
        z[i] = fmaf(z[i], c.gain, fmaf(d[i], c.slope, c.intercept));
      }
    }
    channels.Store(z, p.y, position);
  }
};

template <typename Channels, typename Writer, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks) Map(const __grid_constant__ Plan p) {
  constexpr int kBatch = Writer::kBatch;
  // From the end, which is likeliest to be in the L2 cache.
  int row = gridDim.x - 1 - blockIdx.x, first = threadIdx.x;
  const int slice = p.slice_blocks.DivMod(row), chunk = p.chunks.DivMod(row);
  const Channels channels(p, row, slice, p.lanes.DivMod(first));
  if (!channels.Has(0)) return;
  const int together = blockDim.x / p.lanes, end = Min((chunk + 1) * p.chunk, p.positions);
  first += chunk * p.chunk;

  // Labels are read a batch ahead, so that a position in no region can read a cached one instead.
  int labels[kBatch], next[kBatch];
  const auto read_labels = [&](int position) {
    RR_UNROLL
    for (int b = 0; b < kBatch; ++b, position += together) {
      next[b] = position < end ? __ldg(p.labels + int64_t{row} * p.positions + position) : -1;
    }
  };
  read_labels(first);
  Writer writer;
  for (int region = -1; first < end; first += kBatch * together) {
    typename Writer::Inputs inputs[kBatch];
    RR_UNROLL
    for (int b = 0; b < kBatch; ++b) {
      labels[b] = next[b];
      const int position = p.IsRegion(labels[b]) ? first + b * together : chunk * p.chunk;
      Writer::Load(p, channels, position, inputs[b]);
    }
    read_labels(first + kBatch * together);
    if (p.IsRegion(labels[kBatch - 1]) && first + (2 * kBatch - 1) * together < end) {
      RR_UNROLL
      for (int b = 0; b < kBatch; ++b) Writer::Expect(p, channels, first + (kBatch + b) * together);
    }
    RR_UNROLL
    for (int b = 0; b < kBatch; ++b) {
      const int position = first + b * together;
      if (p.IsRegion(labels[b])) {
        if (labels[b] != region) writer.Enter(p, channels, region = labels[b]);
        writer.Write(p, channels, position, inputs[b]);
      } else if (position < end) {
        channels.Store({}, p.y, position);
        if (p.dresidual) channels.Store({}, p.dresidual, position);
      }
    }
  }
}

template <Step kStep, bool kResidual = false>
cudaError_t Launch(const Plan& p, cudaStream_t stream) {
  return WithChannels<kStep>(p, [&](auto* channels) {
    using C = std::decay_t<decltype(*channels)>;
    using Writer =
        std::conditional_t<IsOfNorm(kStep), Normalize<C, kResidual, kStep>, Broadcast<C>>;
    // Scalars take more registers.
    constexpr int kBlocks = BlocksAtOnce(kStep) - (kStep == Step::kNormalize && !C::kIsVector);
    return Enqueue(Map<C, Writer, kBlocks>, p.blocks(), kThreads / p.lanes * p.lanes, 0, stream, p);
  });
}

}  // namespace

cudaError_t LaunchMap(const Plan& p, cudaStream_t stream) {
  if (p.step == Step::kBroadcast) return Launch<Step::kBroadcast>(p, stream);
  return WithResidual(p, [&](auto residual) {
    if (p.step == Step::kNormalize) return Launch<Step::kNormalize, residual.value>(p, stream);
    return Launch<Step::kInputGrad, residual.value>(p, stream);
  });
}

}  // namespace rrconv::regions
