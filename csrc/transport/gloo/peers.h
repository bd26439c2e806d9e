#pragma once

#include <deque>
#include <list>
#include <map>

#include "transport/control_channel.h"
#include "transport/gloo/control_sockets.h"
#include "transport/gloo/pair.h"
#include "transport/gloo/waiter.h"

namespace densecoll::gloo {

// The time that a lost peer's last data gets. gloo never fails a transfer that was under way when
// its socket closed.
inline constexpr Timeout kLastDataGrace{500};

// The peers that one rank has dealt with, and the packets between them. A peer gets a control
// socket when it is first needed, and a gloo pair when data first goes to it or comes from it.
//
// Small messages travel over gloo, each announced by a frame on the control socket. Other
// packets are frames themselves. A thread serves the sockets from the start, so that no peer waits
// for what this rank's program does. Any thread may call any method.
//
// gloo sends only once the receiver has said that it is ready, which takes a trip of its own. So
// the receives of a peer's next header and next small messages are posted ahead.
class Peers {
 public:
  // `wake` is called when a packet arrives or has been delivered. Throws ThreadShortage.
  Peers(c10::intrusive_ptr<c10d::Backend> prototype, int listener, int rank,
        const std::vector<Endpoint>& endpoints, int64_t longest_packet, std::function<void()> wake,
        std::atomic<uint64_t>& posted, std::atomic<uint64_t>& delivered);
  ~Peers() { close(); }

  // Never blocks or throws. An error comes from the handle's wait().
  Handle start(const Transfer& transfer, Tag tag);
  // start() for a receive on the header channel, whose `data` it replaces.
  Handle receive_header(Transfer& receive);

  // Starts the thread that awaits the sends of small messages. Throws ThreadShortage.
  void start_thread() { sends_.start(); }
  void post(int peer, Packet::Kind kind, std::span<const std::byte> data);
  // Throws the error that fail() was given, once.
  bool fetch(Packet& packet);
  void announce(const Notice& notice) noexcept;
  // Also opens a control socket, so that a later call sees the peer go.
  Failure loss_of(int peer);
  bool is_short() const { return sockets_->is_short(); }
  void fail(const Fault& reason);
  // Closes all connections, and takes no more packets. One thread at a time may call it.
  void close();

 private:
  // The kinds of frames besides those of Packet.
  enum : int32_t {
    kAddress = 100,  // gloo's address for the pair. Asks the receiver to connect too.
    kNoPair,         // Why the sender could not connect the pair.
    kOverGloo,       // Holds an Envelope, whose packet follows over gloo.
    kFlush,          // Asks for kFlushed, once all that came before has been read.
    kFlushed,
  };
  struct Envelope {
    int32_t kind;
    uint32_t bytes;
  };
  struct Incoming {
    int32_t kind;
    std::vector<std::byte> data;
    Handle work{};  // Fills `data`, unless it is null. It is dropped first.
  };
  struct Peer {
    std::shared_ptr<Pair> pair;
    std::list<Incoming> incoming;  // Not empty only while the first is awaited from gloo.
    std::list<Incoming> posted;    // Receives for the next small messages.
    std::unique_ptr<std::byte[]> headers[2];  // The last, and where the next lands.
    Handle next_header;
    std::vector<Handle> flushes;
    int unanswered_flushes = 0;
    Failure loss;
    Clock::time_point lost_at;
  };
  using Lock = std::unique_lock<std::mutex>;

  Peer& contact(int peer);
  Pair& pair_with(int peer);
  Handle send_over_gloo(int peer, int32_t kind, std::span<std::byte> data);
  void post_receive(int peer, size_t bytes);
  void lose(int peer, const Fault& why);

  void serve();
  void take(ControlSockets::Frame frame);
  bool await_packet(Lock& lock);
  void deliver(int peer);

  const c10::intrusive_ptr<c10d::Backend> prototype_;
  const int rank_;
  const int size_;
  const int interfaces_;
  const size_t longest_packet_;
  const std::function<void()> wake_;
  std::atomic<uint64_t>& posted_;
  std::atomic<uint64_t>& delivered_;
  const std::shared_ptr<ControlSockets> sockets_;
  std::byte flush_byte_{};

  std::mutex mutex_;
  std::condition_variable flushed_;
  std::map<int, Peer> peers_;
  std::deque<int> awaited_;  // The peers with incoming packets, which take turns.
  std::deque<Packet> inbox_;
  std::vector<std::vector<std::byte>> notices_;  // For peers that come later.
  Failure failure_;
  bool is_leaving_ = false;  // No more pairs are made.
  bool is_closed_ = false;

  Waiter sends_;
  std::thread thread_;
};

}  // namespace densecoll::gloo
