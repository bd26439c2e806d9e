#pragma once

#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "transport/host_connection.h"

namespace densecoll {

// Carries the call checks' packets over the control channel, in order for each pair of ranks. A
// packet may be of any length, and is cut into fragments that the connection takes. Nothing blocks.
// One thread at a time may use it.
class CheckChannel {
 public:
  using Words = std::vector<int64_t>;
  enum class Kind : int64_t {
    // CollectiveCheck's.
    kSummaries,
    kMatched,
    kHeaderRequest,
    kHeader,
    kGone,
    // MessageCheck's.
    kMessages,
    kFlushRequest,
    kFlushed,
  };
  struct Packet {
    int sender;
    Kind kind;
    Words words;
  };

  // Throws ThreadShortage.
  explicit CheckChannel(std::shared_ptr<HostConnection> connection);
  // Ends the service. A reason fails the group on all ranks. Afterwards only the
  // const functions may be called.
  void close(const Failure& reason) { std::exchange(connection_, {})->leave(kCallChecks, reason); }

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Queues the packet for flush().
  void send(int peer, Kind kind, const Words& words = {});
  // Sends what the connection has room for.
  void flush();
  std::vector<Packet> receive();
  bool is_flushed() const { return unsent_.empty(); }
  bool is_in_mid_packet() const { return !unsent_.empty() || !unread_.empty(); }

  // Whether the peer has left or died, and all that it sent has been received.
  bool is_gone(int peer);
  // Why the group is out of use, if it is.
  Failure failure() { return connection_->control().failure(); }

 private:
  struct Liveness {
    Clock::time_point asked{};
    bool has_left = false;
    bool is_gone = false;
  };

  const int rank_;
  const int size_;
  std::shared_ptr<HostConnection> connection_;
  // By peer. On the wire, a packet is its length, its kind and its words.
  std::map<int, std::deque<int64_t>> unsent_;
  std::map<int, Words> unread_;
  std::map<int, Liveness> liveness_;
};

}  // namespace densecoll
