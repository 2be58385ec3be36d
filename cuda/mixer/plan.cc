// Decides what the mixer's kernels take, and cuts rows into runs.
#include "cuda/common/reduce.h"
#include "cuda/common/waves.h"
#include "cuda/mixer/mixer.h"

namespace rrconv::mixer {
namespace {

constexpr int kShortestRun = kGroup;
// On Hopper the direct kernels take down to 0.55 of the rings' time below this, and up to 1.25 far
// above.
constexpr int kMostDirectValues = 6 << 20;

Runs CutRows(const PackedMixer& m, int64_t length) {
  const int64_t rounded = RoundUp(std::max<int64_t>(length, 1), kGroup);
  return {Slices(m.channels, m.type), CeilDiv(m.length, rounded), static_cast<int>(rounded)};
}

size_t SplitBytes(int channels) { return sizeof(float) * (kTaps + 1) * channels; }

const char* CommonLimits(const Mixer& m, std::initializer_list<const void*> more_pointers) {
  if (m.type == ValueType::kF64) return "has no float64 kernels";
  if (m.window > kTaps) return "takes at most 4 taps";
  uintptr_t bits = m.channels * SizeOf(m.type);
  for (const Columns& array : {m.x, m.in_gate, m.out_gate, m.skip}) {
    if (array.width > 1 << 24) return "takes at most 2^24 channels";
    bits |= uintptr_t(array.data) | array.width * SizeOf(m.type);
  }
  for (const void* pointer : more_pointers) bits |= uintptr_t(pointer);
  bits |= uintptr_t(m.kernel) | uintptr_t(m.bias) | uintptr_t(m.y);
  return bits % kVectorBytes ? "needs channels, widths and slices in aligned runs of 16 bytes"
                             : nullptr;
}

cudaError_t ForwardInRings(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream) {
  // Each run loads three tokens of the one before. Runs are shortened to fill a wave.
  const int wave = gpu.multiprocessors *
                   gpu.Occupancy(kForwardBlocksPerSm, RingLayout(m, m.skip, kForwardGroups).bytes);
  const int64_t filling = CeilDiv(int64_t{m.tokens} * Slices(m.channels, m.type), wave);
  return LaunchForward(m, CutRows(m, std::clamp<int64_t>(filling, kGroup, kLongestForwardRun)),
                       stream);
}

// The blocks of a backward pass make one wave, as far as their partial sums have room.
int64_t MostSplits(const PackedMixer& m, int wave, int slices) {
  return std::clamp<int64_t>(wave / slices, 1, m.scratch_bytes / SplitBytes(m.channels));
}

cudaError_t BackwardInRings(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream,
                            int& splits) {
  const RingLayout ring(m, {const_cast<void*>(m.dy), m.channels}, kBackwardGroups);
  const int wave = gpu.multiprocessors * gpu.Occupancy(kBackwardBlocksPerSm, ring.bytes);
  const int64_t most = MostSplits(m, wave, Slices(m.channels, m.type));
  const Cut cut = CutIntoRuns(CeilDiv(m.length, kGroup), INT_MAX, most, /*set_up=*/4,
                              [&](int64_t runs) { return CeilDiv(m.rows * runs, most); });
  const Runs runs = CutRows(m, cut.length * kGroup);
  splits = std::min(most, int64_t{m.rows} * runs.per_row);
  return LaunchBackward(m, runs, splits, stream);
}

cudaError_t BackwardInRounds(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream,
                             int& splits) {
  Rounds rounds = {CeilDiv(m.channels, 32 * kDirectChannels), CeilDiv(m.length, kGroup)};
  const int64_t groups = m.rows * rounds.per_row;
  const int64_t most = MostSplits(m, gpu.multiprocessors * kDirectBlocksPerSm, rounds.slices);
  rounds.count = CeilDiv(CeilDiv(groups, most) + 1, kDirectWarps);
  splits = CeilDiv(groups, rounds.groups());
  return LaunchDirectBackward(m, rounds, splits, stream);
}

}  // namespace

const char* Limits(const PackedMixer& m) {
  if (m.dy != nullptr && m.scratch_bytes < SplitBytes(m.channels))
    return "needs more scratch memory";
  return CommonLimits(m, {m.past, m.dy, m.dx.data, m.din_gate.data, m.dout_gate.data, m.dskip.data,
                          m.dpast, m.scratch});
}

const char* Limits(const Update& u) {
  return u.pool_type == ValueType::kF64 ? "has no float64 kernels" : CommonLimits(u, {u.pool});
}

size_t ScratchBytes(const PackedMixer& m) {
  int64_t splits = 1;
  for (const Gpu& gpu : KnownGpus()) {
    splits = std::max<int64_t>(
        splits, gpu.multiprocessors * kBackwardBlocksPerSm / Slices(m.channels, m.type));
  }
  return SplitBytes(m.channels) * std::min(splits, m.rows * CeilDiv(m.length, kShortestRun));
}

RingLayout::RingLayout(const Mixer& m, const Columns& last_array, int groups) {
  const int array_bytes = groups * kGroup * kThreads * kVectorBytes;
  bytes = array_bytes;
  // What is x itself is not loaded again.
  const auto place = [&](const Columns& array) {
    return array.data == nullptr || array == m.x ? 0 : (bytes += array_bytes) - array_bytes;
  };
  in_gate = place(m.in_gate);
  out_gate = place(m.out_gate);
  last = place(last_array);
}

cudaError_t LaunchPacked(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream) {
  const bool is_direct = int64_t{m.tokens} * m.channels <= kMostDirectValues;
  if (m.dy == nullptr)
    return is_direct ? LaunchDirectForward(m, stream) : ForwardInRings(m, gpu, stream);
  int splits;
  RR_RETURN_IF_ERROR((is_direct ? BackwardInRounds : BackwardInRings)(m, gpu, stream, splits));
  const ValueType type = m.wide_parameters ? ValueType::kF32 : m.type;
  return ReducePartials({type, m.scratch, 1, splits, int64_t{m.window} * m.channels, m.channels},
                        m.dkernel, m.dbias, stream);
}

}  // namespace rrconv::mixer
