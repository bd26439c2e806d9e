#pragma once

#include <memory_resource>
#include <optional>
#include <span>
#include <vector>

#include "base/traffic.h"
#include "transport/connection.h"

namespace densecoll {

class Subgroup;

// Carries one chunk of a collective at a time: acquire(), send() and receive(), wait(), read what
// has arrived, release(). A subgroup has two lanes, so one chunk is packed or unpacked while
// another travels. Peers are numbered as in the subgroup.
class Lane {
 public:
  Lane(Subgroup& subgroup, Channel channel, std::pmr::memory_resource* lists)
      : subgroup_(subgroup),
        channel_(channel),
        acquired_(lists),
        transfers_(lists),
        received_(lists) {}

  int index() const { return channel_; }
  // Returns staging memory, which is valid until release(). Once sent, it must not be written.
  std::byte* acquire(int64_t bytes);

  // These three add to the next step, which is either transfers or one native call.
  void send(int peer, const std::byte* data, int64_t bytes);
  // With a null `into`, the data lands in the lane, or stays in the sender's shared buffer.
  void receive(int peer, std::byte* into, int64_t bytes);
  void call(NativeCall call);

  // Starts the step without waiting for it. wait() calls this if the algorithm has not.
  void launch();
  void wait();
  // Where the peer's last data is, between wait() and release().
  const std::byte* received(int peer) const {
    return received_.empty() ? nullptr : received_[peer];
  }
  void release();

 private:
  bool is_staging(const std::byte* data) const;
  void count_transfer(const std::byte* data, int64_t bytes) const;

  Subgroup& subgroup_;
  const Channel channel_;
  std::pmr::vector<std::span<std::byte>> acquired_;  // Adjacent buffers are merged.
  std::pmr::vector<Transfer> transfers_;
  std::optional<NativeCall> call_;
  std::pmr::vector<const std::byte*> received_;
  bool launched_ = false;
};

// The ranks of one connection and their lanes, for the length of one collective. A two-level
// algorithm has a second subgroup for its host. One thread at a time may use it.
class Subgroup {
 public:
  Subgroup(Connection& connection, Traffic& traffic)
      : connection(connection),
        traffic(traffic),
        rank(connection.rank()),
        size(connection.size()) {}
  Subgroup(const Subgroup&) = delete;
  Subgroup& operator=(const Subgroup&) = delete;

  Lane& lane(int index) { return lanes_[index]; }

  Connection& connection;
  Traffic& traffic;
  const int rank;
  const int size;
  std::span<const std::byte> scratch;  // Transfers from or to it count as staged.
  std::function<void()> before_step;   // May be null. If it throws, the step is not started.

 private:
  // Holds the lanes' lists, so that a small group's collective does not call malloc for them.
  std::byte list_memory_[2048];
  std::pmr::monotonic_buffer_resource lists_{list_memory_, sizeof list_memory_};
  Lane lanes_[2] = {{*this, 0, &lists_}, {*this, 1, &lists_}};
};

}  // namespace densecoll
