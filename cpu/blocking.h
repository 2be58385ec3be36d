// How channels are laid over the lanes of vectors.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rrconv::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Lanes always hold consecutive destination channels. This says where their factors come from.
enum class Feed {
  kLanewise,   // depthwise: each lane reads its own channel
  kShuffled,   // several groups a vector: each lane picks one of its group's channels from one load
  kBroadcast,  // one group a vector: all lanes read the same channel
};

constexpr int MostVectors(Feed feed) {
  return feed == Feed::kLanewise ? 8 : feed == Feed::kBroadcast ? 3 : 1;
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
  int per_group = 1;              // blocks, if broadcast
  int count = 1;

  Blocking() = default;
  Blocking(bool lanewise, int lanes, int groups, int ins, int outs)
      : lanes(lanes), groups(groups), ins(ins), outs(outs) {
    const int groups_a_vector = std::min(groups, lanes / std::max(ins, outs));
    if (lanewise) {
      const int64_t all = CeilDiv(groups, lanes);
      vectors = CeilDiv(all, CeilDiv(all, MostVectors(feed)));
      channels = vectors * lanes;
      count = CeilDiv(groups, channels);
    } else if (groups_a_vector > 1) {
      feed = Feed::kShuffled;
      channels = groups_a_vector * outs;
      count = CeilDiv(groups, groups_a_vector);
    } else {
      feed = Feed::kBroadcast;
      const int all = CeilDiv(outs, lanes);
      vectors = all % 2 == 0 && all % 3 != 0 ? 2 : std::min(all, MostVectors(feed));
      channels = vectors * lanes;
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
    return {first, size, source, size == channels ? vectors : (size + lanes - 1) / lanes};
  }
};

}  // namespace rrconv::cpu
