#pragma once

#include <array>
#include <deque>
#include <map>

#include "transport/host_connection.h"

namespace densecoll {

// What a rank keeps of a send or a receive until the other end's header arrives.
struct MessageHeader {
  int peer;
  bool sends;
  // Messages match in order within one NCCL communicator. This says which carries the message.
  bool on_pair_communicator;
  int64_t count;
  std::array<char, 16> dtype;
};

// Compares each send with its receive, after they were made. Only the two ends know of a message,
// so each sends the other its header over the control channel, and throws a Mismatch if they
// differ. Nothing blocks. One thread at a time may use it.
class MessageCheck {
 public:
  explicit MessageCheck(int rank) : rank_(rank) {}

  void add(const MessageHeader& header);

  // Asks the peers of unmatched messages for all the headers that they have. Once they have
  // answered, every message that both ends had posted by then has been compared.
  void request_flush();
  bool is_flushed() const;

  // Takes in the packets, and sends what the connection has room for. An answer covers the calls of
  // add() so far, so the packets must have been fetched before those.
  void advance(const std::vector<Packet>& packets, HostConnection& connection);

 private:
  // A packet holds one or more of these.
  struct Record {
    enum Kind : int64_t { kHeader, kFlushRequest, kFlushed } kind;
    MessageHeader header{};
  };
  // The messages in one direction, on one communicator.
  struct Queue {
    std::deque<MessageHeader> waiting;  // Unmatched headers, all from the same end.
    bool are_own = false;
    uint64_t matched = 0;
  };
  struct Peer {
    Queue queues[4];
    std::deque<Record> unsent;
    int unanswered = 0;  // Requests to flush.
    Clock::time_point asked{};
    bool has_left = false;

    bool is_flushed() const { return unsent.empty() && unanswered == 0; }
  };

  void match(const MessageHeader& header, bool is_own);

  const int rank_;
  std::map<int, Peer> peers_;
};

}  // namespace densecoll
