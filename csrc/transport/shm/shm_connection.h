#pragma once

#include "kernels/kernels.h"
#include "transport/host_connection.h"
#include "transport/shm/packet_rings.h"

namespace densecoll::shm {

// Whether ranks read large blocks straight from each other's tensors, by process_vm_readv.
enum class Reads : uint8_t { kNotPermitted, kNever, kSlower, kIfFaster, kAlways };

// A connection through a segment that all ranks of the group have mapped. A send only says where
// the data is: in this rank's buffer, which any number of receivers use where it lies, or in a
// tensor, which a receiver has the kernel copy. If the kernel ever refuses, the data still arrives,
// and later collectives use buffers.
class ShmConnection final : public HostConnection {
 public:
  // The segment must be new, and have the layout's size. `rank` is this one's place among
  // `group_ranks`, which map the segment. Does not wait for the peers.
  ShmConnection(std::shared_ptr<const Segment> segment, const SegmentLayout& layout, int rank,
                const std::vector<int>& group_ranks);
  ~ShmConnection() override { leave_all(); }

  // Before connect() has allowed any reads. The capabilities refer to the topology, of one host.
  static Capabilities capabilities_for(const Topology& topology, const SegmentLayout& layout);

  // All ranks call this before any other function. The most cautious rank decides, and kIfFaster
  // becomes kSlower unless reading measures faster than staging with the kernels.
  Reads connect(Reads wanted, const Kernels& kernels, Timeout timeout);

  // The memory for a cluster's HeaderExchange.
  std::byte* bundles() const { return peers_.at<std::byte>(peers_.layout.bundles()); }

  void exchange_headers(int64_t, const InlineReducer* = nullptr) override;
  std::byte* acquire(Channel channel, int64_t bytes) override;
  void start(Channel channel, std::span<Transfer> transfers) override;
  void wait(Channel lane, std::span<Transfer> transfers) override;
  void release(Channel lane) override;
  bool test(Channel) override { return true; }
  bool can_read(int peer, int64_t bytes) const override;
  bool read(int peer, uint64_t address, std::span<std::byte> into) override;

 private:
  struct LaneState {
    Arena arena;
    uint64_t turn = 0;   // Releases so far that followed a step.
    uint64_t steps = 0;  // Starts so far.
    uint64_t steps_at_release = 0;
    int64_t committed[2] = {};
  };

  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data) override {
    return rings_.post(peer, kind, data);
  }
  bool fetch(Packet& packet) override { return rings_.fetch(packet); }
  void announce(const Notice& notice) noexcept override { rings_.announce(notice); }
  Failure loss_of(int peer) override {
    return peers_.has_died(peer) ? Failure(was_killed(peers_.group_ranks[peer])) : std::nullopt;
  }

  HeaderSlot& header_slot(int rank, uint64_t number) const;
  std::byte* buffer_of(int rank, Channel lane) const;
  void begin_turn(Channel lane);
  Descriptor descriptor(Channel lane, int sender, int receiver) const;  // In the lane's last step.
  void collect(Channel lane, Transfer& transfer);
  void resend(Channel lane, std::span<const Transfer> transfers);

  // Raises a counter of this rank's, and wakes those who wait for it.
  void publish(Counter& counter, uint64_t value) const;
  // Waits until a counter of the peer's has reached the value. Returns false if that is overdue.
  // Beside MPI, no fault ends the wait during its `grace`.
  bool has_reached(int peer, const Counter& counter, uint64_t value, Timeout grace = {}) {
    return counter.load(std::memory_order_acquire) >= value ||
           await_slowly(peer, counter, value, grace);
  }
  void await(int peer, const Counter& counter, uint64_t value);
  bool await_slowly(int peer, const Counter& counter, uint64_t value, Timeout grace);
  // Whether this is a cluster's over MPI, which moves the rank's transfers only while it is polled.
  bool is_beside_mpi() const {
    return static_cast<HostConnection*>(whole_)->message_limits().polled;
  }
  void check_notices();
  [[noreturn]] void throw_death_of(int peer);

  const Topology topology_;
  HostMemory scratch_;
  Peers peers_;
  PacketRings rings_{peers_};
  LaneState lanes_[2];
  uint64_t exchanges_ = 0;  // Of headers, so far.
  bool reads_messages_ = false;
  bool has_slots_ = false;  // Their pages are committed.
};

}  // namespace densecoll::shm
