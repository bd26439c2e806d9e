#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "base/futex.h"
#include "transport/capabilities.h"
#include "transport/control_channel.h"
#include "transport/header_exchange.h"

namespace densecoll::shm {

// Only ever raised, and only by the rank that owns it. It publishes all that the rank wrote, and
// says that the rank has finished all that it read, before raising it.
using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

// Fields that different ranks write, or that are polled at different times, lie this far apart.
// Processors fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

struct alignas(kApart) GroupState {
  std::atomic<uint64_t> notices;  // Of all ranks. It is raised after RankState::notice_count.
};

// What one rank shows the others.
struct RankState {
  struct alignas(kApart) {
    Counter posted;   // Steps whose descriptors are ready.
    Counter offered;  // The last step in which it sent from a tensor's own memory.
    Counter taken;    // The last step in which some rank did so, once this one has tried to read.
    Counter refused;  // The last step in which the kernel did not let it read.
  } lanes[2];

  alignas(kApart) Futex progress;  // Ranks sleep on it while they wait for this one's counters.
  Counter completed;               // The last collective that it has completed, and may die after.
  alignas(kApart) Futex packets;   // This rank's own progress engine sleeps on it.

  alignas(kApart) Counter notice_count;
  struct {
    uint64_t bytes;
    std::byte data[Notice::kMostBytes];
  } notices[Notice::kMostPerRank];

  // Written before the first header: a word of its private memory, for peers to try reading.
  uint64_t probe_address;
  uint64_t probe_value;
  // The rank's own process id, once it has claimed the segment. It only tells threads from
  // processes.
  std::atomic<int32_t> process;
};

// A header ends its cache line, so that inline data starts on the next.
struct alignas(kApart) HeaderSlot {
  Counter number;
  alignas(16) std::byte unused[kApart - kHeaderBytes - 16];
  std::byte header[kHeaderBytes];
};
static_assert(sizeof(HeaderSlot) == kApart &&
              offsetof(HeaderSlot, header) + kHeaderBytes == kApart);

// Where the data of one send is.
struct Descriptor {
  uint64_t place;  // An offset in the sender's buffer, or an address in the sender's process.
  uint64_t bytes : 63;
  uint64_t in_buffer : 1;
};

// Divides a segment among the ranks. Nothing in it is read from the segment, so no peer can move
// a boundary. The functions that take a rank return offsets.
//
//   GroupState | RankState of each rank | area of each rank | ring counters | rings | slots |
//   bundles
//
// An area is for collectives. It has two header slots, and two descriptor lists and two buffers for
// each lane, which are used in turn. A rank that has heard from all others in turn n + 1 knows that
// they are done with turn n, so it reuses that memory in turn n + 2 with no acknowledgement.
//
// Packets go through a ring for each ordered pair, so a peer that reads none holds up only its own.
//
// A rank's area, the rings that it writes and its slots each start on a page. Only that rank
// commits them, so the kernel puts them on its NUMA node.
class SegmentLayout {
 public:
  // In a cluster, `group_size` is more than the host's ranks, and they share a HeaderExchange.
  SegmentLayout(int ranks, int64_t workspace, int group_size = 0)
      : ranks_(ranks), workspace_(workspace) {
    if (ranks > 1 && group_size > ranks)
      bundles_ = HeaderExchange::shared_bytes(workspace, group_size, ranks);
    const int64_t messages = message_bytes_of(workspace);
    const int64_t share = (workspace - messages - state(ranks)) / ranks;
    inline_ = std::clamp<int64_t>(rounded_down(share / 16), kApart, kMostInline);
    buffer_ = std::max(rounded_down((share - metadata_bytes()) / 4),
                       rounded_up(least_lane_bytes(ranks, /*shared=*/true)));
    ring_ = std::clamp<int64_t>(slot_bytes_within(messages / 4 / ranks, ranks), 1 << 10, 64 << 10);
    const int64_t padding = std::min((3 * ranks + 2) * page_, messages / 4);
    slot_ = slot_bytes_within((messages * 3 / 4 - all_counters_bytes() - padding) / ranks, kSlots);
  }

  int64_t bytes() const { return bundles() + bundles_; }
  int64_t workspace_bytes() const { return workspace_; }
  int64_t inline_bytes() const { return inline_; }
  int64_t buffer_bytes() const { return buffer_; }
  int64_t ring_bytes() const { return ring_; }
  int64_t slot_bytes() const { return slot_; }
  // The headers and descriptors at the start of an area.
  int64_t metadata_bytes() const { return 2 * header_bytes() + 4 * descriptors_bytes(); }
  int64_t all_counters_bytes() const { return 2 * ranks_ * counters_bytes(); }

  int64_t state(int rank) const { return sizeof(GroupState) + rank * sizeof(RankState); }
  int64_t area(int rank) const {
    return paged(state(ranks_)) + rank * paged(metadata_bytes() + 4 * buffer_);
  }
  int64_t header(int rank, uint64_t turn) const { return area(rank) + turn % 2 * header_bytes(); }
  int64_t descriptors(int rank, int lane, uint64_t step) const {
    return area(rank) + 2 * header_bytes() + (2 * lane + step % 2) * descriptors_bytes();
  }
  int64_t buffer(int rank, int lane, uint64_t turn) const {
    return area(rank) + metadata_bytes() + (2 * lane + turn % 2) * buffer_;
  }
  // The bytes that each peer has written for a rank, and has read of that rank's.
  int64_t written_for(int rank) const { return area(ranks_) + 2 * rank * counters_bytes(); }
  int64_t read_from(int rank) const { return written_for(rank) + counters_bytes(); }
  int64_t ring(int sender, int receiver) const {
    return paged(written_for(ranks_)) + sender * paged(ranks_ * ring_) + receiver * ring_;
  }
  int64_t slot(int rank, int index) const {
    return ring(ranks_, 0) + rank * paged(kSlots * slot_) + index * slot_;
  }

  int64_t bundles() const { return slot(ranks_, 0); }

 private:
  // Beyond this, a second exchange costs less than every rank reducing everything.
  static constexpr int64_t kMostInline = 8 << 10;

  static int64_t rounded_down(int64_t bytes) { return bytes / int64_t{kApart} * int64_t{kApart}; }
  static int64_t rounded_up(int64_t bytes) { return rounded_down(bytes + kApart - 1); }
  int64_t paged(int64_t bytes) const { return (bytes + page_ - 1) & -page_; }
  int64_t header_bytes() const { return sizeof(HeaderSlot) + inline_; }
  int64_t descriptors_bytes() const { return rounded_up(ranks_ * sizeof(Descriptor)); }
  int64_t counters_bytes() const { return rounded_up(ranks_ * sizeof(Counter)); }

  int64_t page_ = sysconf(_SC_PAGESIZE);
  int ranks_;
  int64_t workspace_;
  int64_t inline_ = 0;
  int64_t buffer_ = 0;
  int64_t ring_ = 0;
  int64_t slot_ = 0;
  int64_t bundles_ = 0;
};

}  // namespace densecoll::shm
