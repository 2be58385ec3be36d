#include "cpu/job.h"

#include "cpu/pixel/halo.h"

namespace rrconv::cpu {
namespace {

constexpr int kVectorBytes[] = {16, 32, 64};
constexpr size_t kCacheLine = 64;
// A partial sum costs a pass over the weights, which this many pixels make up for.
constexpr int64_t kPixelsPerSplit = 256;
constexpr int64_t kPartialSumBytes = 24 << 20;
constexpr int kSmallTileValues = 1 << 14;
// The pixel method's copies to and from planes take as long as this many taps.
constexpr double kCopyingCost = 16;

// Whether dy times its factors is kept in float32, since it could overflow float16.
bool WidensCotangent(const Problem& p) {
  return p.type == ValueType::kF16 && p.direction == Direction::kBackward && p.given_factors();
}

class Planner {
 public:
  Planner(const Problem& problem, const Buffers& buffers, Method method, int vector_bytes,
          const Kernels& kernels)
      : p_(problem), b_(buffers), method_(method), vector_bytes_(vector_bytes), kernels_(kernels) {}

  Job Plan() {
    job_.scratch_bytes = kCacheLine;  // room to align the first allocation
    if (!p_.sums_over_batch()) {
      const bool transposed = p_.direction == Direction::kInputGrad;
      Pass pass = MakePass(transposed);
      pass.result = transposed ? b_.dx : b_.y;
      method_ == Method::kMaximum ? AddMaximum(pass) : AddGather(pass);
      return std::move(job_);
    }
    if (p_.activation != Activation::kNone) ApplySlopes();
    // The pixel method scales dy as it copies it.
    if (p_.given_factors() && method_ != Method::kPixel) ApplyFactors();
    if (b_.dx != nullptr) AddInputGrad();
    if (b_.dkernel != nullptr || b_.dbias != nullptr) AddKernelGrad();
    return std::move(job_);
  }

 private:
  void* Allocate(size_t bytes) {
    const uintptr_t end = reinterpret_cast<uintptr_t>(b_.scratch) + job_.scratch_bytes;
    job_.scratch_bytes += CeilDiv(bytes, kCacheLine) * kCacheLine;
    return reinterpret_cast<void*>(end / kCacheLine * kCacheLine);
  }

  Pass MakePass(bool transposed) const {
    Pass pass;
    pass.problem = p_;
    pass.buffers = b_;
    pass.transposed = transposed;
    pass.blocking = BlockingOf(p_, method_, transposed, vector_bytes_);
    pass.tiles = CeilDiv(pass.pixels(), kTilePixels);
    pass.rows = p_.taps();
    if (method_ == Method::kPixel) {
      const Point shape = PhaseShape(pass);
      pass.tile = ChooseTile(pass);
      pass.tiles = 1;
      for (int i = 0; i < 3; ++i) pass.tiles *= CeilDiv(shape[i], pass.tile[i]);
      pass.ranges = std::min(CeilDiv(kEnoughTasks, p_.sets), CeilDiv(p_.images * pass.tiles, 8));
    }
    return pass;
  }

  static int64_t PackedVectors(const Pass& pass) {
    return pass.packed_offset(pass.problem.sets, 0, 0);
  }

  static int Ranges(const Pass& pass, int64_t tasks) {
    return std::min<int64_t>(CeilDiv(kEnoughTasks, tasks), pass.blocking.count);
  }

  double Products(const Pass& pass) const {
    if (method_ == Method::kPixel) {
      const double values = 1. * p_.batch() * pass.pixels() * p_.out_channels();
      return values * (p_.taps() + kCopyingCost) / pass.blocking.lanes;
    }
    return 1. * PackedVectors(pass) / pass.splits * pass.problem.images * pass.pixels();
  }

  void Add(Kernel kernel, const Pass& pass, int64_t tasks, double work) {
    const double threads = std::min<double>(1 + work / kWorkPerThread, tasks);
    job_.useful_threads = std::max<int64_t>(job_.useful_threads, threads);
    job_.stages.push_back({[kernel, pass](int64_t task) { kernel(pass, task); }, tasks});
  }

  void AddMaximum(const Pass& pass) {
    Add(kernels_.maximum, pass, p_.batch() * pass.tiles, Products(pass));
  }

  void AddGather(Pass pass) {
    const int64_t tiles = p_.batch() * pass.tiles;
    pass.packed = Allocate(PackedVectors(pass) * vector_bytes_);
    Add(kernels_.pack_weights, pass, int64_t{p_.sets} * pass.blocking.count,
        4. * PackedVectors(pass));
    if (method_ == Method::kPixel) {
      return Add(kernels_.pixel, pass, int64_t{p_.sets} * pass.ranges, Products(pass));
    }
    pass.ranges = Ranges(pass, 2 * tiles);  // each range lists the taps again
    const Kernel grouped = pass.blocking.feed == Feed::kFolded ? kernels_.folded : kernels_.grouped;
    Add(method_ == Method::kDepthwise ? kernels_.depthwise : grouped, pass, tiles * pass.ranges,
        Products(pass));
  }

  // Returns scratch memory that later stages read in the place of dy.
  void* ReplaceCotangent() {
    const size_t size = WidensCotangent(p_) ? sizeof(float) : SizeOf(p_.type);
    void* cotangent = Allocate(p_.batch() * p_.out_pixels() * p_.out_channels() * size);
    b_.dy = cotangent;
    p_.steps.dy = p_.dense_steps();
    return cotangent;
  }

  void ApplySlopes() {
    Pass pass = MakePass(/*transposed=*/false);
    pass.slopes = true;
    pass.result = ReplaceCotangent();
    AddGather(pass);
  }

  void ApplyFactors() {
    Pass pass = MakePass(/*transposed=*/false);
    pass.result = ReplaceCotangent();
    Add(kernels_.scale_cotangents, pass, p_.batch() * pass.tiles, Products(pass) / p_.taps());
  }

  void AddInputGrad() {
    Pass pass = MakePass(/*transposed=*/true);
    pass.problem.has_bias = false;
    pass.problem.activation = Activation::kNone;
    pass.result = b_.dx;
    AddGather(pass);
  }

  void AddKernelGrad() {
    Pass pass = MakePass(/*transposed=*/false);
    if (method_ == Method::kDepthwise && p_.taps() <= kSmallWindow) {
      // All channels of a tile should stay in the cache until its last block has read them.
      pass.tile_pixels = std::clamp<int64_t>(kSmallTileValues / p_.groups, 16, kTilePixels);
      pass.tiles = CeilDiv(pass.pixels(), pass.tile_pixels);
    }
    const int64_t taps = b_.dkernel != nullptr ? p_.taps() : 0;
    pass.rows = taps + (b_.dbias != nullptr);
    const bool by_pixel = method_ == Method::kPixel;
    pass.batches = by_pixel ? 1 : std::max<int64_t>(CeilDiv(taps, kBatchTaps), 1);
    const int64_t tasks = int64_t{p_.sets} * pass.batches;
    // Folded sums count at their larger, unfolded size, for which exported programs have room.
    const int64_t vectors = pass.blocking.feed == Feed::kFolded
                                ? p_.sets * pass.rows * pass.source_channels()
                                : PackedVectors(pass);
    const int64_t splits =
        std::min({CeilDiv(kEnoughTasks, tasks), p_.images * pass.pixels() / kPixelsPerSplit,
                  kPartialSumBytes / (vectors * vector_bytes_)});
    pass.splits = std::max<int64_t>(splits, 1);
    if (by_pixel) pass.splits = pass.ranges = std::min(pass.splits, pass.ranges);
    pass.packed = Allocate(PackedVectors(pass) * vector_bytes_);
    if (by_pixel) {
      Add(kernels_.pixel_partial_sums, pass, tasks * pass.splits, Products(pass));
    } else {
      pass.ranges = Ranges(pass, 2 * tasks * pass.splits);
      Add(kernels_.partial_sums, pass, tasks * pass.splits * pass.ranges, Products(pass));
    }
    Add(kernels_.reduce, pass, int64_t{p_.sets} * pass.blocking.count, 4. * PackedVectors(pass));
  }

  Problem p_;
  Buffers b_;
  const Method method_;
  const int vector_bytes_;
  const Kernels kernels_;
  Job job_;
};

}  // namespace

Blocking BlockingOf(const Problem& p, Method method, bool transposed, int vector_bytes) {
  const int lanes = vector_bytes / std::max(SizeOf(p.type), sizeof(float));
  if (method != Method::kGrouped) return {lanes, p.out_channels()};
  const int ins = p.in_per_group, outs = p.out_per_group;
  return {lanes, p.groups, transposed ? outs : ins, transposed ? ins : outs, p.taps()};
}

Job MakeJob(const Problem& problem, const Buffers& buffers, Method method,
            const InstructionSet& instructions) {
  return Planner(problem, buffers, method, instructions.vector_bytes,
                 instructions.kernels(problem.type, WidensCotangent(problem)))
      .Plan();
}

size_t ScratchBytes(const Problem& problem, Method method) {
  // A problem does not say which results a backward pass has, and they affect how sums are split.
  char wanted;
  const auto result = [&](bool is_wanted) { return is_wanted ? &wanted : nullptr; };
  const bool backward = problem.direction == Direction::kBackward;
  size_t most = 0;
  for (const int vector_bytes : kVectorBytes) {
    for (const auto& [dkernel, dbias] : {std::pair(true, true), {true, false}, {false, true}}) {
      Buffers buffers;
      buffers.dx = result(backward || problem.direction == Direction::kInputGrad);
      buffers.dkernel = result(dkernel && problem.sums_over_batch());
      buffers.dbias = result(dbias && backward && problem.has_bias);
      most =
          std::max(most, Planner(problem, buffers, method, vector_bytes, {}).Plan().scratch_bytes);
    }
  }
  return most;
}

}  // namespace rrconv::cpu
