#pragma once

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <limits>
#include <string_view>

#include "base/arena.h"
#include "kernels/reduction.h"
#include "transport/topology.h"

namespace densecoll {

// The bytes of the header that every collective starts with.
inline constexpr size_t kHeaderBytes = 80;
// The most that one native collective may move in all, where counts are ints.
inline constexpr int64_t kLargestTransfer = int64_t{1} << 30;
inline constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();

// The part of a group's workspace that is set aside for point-to-point messages.
constexpr int64_t message_bytes_of(int64_t workspace_bytes) {
  return workspace_bytes / 8;
}
// The smallest lane that the algorithms can work with. With shared buffers, a lane holds only what
// its own rank packs.
constexpr int64_t least_lane_bytes(int64_t ranks, bool shared = false) {
  return (shared ? ranks + 1 : 3 * ranks) * kBufferAlignment;
}
// The size of each of two lanes that share `bytes`.
constexpr int64_t lane_bytes_within(int64_t bytes, int ranks) {
  return std::max(bytes / 2 / kBufferAlignment * kBufferAlignment, least_lane_bytes(ranks));
}

class ReductionSet {
 public:
  ReductionSet() = default;
  explicit ReductionSet(const auto& includes) {
    for (size_t i = 0; i < members_.size(); ++i) {
      members_[i] =
          includes(Reduction{static_cast<Scalar>(i / kOps), static_cast<ReduceOp>(i % kOps)});
    }
  }
  bool contains(Reduction reduction) const {
    return members_[static_cast<size_t>(reduction.scalar) * kOps +
                    static_cast<size_t>(reduction.op)];
  }

 private:
  static constexpr size_t kOps = static_cast<size_t>(ReduceOp::kPremulSum) + 1;
  std::bitset<(static_cast<size_t>(Scalar::kComplex128) + 1) * kOps> members_;
};

// What a library's own collectives are good for. A vendor's limits are stated here, as data.
struct NativeCapabilities {
  // The best size for a call that is staged, or 0 if there are no native collectives.
  int64_t chunk_bytes = 0;
  // The largest total size that the library moves in one call without allocating as much scratch.
  int64_t largest_all_gather = 0;
  int64_t largest_broadcast = 0;
  // The native collectives beat sends and receives at any size and layout, and take no scratch.
  bool always_best = false;
  bool has_all_to_all = false;
  // A call may write where it reads, and may do so on some ranks only.
  bool in_place = false;
  // A call can return before it is done, so that packing overlaps it.
  bool overlaps = true;
  // The reductions that are correct in any order of ranks: those to use by default, and those to
  // use under DENSECOLL_REDUCE=native.
  ReductionSet preferred{};
  ReductionSet on_request{};
  // For a library whose collectives cross each host's link once, as NCCL's rings do: the most pairs
  // of ranks that one link separates. A pairwise exchange crosses it for each of them.
  int64_t pairs_across_link = 0;
};

// How much data can travel with the headers.
struct InlineLimits {
  int64_t own_bytes = 0;  // From one rank.
  // What one rank gets from all others together. Only a network has this limit, and only there can
  // the data be reduced on the way.
  int64_t received_bytes = kAnySize;
};

// What a connection can do for collectives. select() steers by it, so all ranks have the same.
struct Capabilities {
  std::string_view name;
  int64_t lane_bytes = 0;   // What each lane can acquire: least_lane_bytes() or more.
  int64_t chunk_bytes = 0;  // The best size for a transfer.
  int64_t contiguous_chunk_bytes =
      chunk_bytes;  // The best size for staging, when no rank has to pack.
  // The range of block sizes, in bytes, that are worth sending from a tensor's own memory.
  int64_t least_zero_copy = 0;
  int64_t most_zero_copy = kAnySize;
  // Peers read a lane's buffers where they lie, so what is received takes no room.
  bool shared_buffers = false;
  // Transfers complete on the current stream, and the host never waits for them. The workspace is
  // allocated for each call, so a lane can acquire more than lane_bytes.
  bool on_stream = false;
  bool within_host = false;  // The messages go through MPI's shared memory.
  NativeCapabilities native{};
  InlineLimits inlined{};
  // These two are set if two-level algorithms can run, with Connection::local() within a host.
  const Topology* topology = nullptr;
  int64_t scratch_bytes = 0;
  // The most that one step can send, if it goes through shared memory.
  int64_t shared_bytes = 0;

  bool spans_hosts() const { return topology && topology->hosts() > 1; }
};

// A slot holds one chunk of a point-to-point message in flight. A rank has this many for sending,
// and as many for receiving.
inline constexpr int kSlots = 4;
// The most that precedes the data in a packet.
inline constexpr int64_t kPacketHeaderBytes = 128;

constexpr int64_t slot_bytes_within(int64_t bytes, int slots) {
  return std::max<int64_t>(bytes / slots / 128, 1) * 128;
}

// What a HostConnection can do for point-to-point messages. Both ends of a pair have the same.
struct MessageLimits {
  int64_t slot_bytes = 0;
  // The flow-control window: the bytes of unmatched eager messages that one peer must buffer.
  int64_t window_bytes = 0;
  int64_t inline_bytes = 0;   // The most data in a packet, and so the eager limit.
  bool shared_slots = false;  // A receiver reads the sender's slot where it lies.
  bool polled = false;        // Arrivals do not wake the futex, so waits must poll.

  // For a connection whose slots are in private memory.
  static MessageLimits within(int64_t workspace_bytes, int size, bool polled) {
    const int64_t bytes = message_bytes_of(workspace_bytes);
    const int64_t window = std::clamp<int64_t>(bytes / 4 / size, 4 << 10, 256 << 10);
    return {.slot_bytes = slot_bytes_within(bytes * 3 / 4, 2 * kSlots),
            .window_bytes = window,
            .inline_bytes = window / 4,
            .polled = polled};
  }
};

}  // namespace densecoll
