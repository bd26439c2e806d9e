#pragma once

#include <atomic>

#include "base/futex.h"
#include "base/traffic.h"
#include "transport/connection.h"
#include "transport/control_channel.h"
#include "transport/header_exchange.h"

namespace densecoll {

// A connection whose transfers complete on the host. Besides collectives, it carries packets and
// the chunks of point-to-point messages. One thread at a time may use the slots, while another runs
// a collective.
class HostConnection : public Connection {
 public:
  // In a cluster these are the network's, and limits_for() has those of a peer on this host.
  const MessageLimits& message_limits() const { return limits_; }
  const MessageLimits& limits_for(int peer) const {
    const bool is_local = local_ && capabilities_.topology->share_host(rank(), peer);
    return is_local ? static_cast<HostConnection*>(local_)->limits_ : limits_;
  }
  // Null unless the connection is a cluster's.
  std::shared_ptr<const LinkTraffic> sent_to_other_hosts() const { return sent_to_other_hosts_; }
  // Whether background threads may use the connection. False for MPI without MPI_THREAD_MULTIPLE.
  bool is_threaded() const { return threaded_; }
  // Any thread may use these two. The futex is woken when a packet arrives or a slot's transfer
  // ends, unless MessageLimits::polled.
  ControlChannel& control() { return static_cast<HostConnection*>(whole_)->control_; }
  Futex& futex() const { return *futex_.load(); }

  // Records that this rank has completed the collective that it began last.
  void finish() { completed_->store(begun(), std::memory_order_release); }
  // A barrier for set-up: a collective that only exchanges headers.
  void synchronize(Timeout timeout);
  // Over the header channel, once set_exchange() has been called.
  void exchange_headers(int64_t inline_bytes, const InlineReducer* reducer = nullptr) override;
  bool send_header_ahead() override;

  // Starts the threads that messages could need, or throws ThreadShortage. Must be called before a
  // message is posted.
  virtual void start_threads() {}
  // Returns whether a slot's transfer has completed, and never blocks. Slots use this in place of
  // wait(). A send is started only once its receive has been. With shared slots the receive comes
  // second, and is started on the sender's channel.
  virtual bool test(Channel slot) = 0;
  // Whether a message of this size is worth copying from the peer's own memory with read().
  virtual bool can_read(int /*peer*/, int64_t /*bytes*/) const { return false; }
  // Returns false if the kernel refuses. Throws if the peer has died or given up, since its memory
  // may then hold anything.
  virtual bool read(int /*peer*/, uint64_t /*address*/, std::span<std::byte>) { return false; }
  // For a transport that would lose a packet if this process ended at once: the number of packets
  // that it has been given, and how many of those have been delivered.
  uint64_t packets_posted() const { return carrier_->packets_posted_; }
  uint64_t packets_delivered() const { return carrier_->packets_delivered_; }

  // Ends a service and sends the peers a notice. Without a `reason` that is a clean close, with no
  // transfer under way. A reason fails the group on all ranks. Afterwards the service touches no
  // tensor. Does not wait for the peers.
  virtual void leave(Service service, const Failure& reason) noexcept;

 protected:
  HostConnection(int rank, int size, const Capabilities& capabilities, const MessageLimits& limits,
                 bool threaded = true);

  // For a final class's destructor, in case set-up failed before a group could take the connection.
  void leave_all() noexcept;
  // The first collective that this rank will not complete, if it leaves now.
  uint64_t first_incomplete() const { return begun() + (*completed_ == begun()); }
  bool is_part() const { return whole_ != this; }
  // Makes two connections parts of this one. They then follow its collectives, and use its control
  // channel.
  void adopt(const std::shared_ptr<HostConnection>& shared_memory, HostConnection& network);

  void set_exchange(std::shared_ptr<HeaderExchange> exchange);

  // The control channel calls these five, one at a time. Only announce() may wait, and briefly.
  virtual bool post(int peer, Packet::Kind kind, std::span<const std::byte> data) = 0;
  virtual bool fetch(Packet& packet) = 0;
  virtual bool flush() { return true; }
  // Gets the notice to every rank that may be waiting for this one, even if post() has no room.
  virtual void announce(const Notice& notice) noexcept = 0;
  // What the transport itself knows of a peer's death.
  virtual Failure loss_of(int peer) = 0;

  // Shared memory points these into its segment.
  std::atomic<Futex*> futex_{&own_futex_};  // Publishes nothing but itself.
  std::atomic<uint64_t>* completed_ = &own_completed_;
  // These two publish nothing but themselves.
  std::atomic<uint64_t> packets_posted_{0};
  std::atomic<uint64_t> packets_delivered_{0};
  std::shared_ptr<HeaderExchange> exchange_;
  std::shared_ptr<LinkTraffic> sent_to_other_hosts_;

 private:
  friend class ControlChannel;
  friend class ClusterConnection;

  const MessageLimits limits_;
  const bool threaded_;
  ControlChannel control_;
  Futex own_futex_;
  std::atomic<uint64_t> own_completed_{0};
  const HostConnection* carrier_ = this;  // The part that counts packets.
  std::shared_ptr<const void> segment_;   // Keeps another part's futex mapped.
  Clock::time_point last_exchange_{};
  bool is_header_ahead_ = false;
};

}  // namespace densecoll
