// How channels are laid over the lanes of vectors.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rrconv::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The most taps that the kernels which walk one pixel's window can list.
constexpr int kMostListedTaps = 8192;

// Lanes hold consecutive destination channels, except in the last of these. This says where their
// factors come from.
enum class Feed {
  kLanewise,   // depthwise: each lane reads its own channel
  kShuffled,   // several groups a vector: each lane picks one of its group's channels from one load
  kBroadcast,  // one group a vector: all lanes read the same channel
  // For a group with far more sources than destinations, as in a network's last layer. Lanes hold
  // source channels, and each destination channel has a vector whose lanes are added up at the end.
  kFolded,
};

constexpr int MostVectors(Feed feed) {
  return feed == Feed::kLanewise ? 8 : feed == Feed::kFolded ? 4 : feed == Feed::kBroadcast ? 3 : 1;
}

// Consecutive destination channels whose sums a kernel holds in registers together.
struct Block {
  int channel, channels;
  int source;  // the first source channel that they read
  int vectors;
};

// Splits `groups` of `ins` source and `outs` destination channels into blocks.
struct Blocking {
  Feed feed = Feed::kLanewise;
  int lanes = 1, groups = 1, ins = 1, outs = 1;
  int vectors = 1, channels = 1;  // of a full block
  int per_group = 1;              // blocks, if broadcast or folded
  int steps = 1;                  // multiply-adds for each vector and tap
  int count = 1;

  Blocking() = default;

  // For a kernel that has one weight for each tap and output channel.
  Blocking(int lanes, int outputs) : lanes(lanes), groups(outputs) {
    const int64_t all = CeilDiv(groups, lanes);
    vectors = CeilDiv(all, CeilDiv(all, MostVectors(feed)));
    channels = vectors * lanes;
    count = CeilDiv(groups, channels);
  }

  Blocking(int lanes, int groups, int ins, int outs, int64_t taps)
      : lanes(lanes), groups(groups), ins(ins), outs(outs), steps(ins) {
    const int groups_a_vector = std::min(groups, lanes / std::max(ins, outs));
    if (groups_a_vector > 1) {
      feed = Feed::kShuffled;
      channels = groups_a_vector * outs;
      count = CeilDiv(groups, groups_a_vector);
    } else {
      // A folded multiply-add also loads its weights, and adding up the lanes costs about twelve.
      if (taps <= kMostListedTaps && outs * (2 * taps * CeilDiv(ins, lanes) + 12) <= taps * ins) {
        feed = Feed::kFolded;
        steps = CeilDiv(ins, lanes);
        channels = vectors = CeilDiv(outs, CeilDiv(outs, MostVectors(feed)));
      } else {
        feed = Feed::kBroadcast;
        const int all = CeilDiv(outs, lanes);
        vectors = all % 2 == 0 && all % 3 != 0 ? 2 : std::min(all, MostVectors(feed));
        channels = vectors * lanes;
      }
      per_group = CeilDiv(outs, channels);
      count = groups * per_group;
    }
  }

  Block operator[](int index) const {
    int first, end = groups * outs, source;
    if (feed == Feed::kLanewise) {
      source = first = index * channels;
    } else if (feed == Feed::kShuffled) {
      first = index * channels;
      source = first / outs * ins;
    } else {
      const int group = index / per_group;
      first = group * outs + (index - group * per_group) * channels;
      end = (group + 1) * outs;
      source = group * ins;
    }
    const int size = std::min(channels, end - first);
    if (feed == Feed::kFolded) return {first, size, source, size};
    return {first, size, source, size == channels ? vectors : (size + lanes - 1) / lanes};
  }
};

}  // namespace rrconv::cpu
