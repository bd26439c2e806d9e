#pragma once

#include <deque>
#include <map>
#include <vector>

#include "engine/agreement/header.h"
#include "engine/p2p/message.h"

namespace densecoll {

// What every packet starts with.
struct PacketHeader {
  enum class Kind : uint8_t {
    kEager,          // A small message, whose data follows.
    kSynchronous,    // The same for a tiny one beyond the window, whose send ends with the reply.
    kRequestToSend,  // Any other message. `amount` is its address, if it can be read there.
    kClearToSend,    // `amount` is the most elements in a chunk.
    kRead,           // The receiver has read the message, from the sender's memory or its packet.
    kMismatch,       // The receive has another size or dtype.
    kDecline,        // The receiver has closed the group with no receive for it.
    kReady,          // The sender has seen the clear-to-send. Only without background threads.
    kChunk,          // `amount` elements are in the sender's shared slot, or are to be sent.
    kTaken,          // The sender's slot is free again.
    kCredit,         // Returns credit, when no other packet is there to carry it.
    kClosing,        // The sender will start no more messages.
  };

  Kind kind;
  uint8_t slot = 0;
  int32_t credit = 0;  // Bytes of the recipient's window that are free again.
  uint64_t id = 0;
  int64_t tag = 0;
  int64_t amount = 0;
  Header header{};  // Describes the tensor of the rank that wrote this packet.

  bool has_data() const { return kind == Kind::kEager || kind == Kind::kSynchronous; }
};
static_assert(sizeof(PacketHeader) <= kPacketHeaderBytes);

// Posts packets in order, and holds those for which the connection has no room. Packets to this
// rank itself loop back. Credit-based windows bound the unmatched eager messages that a peer must
// buffer. One thread at a time may use it.
class SendQueue {
 public:
  using Bytes = std::vector<std::byte>;

  explicit SendQueue(HostConnection& connection)
      : connection_(connection), rank_(connection.rank()) {}

  void post(int peer, const PacketHeader& head);
  // Posts a message with its data, and sets the header's kind. Does neither if it is too large, for
  // a packet or for what is left of the window, or if there is no room now.
  void try_post_data(const Message& message, PacketHeader& head);
  // Returns whether any held packet went.
  bool flush();
  // Takes the next packet, if any, copies out its header, and returns its sender.
  std::optional<int> fetch(Bytes& packet, PacketHeader& head);
  // Returns the credit of an eager message from the peer, which a receive has now consumed.
  void release(int peer, const Bytes& packet);

  // The peers for which a packet is held.
  std::vector<int> backlogged_peers() const;
  bool settled() const { return awaited_ == 0 && own_.empty(); }
  void forget(int peer);

 private:
  struct PeerQueue {
    std::deque<PacketHeader> held;
    int64_t window_used = 0;  // Bytes of this rank's window at the peer.
    int32_t credit_due = 0;   // Bytes of the peer's window here, freed but not yet reported.
  };

  bool try_post(int peer, PeerQueue& queue, PacketHeader head);
  void drop_first(PeerQueue& queue);

  HostConnection& connection_;
  const int rank_;
  std::map<int, PeerQueue> queues_;
  std::deque<Bytes> own_;
  Bytes packet_;
  Packet fetched_;  // A member, so that its buffer is reused.
  int64_t held_ = 0;
  int64_t awaited_ = 0;  // Held packets other than kClosing, which a peer may never read.
};

}  // namespace densecoll
