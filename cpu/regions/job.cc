#include "cpu/regions/job.h"

#include <stdexcept>

namespace rrconv::cpu {

namespace {

// A tile of a channels-first array has up to this many planes, and room for a power of two.
constexpr int kPlanes = 16;
// A chunk has at least this many positions for each region, whose tallies it must merge.
constexpr int kPositionsPerRegion = 64;

size_t Padded(int64_t bytes) { return CeilDiv(bytes, kLongestVector) * kLongestVector; }

}  // namespace

StatisticPlan::StatisticPlan(const Statistic& call) : Statistic(call) {
  strip = channels_first ? kPlanes : std::min(channels, kStatisticTile);
  while (strip / 2 >= channels) strip /= 2;
  strips = CeilDiv(channels, strip);
  padded_channels = Padded(channels * sizeof(double)) / sizeof(double);
  const size_t coefficient_bytes = sizeof(Coefficients<float>) * (type == ValueType::kF64 ? 2 : 1);
  sizes_offset = Padded(has_coefficients() * Entry(rows, 0, channels) * coefficient_bytes);
  const int64_t most = positions / (kPositionsPerRegion * int64_t{reduces() ? regions : 1});
  chunks = std::max<int64_t>(std::min(CeilDiv(kEnoughTasks, int64_t{rows} * strips), most), 1);
  for (;; --chunks) {
    const int64_t tables = reduces() * Entry(rows, 0, chunks);
    tallies_offset = sizes_offset + Padded(tables * strips * sizeof(int));
    const size_t used =
        tallies_offset + tables * padded_channels * TallySize(step) * sizeof(double);
    // With room to align the start, and for a vector to read past the end.
    needed_bytes = used ? used + 2 * kLongestVector : 0;
    if (needed_bytes <= scratch_bytes || chunks == 1) break;
  }
}

Job MakeJob(const Statistic& call, const InstructionSet& instructions) {
  const StatisticPlan p(call);
  if (p.order) throw std::invalid_argument("order is only for a GPU");
  if (p.needed_bytes > p.scratch_bytes) throw std::invalid_argument("scratch is too small");
  const StatisticKernels kernels = instructions.statistic_kernels(p);
  const auto over_regions = [&](auto kernel) {
    const int64_t entries = p.Entry(p.rows, 0, 1), tasks = std::min(entries, kEnoughTasks);
    return Stage{[=](int64_t task) { kernel(p, Share(entries, tasks, task)); }, tasks};
  };
  const int64_t tasks = int64_t{p.rows} * p.chunks * p.strips;
  const double vectors =
      1. * p.rows * p.positions * CeilDiv(4 * p.channels, instructions.vector_bytes);
  Job job = {{}, 0, int64_t(std::min<double>(1 + 8 * vectors / kWorkPerThread, tasks))};
  if (p.has_coefficients()) job.stages.push_back(over_regions(kernels.find_coefficients));
  job.stages.push_back({[=](int64_t task) { kernels.walk(p, task); }, tasks});
  if (p.reduces()) job.stages.push_back(over_regions(kernels.finish));
  return job;
}

}  // namespace rrconv::cpu
