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
  return {m.dilation, CeilDiv(m.longest_strand(), rounded), static_cast<int>(rounded), Slices(m)};
}

size_t SplitBytes(int channels) { return sizeof(float) * (kTaps + 1) * channels; }

const char* CommonLimits(const Mixer& m, std::initializer_list<const void*> more_pointers) {
  if (m.type == ValueType::kF64) return "has no float64 kernels";
  if (m.window > kTaps) return "takes at most 4 taps";
  uintptr_t bits = m.token_heads ? m.channels / m.token_heads * SizeOf(m.type) : 0;
  for (const Part& part : m.parts) {
    if (part.head * SizeOf(m.type) > kThreads * kVectorBytes)
      return "takes heads of up to 512 bytes";
    bits |= uintptr_t(part.data) | (part.channels | part.head) * SizeOf(m.type);
  }
  for (const Columns& array : {m.x, m.in_gate, m.out_gate, m.skip}) {
    if (array.width > 1 << 24) return "takes at most 2^24 channels";
    bits |= uintptr_t(array.data) | array.width * SizeOf(m.type);
  }
  for (const void* pointer : more_pointers) bits |= uintptr_t(pointer);
  bits |= uintptr_t(m.kernel) | uintptr_t(m.bias);
  return bits % kVectorBytes
             ? "needs channels, widths, slices and heads in aligned runs of 16 bytes"
             : nullptr;
}

cudaError_t ForwardInRings(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream) {
  // Each run loads three tokens of the one before. Runs are shortened to fill a wave.
  const int blocks = ForwardBlocksPerSm(OptionsOf(m));
  const int wave = gpu.multiprocessors * gpu.Occupancy(blocks, RingLayout(m, false).bytes);
  const int64_t filling = CeilDiv(int64_t{m.tokens} * Slices(m).count, wave);
  // With taps for each token, a run takes longer to start.
  const int longest = kLongestForwardRun * (m.token_kernel ? 2 : 1);
  return LaunchForward(m, CutRows(m, std::clamp<int64_t>(filling, kGroup, longest)), stream);
}

// Slices with heads take longer than the others, and slow them down on the same multiprocessor.
// Where a call has both, each kind gets about a wave of its own.
int BackwardWaves(const Mixer& m) {
  const auto is_plain = [](const Part& part) { return part.channels > 0 && part.head == 0; };
  return m.has_heads() && std::any_of(std::begin(m.parts), std::end(m.parts), is_plain) ? 2 : 1;
}

// The blocks of a backward pass fill their waves, as far as their partial sums have room.
int64_t MostSplits(const PackedMixer& m, int wave, int slices) {
  return std::clamp<int64_t>(wave / slices, 1, m.scratch_bytes / SplitBytes(m.channels));
}

cudaError_t BackwardInRings(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream,
                            int& splits) {
  const int wave =
      gpu.multiprocessors * gpu.Occupancy(kBackwardBlocksPerSm, RingLayout(m, true).bytes);
  const int64_t most = MostSplits(m, BackwardWaves(m) * wave, Slices(m).count),
                strands = m.rows * m.dilation;
  const Cut cut = CutIntoRuns(CeilDiv(m.longest_strand(), kGroup), INT_MAX, most, /*set_up=*/4,
                              [&](int64_t runs) { return CeilDiv(strands * runs, most); });
  const Runs runs = CutRows(m, cut.length * kGroup);
  splits = std::min(most, strands * runs.per_strand);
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
  if (m.is_backward() && m.scratch_bytes < SplitBytes(m.channels))
    return "needs more scratch memory";
  if (m.pieces) {
    const int bytes = m.channels / m.pieces * SizeOf(m.type);
    if (bytes % kVectorBytes || kThreads * kVectorBytes % bytes)
      return "needs pieces of 16 to 512 bytes, in a power of two";
  }
  return CommonLimits(
      m, {m.past, m.dx.data, m.din_gate.data, m.dout_gate.data, m.dskip.data, m.dpast, m.scratch});
}

const char* Limits(const Update& u) {
  return u.pool_type == ValueType::kF64 ? "has no float64 kernels" : CommonLimits(u, {u.pool});
}

size_t ScratchBytes(const PackedMixer& m) {
  int64_t splits = 1;
  for (const Gpu& gpu : KnownGpus()) {
    splits = std::max<int64_t>(
        splits, BackwardWaves(m) * gpu.multiprocessors * kBackwardBlocksPerSm / Slices(m).count);
  }
  return SplitBytes(m.channels) * std::min(splits, m.rows * CeilDiv(m.length, kShortestRun));
}

RingLayout::RingLayout(const Mixer& m, bool is_backward) {
  const int groups = is_backward ? kBackwardGroups : kForwardGroups;
  const int array_bytes = bytes = groups * kGroup * kThreads * kVectorBytes;
  const auto take = [&] { return (bytes += array_bytes) - array_bytes; };
  // What is x itself is not loaded again.
  const auto place = [&](const Columns& array) { return !array.data || array == m.x ? 0 : take(); };
  in_gate = place(m.in_gate);
  out_gate = place(m.out_gate);
  skip = !is_backward || m.has_heads() ? place(m.skip) : 0;
  dy = is_backward ? take() : 0;
}

Slices::Slices(const Mixer& m) : token_head(m.token_heads ? m.channels / m.token_heads : 1) {
  const int lane_channels = kVectorBytes / SizeOf(m.type);
  int64_t total = 0;
  for (int i = 0; i < Mixer::kMostParts; ++i) {
    const int head_lanes = std::max(m.parts[i].head / lane_channels, 1);
    parts[i] = {static_cast<int>(total), kThreads / head_lanes * head_lanes, head_lanes};
    total += CeilDiv(m.parts[i].channels, parts[i].lanes * lane_channels);
  }
  count = total;
}

cudaError_t LaunchPacked(const PackedMixer& m, const Gpu& gpu, cudaStream_t stream) {
  const bool is_direct = int64_t{m.tokens} * m.channels <= kMostDirectValues && !m.has_options();
  if (!m.is_backward())
    return is_direct ? LaunchDirectForward(m, stream) : ForwardInRings(m, gpu, stream);
  int splits;
  RR_RETURN_IF_ERROR((is_direct ? BackwardInRounds : BackwardInRings)(m, gpu, stream, splits));
  const ValueType type = m.wide_parameters ? ValueType::kF32 : m.type;
  return ReducePartials({type, m.scratch, 1, splits, int64_t{m.window} * m.channels, m.channels},
                        m.dkernel, m.dbias, stream);
}

}  // namespace rrconv::mixer
