#include "cpu/mixer/job.h"

#include <stdexcept>

namespace rrconv::cpu {
namespace {

// Narrower strips read each token in smaller pieces, and wider ones keep too much in the cache.
constexpr int kNarrowestStrip = 256, kWidestStrip = 2048;
// A whole number of groups on every instruction set.
constexpr int kStripStep = 64;
// A run starts by loading the weights and the inputs before it, which this many tokens for each tap
// make up for.
constexpr int kTokensPerTap = 16;
// Strips are narrowed to give a job this many tasks.
constexpr int kFewestTasks = 4;

// About `wanted` strips, if their width allows. None cuts a head, or a run of `piece` channels.
std::vector<MixerTask> Strips(const Mixer& m, int wanted, int piece = 1) {
  const int64_t count = std::clamp<int64_t>(wanted, CeilDiv(m.channels, kWidestStrip),
                                            CeilDiv(m.channels, kNarrowestStrip));
  const int usual = CeilDiv(m.channels, count * kStripStep) * kStripStep;
  std::vector<MixerTask> strips;
  for (int i = 0; i < m.part_count; ++i) {
    const Part& part = m.parts[i];
    const int unit = std::max(part.head, piece), width = CeilDiv(usual, unit) * unit;
    for (int done = 0; done < part.channels; done += width)
      strips.push_back({i, part.first + done, std::min(width, part.channels - done)});
  }
  return strips;
}

// For a job that goes through this many rows of the channels.
int64_t UsefulThreads(const Mixer& m, double rows, int64_t tasks, const InstructionSet& set) {
  const double work = rows * m.channels * sizeof(float) / set.vector_bytes;
  return std::min<double>(1 + work / kWorkPerThread, tasks);
}

size_t RunBytes(const Mixer& m) {
  return std::max<size_t>(SizeOf(m.type), sizeof(float)) * (m.window + 1) * m.channels;
}

int Runs(const PackedMixer& m) {
  const int64_t wanted = CeilDiv(kEnoughTasks, CeilDiv(m.channels, kWidestStrip));
  return std::clamp<int64_t>(m.tokens / kTokensPerTap / m.window, 1, wanted);
}

}  // namespace

Job MakeJob(const Update& update, const InstructionSet& instructions) {
  // Strips are its only tasks.
  const auto strips = Strips(update, std::max(kFewestTasks, update.channels / 1024));
  const auto kernel = instructions.kernels(update.type, /*widens_cotangent=*/false).update;
  const double rows =
      1. * update.tokens * (update.window + 8) + 4. * update.requests * update.history;
  const Stage stage = {[=](int64_t task) { kernel(update, strips[task]); }, int64_t(strips.size())};
  return {{stage}, 0, UsefulThreads(update, rows, stage.tasks, instructions)};
}

Job MakeJob(const PackedMixer& m, const InstructionSet& instructions) {
  const Kernels kernels = instructions.kernels(m.type, /*widens_cotangent=*/false);
  const int runs =
      m.is_backward() ? std::min<size_t>(Runs(m), m.scratch_bytes / RunBytes(m)) : Runs(m);
  if (runs == 0) throw std::invalid_argument("scratch is too small");
  const auto strips = Strips(m, CeilDiv(kFewestTasks, runs), m.pieces ? m.channels / m.pieces : 1);
  const int64_t positions = int64_t{m.rows} * m.dilation * m.longest_strand();
  const auto kernel = m.is_backward() ? kernels.mix_backward : kernels.mix_forward;
  // Tasks that start together have different runs, or they would wait for the same page faults.
  const auto mix = [=](int64_t index) {
    MixerTask task = strips[index / runs];
    task.run = index % runs;
    task.begin = positions * task.run / runs;
    task.end = positions * (task.run + 1) / runs;
    kernel(m, task);
  };
  const int64_t tasks = runs * strips.size();
  const double rows = (m.is_backward() ? 2. : 1.) * m.tokens * (m.window + 8);
  Job job = {{{mix, tasks}}, 0, UsefulThreads(m, rows, tasks, instructions)};
  if (m.is_backward()) {
    const auto add_up = [=, add = kernels.add_up_runs](int64_t i) { add(m, strips[i], runs); };
    job.stages.push_back({add_up, int64_t(strips.size())});
  }
  return job;
}

size_t ScratchBytes(const PackedMixer& m) { return Runs(m) * RunBytes(m); }

}  // namespace rrconv::cpu
