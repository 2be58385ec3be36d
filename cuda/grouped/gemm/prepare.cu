// Prepares what all blocks of a forward pass or an input gradient share: the weights and the bias
// as the blocks read them, the coordinate tables and the label masks, all in one launch.
#include "cuda/common/dispatch.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/grouped/gemm/label_masks.cuh"
#include "cuda/grouped/gemm/pool.cuh"

namespace rrconv::gemm {
namespace {

// A thread writes `run` vectors that follow each other in one column and tap. `Bits` is an unsigned
// integer as wide as a value.
template <typename Bits>
__device__ __forceinline__ void PackWeights(const GatherArgs& args, FastDivisor stage_blocks,
                                            int run, int block) {
  constexpr int kValues = kVectorBytes / sizeof(Bits);
  const Problem& p = args.p;
  const GatherPlan& plan = args.plan;
  const GatherShape shape = plan.shape;
  const bool transposed = args.g.transposed;

  int stage = block;
  const int thread = stage_blocks.DivMod(stage) * kMaskThreads + threadIdx.x;
  int chunk_tap = thread / shape.columns() * run;
  const int vector = chunk_tap * shape.columns() + thread % shape.columns();
  if (vector * kVectorBytes >= plan.weight_bytes) return;
  int rest = stage;
  const int part = plan.parts.DivMod(rest), chunk = rest % plan.tiling.chunks;
  rest /= plan.tiling.chunks;
  const int number = plan.slices.DivMod(rest);
  const Slice slice(plan, shape, rest, number);
  const int column = shape.Channel(thread % shape.columns(), kValues),
            supergroup_columns = 8 * shape.fragments;
  const int supergroup = slice.run * shape.supergroups + column / supergroup_columns;
  const int first_src =
      (part * plan.src.per_supergroup + plan.src.per_supergroup.DivMod(chunk_tap)) * kValues;
  const int tap =
      Chunk(plan.tiling, chunk).KernelTap(p, plan.tiling, chunk_tap, slice.stride_phase);

  const int src_per_group = transposed ? p.out_per_group : p.in_per_group;
  const int dst_per_group = transposed ? p.in_per_group : p.out_per_group;
  const int dst_in_supergroup = slice.within * supergroup_columns + column % supergroup_columns;
  const int dst = supergroup * plan.merge.dst + dst_in_supergroup, group = dst / dst_per_group;
  const bool exists = tap >= 0 && dst_in_supergroup < plan.merge.dst && group < p.groups;
  int first = supergroup * plan.merge.src + first_src - group * src_per_group;
  const Bits* kernel = static_cast<const Bits*>(args.b.kernel) + slice.set * p.kernel_size() +
                       int64_t{tap} * p.in_per_group * p.out_channels();

  const int own = dst - group * dst_per_group;  // in the group
  // Transposed, the values of a vector are neighbours in the kernel too.
  kernel += transposed ? own * p.out_channels() + group * src_per_group : dst;
  const int step = transposed ? 1 : p.out_channels();
  const bool is_vector = transposed && src_per_group % kValues == 0;
  uint4* packed =
      reinterpret_cast<uint4*>(args.weights + int64_t{stage} * plan.weight_bytes) + vector;
#pragma unroll 1
  for (int left = run; left > 0; --left, first += kValues, packed += shape.columns()) {
    auto values = Packed<Bits, kValues>::LoadIf(
        is_vector && exists && InRange(first, src_per_group), kernel + first);
    uint32_t (&words)[4] = values.words;
#pragma unroll
    for (int i = 0; i < kValues && !is_vector; ++i) {
      const Bits* address = Advance(kernel, first + i, step * sizeof(Bits));
      const uint32_t bits = exists && InRange(first + i, src_per_group) ? __ldg(address) : 0;
      words[i * sizeof(Bits) / 4] |= bits << 8 * (i * sizeof(Bits) % 4);
    }
    if (sizeof(Bits) == 4 && p.tf32) {
      for (uint32_t& word : words) word = RoundToTf32(word);
    }
    *packed = {words[0], words[1], words[2], words[3]};
  }
}

template <typename T>
__device__ __forceinline__ void PackBias(const GatherArgs& args, int block) {
  const GatherShape shape = args.plan.shape;
  int set = block;
  const int number = args.plan.slices.DivMod(set);
  if (threadIdx.x >= shape.columns()) return;
  args.biases[int64_t{block} * shape.columns() + threadIdx.x] =
      Slice(args.plan, shape, set, number)
          .Read(args.p, args.b.bias, args.p.steps.bias, threadIdx.x, T(0.f));
}

// The wide family, whose columns are dealt, reads `chunk_taps`. The gemm family reads `k_offsets`.
RR_HOST_DEVICE int64_t ListedChunks(const GatherPlan& plan) {
  return plan.shape.dealt ? int64_t{plan.tiling.stride_phases} * plan.tiling.chunks : 0;
}
RR_HOST_DEVICE int ListedVectors(const GatherPlan& plan) {
  return plan.shape.dealt ? 0 : 2 * plan.steps;
}

__device__ __forceinline__ void WriteCoordTables(const GatherArgs& args, int i) {
  const GatherPlan& plan = args.plan;
  const Tiling& t = plan.tiling;
  if (i < t.slots()) args.slot_coords[i] = SlotCoord(t, i);
  if (i < kGatherRows) {
    RelativeCoord entry = Row(t, i).Coord(t);
    if (args.pools_sums) {
      entry.offset = Row(t, RowInPoolOrder(plan, args.p.pooling, i)).Coord(t).offset;
    }
    args.row_coords[i] = entry;
  }
  if (i < plan.pool_windows) args.pool_window_coords[i] = PoolWindowCoord(t, args.p.pooling, i);
  if (i < plan.arrival_counters()) args.arrivals[i] = 0;
  if (const int chunk = i / 32; chunk < ListedChunks(plan)) {
    const int tap = Chunk(t, chunk % t.chunks).KernelTap(args.p, t, i % 32, chunk / t.chunks);
    const uint32_t taps = __ballot_sync(kAllLanes, tap >= 0);
    if (i % 32 == 0) args.chunk_taps[chunk] = max(taps, 1);
  }
  if (i < ListedVectors(plan)) {
    int tap = i;
    const int vector = plan.src.per_supergroup.DivMod(tap);
    reinterpret_cast<KOffset*>(args.k_offsets)[i] =
        tap < t.chunk_taps
            ? KOffset{plan.weight_bytes + t.tap_offsets[tap] + vector * kVectorBytes, 1u << tap}
            : KOffset{};
  }
}

// The blocks and the scratch memory of each task.
struct Tasks {
  FastDivisor stage_blocks;
  int weight_run = 1;
  int64_t coord_blocks, bias_blocks, weight_blocks;
  size_t weights, biases, k_offsets, chunk_taps, slot_coords, row_coords, pool_window_coords, kept,
      partials, arrivals, size;

  Tasks(const Problem& p, const GatherPlan& plan) {
    const int64_t slices = (p.steps.kernel.per_set ? p.sets : 1) * int64_t{plan.slices};
    // Longer runs save arithmetic on indices, so long as this many threads are left.
    constexpr int kEnoughThreads = 50'000;
    while (plan.src.per_supergroup % (2 * weight_run) == 0 &&
           slices * plan.slice_weight_bytes() >= 2 * weight_run * kEnoughThreads * kVectorBytes) {
      weight_run *= 2;
    }
    stage_blocks = CeilDiv(plan.weight_bytes, weight_run * kMaskThreads * kVectorBytes);
    const int counters = plan.arrival_counters();
    const int64_t chunks = ListedChunks(plan);
    coord_blocks = CeilDiv(
        std::max<int64_t>({plan.tiling.slots(), kGatherRows, counters, 32 * chunks}), kMaskThreads);
    const bool packs_bias = p.has_bias && p.type != ValueType::kI8;
    bias_blocks = packs_bias ? (p.steps.bias.per_set ? p.sets : 1) * int64_t{plan.slices} : 0;
    weight_blocks = slices * plan.stages() * stage_blocks;
    Arena<size_t> arena;
    weights = arena.Take(slices * plan.slice_weight_bytes());
    biases = arena.Take(bias_blocks * plan.shape.columns() * sizeof(float));
    k_offsets = arena.Take(ListedVectors(plan) * kKOffsetBytes);
    chunk_taps = arena.Take(chunks * sizeof(uint32_t));
    slot_coords = arena.Take(plan.tiling.slots() * kCoordBytes);
    row_coords = arena.Take(kGatherRows * kCoordBytes);
    pool_window_coords = arena.Take(plan.pool_windows * kCoordBytes);
    kept = arena.Take(p.normalize == Normalize::kWeight ? KeptWeights::Bytes(p) : 0);
    partials = arena.Take(plan.partial_bytes());
    arrivals = arena.Take(counters * sizeof(int));
    size = arena.size;
  }
};

template <typename T>
__global__ void __launch_bounds__(kMaskThreads)
    PrepareKernel(const __grid_constant__ GatherArgs args, Tasks tasks,
                  const __grid_constant__ Comparison comparison) {
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  int block = blockIdx.x;
  if (block < tasks.coord_blocks) return WriteCoordTables(args, block * kMaskThreads + threadIdx.x);
  block -= tasks.coord_blocks;
  if (block < tasks.bias_blocks) return PackBias<T>(args, block);
  block -= tasks.bias_blocks;
  if (block < tasks.weight_blocks)
    return PackWeights<Bits>(args, tasks.stage_blocks, tasks.weight_run, block);
  CompareLabels(args.p, args.g, args.plan.tiling, comparison, block - tasks.weight_blocks);
}

}  // namespace

size_t ScratchBytes(const Problem& p, const GatherPlan& plan) {
  return Tasks(p, plan).size + LabelMaskBytes(p, plan.tiling);
}

cudaError_t PrepareGather(const Problem& p, const Buffers& b, const GatherPlan& plan,
                          cudaStream_t stream, GatherArgs& args) {
  args = {{p, b}, plan};
  args.src_set_bytes = args.g.src.first_value(1, 0) * plan.src.pixel_bytes;
  args.dst_set_bytes =
      p.images * (p.pooled() ? p.pooling.pixels() : args.g.dst.pixels()) * plan.dst.pixel_bytes;
  args.pools_sums = p.pooling.kind == Pool::kMax && p.pooling.taps() == 4 && !plan.pool_is_padded &&
                    !p.pooling.has_winners && !p.has_residual &&
                    (p.activation == Activation::kNone || p.activation == Activation::kRelu);
  const Tasks tasks(p, plan);
  char* bytes = static_cast<char*>(b.scratch);
  args.weights = bytes + tasks.weights;
  args.biases = reinterpret_cast<float*>(bytes + tasks.biases);
  args.k_offsets = bytes + tasks.k_offsets;
  args.chunk_taps = reinterpret_cast<uint32_t*>(bytes + tasks.chunk_taps);
  args.slot_coords = reinterpret_cast<RelativeCoord*>(bytes + tasks.slot_coords);
  args.row_coords = reinterpret_cast<RelativeCoord*>(bytes + tasks.row_coords);
  args.pool_window_coords = reinterpret_cast<RelativeCoord*>(bytes + tasks.pool_window_coords);
  args.partials = bytes + tasks.partials;
  args.arrivals = reinterpret_cast<int*>(bytes + tasks.arrivals);
  const Comparison comparison(p, plan.tiling, bytes + tasks.size);
  args.masks = comparison.masks;
  const auto launch = [&](auto zero) {
    return Enqueue(PrepareKernel<decltype(zero)>,
                   tasks.coord_blocks + tasks.bias_blocks + tasks.weight_blocks + comparison.blocks,
                   kMaskThreads, 0, stream, args, tasks, comparison);
  };
  RR_RETURN_IF_ERROR(p.type == ValueType::kI8 ? launch(int8_t{}) : WithTunedType(p.type, launch));
  if (p.normalize == Normalize::kWeight) {
    RR_RETURN_IF_ERROR(LaunchKeptWeights(p, b, bytes + tasks.kept, stream, args.kept));
    // Idle tiles divide nothing.
    if (p.has_pad_label && p.factors != Factors::kNone) {
      const size_t factors = p.batch() * p.out_pixels() * p.out_channels();
      RR_RETURN_IF_ERROR(cudaMemsetAsync(b.factors, 0, factors * sizeof(float), stream));
    }
  }
  return LaunchSort(p, plan.tiling, comparison, stream);
}

}  // namespace rrconv::gemm
