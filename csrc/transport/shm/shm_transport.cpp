#include "transport/shm/shm_transport.h"

#include <cstdlib>
#include <limits>

namespace densecoll::shm {
namespace {

// A chunk is still in the cache when the peer comes for it.
const int64_t kChunkBytes = getenv("XC") ? atol(getenv("XC")) << 10 : 256 << 10;
// Below this, the system call and the acknowledgement cost more than the copy that they save.
const int64_t kLeastRead = getenv("XR") ? atol(getenv("XR")) << 10 : 64 << 10;

}  // namespace

ShmTransport::ShmTransport(std::shared_ptr<const Segment> segment, const FloorPlan& plan, int rank,
                           int size)
    : Transport({.rank = rank,
                 .size = size,
                 .lane_bytes = plan.slot_bytes(),
                 .chunk_bytes = kChunkBytes,
                 .shared_lanes = true,
                 .least_uncopied = std::numeric_limits<int64_t>::max()}),
      member_(std::move(segment), plan, rank, size),
      lanes_{{member_, 0, *traffic()}, {member_, 1, *traffic()}} {}

bool ShmTransport::connect(bool want_reads, Timeout timeout) {
  synchronize(timeout);
  greeting()[0] = std::byte{member_.meet_peers(want_reads)};
  synchronize(timeout);
  for (int rank = 0; rank < size(); ++rank) {
    if (*greeting_from(rank) == std::byte{0}) return false;
  }
  profile_.least_uncopied = kLeastRead;
  return true;
}

Greeting& ShmTransport::greeting_of(int rank, uint64_t number) const {
  return *member_.at<Greeting>(member_.plan().greeting(rank, number));
}

std::span<std::byte> ShmTransport::greeting() {
  const int64_t header = member_.plan().greeting(rank(), member_.number() + 1);
  return {member_.at<std::byte>(header + offsetof(Greeting, record)),
          kRecordBytes + member_.plan().carried_bytes()};
}

void ShmTransport::agree(const Task& task) {
  const uint64_t number = member_.begin(task);
  member_.publish(greeting_of(rank(), number).number, number);
  for (int peer = 0; peer < size(); ++peer) {
    member_.await(peer, greeting_of(peer, number).number, number);
  }
  member_.check_group();  // A rank that comes late finds the greeting of one that has given up.
}

const std::byte* ShmTransport::greeting_from(int rank) const {
  const int64_t header = member_.plan().greeting(rank, member_.number());
  return member_.at<std::byte>(header + offsetof(Greeting, record));
}

}  // namespace densecoll::shm
