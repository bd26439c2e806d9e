#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/reduction.h"
#include "transport/task.h"

namespace densecoll {

// Borrowed buffers start on a cache line, and take up a whole number of them.
inline constexpr int64_t kBufferAlignment = 64;
// The most that one native collective may move, in all.
inline constexpr int64_t kLargestTransfer = int64_t{1} << 30;
// Bytes of the record that every collective starts with.
inline constexpr size_t kRecordBytes = 80;

// Whether a native collective should return before it is done, so that packing can overlap it.
// MPI does not match one kind with the other, so all ranks must choose alike.
enum class Overlapped : bool { kNo, kYes };

// Carries one chunk at a time: borrow and start, wait(), read what arrived, release(). A transport
// has two, so that one chunk is packed or unpacked while another travels. All ranks make the same
// native calls, and matching sends and receives, in the same order.
class Lane {
 public:
  virtual ~Lane() = default;

  // Lends staging memory until release(). Once sent, it must not be written again.
  virtual std::byte* borrow(int64_t bytes) = 0;

  virtual void send(int peer, const std::byte* data, int64_t bytes) = 0;
  // With a null `into`, the transport lends the buffer, which counts as borrowed.
  virtual void receive(int peer, std::byte* into, int64_t bytes) = 0;
  // Where the last message from the peer is, between wait() and release().
  virtual const std::byte* received(int peer) const = 0;

  // `mine` is null on all ranks or on none. Null means that it is already in its place in `all`.
  virtual void all_gather(const std::byte* mine, std::byte* all, int64_t bytes_each,
                          Overlapped overlapped) = 0;
  virtual void broadcast(std::byte* data, int64_t bytes, int root, Overlapped overlapped) = 0;
  // These two take only what Transport::reduces() accepts.
  virtual void reduce_scatter(const std::byte* all, std::byte* mine, int64_t count_each,
                              Reduction reduction, Overlapped overlapped) = 0;
  virtual void all_reduce(std::byte* data, int64_t count, Reduction reduction,
                          Overlapped overlapped) = 0;

  // Kernels called after this see all that was started before it. A host transport blocks here;
  // one that works on a stream need only order that stream.
  virtual void wait() = 0;
  virtual void release() = 0;
};

// Moves packed chunks between the ranks of one group. One thread at a time may use it.
// Destroying it does not wait for the peers, and gives an error to those that carry on.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Whether a thread of ours may use it, beside the program's own. The same on all ranks.
  virtual bool threaded() const = 0;

  // Where this rank writes its next greeting: a record, and after it the data of a collective
  // that is small enough to travel with the agreement. The same size on all ranks.
  virtual std::span<std::byte> greeting() = 0;
  // Exchanges greetings, and throws if the task times out or is cancelled first. The task governs
  // the transfers that follow, and must outlive them.
  virtual void agree(const Task& task) = 0;
  virtual const std::byte* greeting_from(int rank) const = 0;

  virtual Lane& lane(int index) = 0;
  // What each lane can lend: the same on all ranks, and at least 3 * size() aligned buffers.
  virtual int64_t lane_bytes() const = 0;
  // The most bytes, in all, that one native all_gather moves without scratch of that size.
  virtual int64_t largest_all_gather() const = 0;
  // Whether the native reduction is right for this type and operator, given any order of ranks.
  virtual bool reduces(Reduction reduction) const = 0;

  // Tells the peers that the group has failed, and why. Does not wait for them.
  virtual void abandon(const std::string& reason) noexcept = 0;
};

}  // namespace densecoll
