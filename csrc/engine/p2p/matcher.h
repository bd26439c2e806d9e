#pragma once

#include <deque>
#include <list>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>

#include "engine/p2p/rendezvous_pipeline.h"

namespace densecoll {

// Matches this rank's sends and receives with those of its peers, and drives them to completion. A
// small message is sent eagerly. Any other goes by rendezvous: request-to-send, clear-to-send, and
// then chunks, unless the receiver reads the sender's tensor itself. Between two ranks, messages
// with one tag match in the order of the calls. One thread at a time may use it.
//
// If a function throws, point-to-point has failed for the group, and only fail_all() may follow.
class Matcher {
 public:
  // Messages are added to `ended` as they complete or fail.
  Matcher(HostConnection& connection, std::deque<MessagePtr>& ended);

  void add(const MessagePtr& message);
  // These two never block, and return whether anything happened.
  bool exchange_packets();
  bool move_chunks();
  // Looks for timeouts and for peers that have gone. To be called every inspection_interval().
  void inspect(Clock::time_point now);
  // An inspection visits every pending message, so inspections are rarer while there are many.
  Clock::duration inspection_interval() const {
    return kInspection + std::ssize(pending_) * std::chrono::microseconds(4);
  }
  static constexpr std::chrono::milliseconds kInspection{50};

  // After the last add(). From then on, what can never be matched fails.
  void close();
  void fail_all(const Fault& reason);

  bool idle() const { return pending_.empty() && send_queue_.settled(); }
  // When the oldest wait for a pending message began, as of the last inspect().
  Clock::time_point awaited_since() const { return awaited_since_; }
  std::vector<AwaitedMessage> awaited() const;
  bool awaits_device() const { return !unsent_.empty() || !unready_.empty(); }
  bool transferring() const { return pipeline_.transferring(); }

 private:
  // A tag, a peer or kAnySource, and a number that grows with each receive or arrival.
  using Key = std::tuple<int64_t, int, uint64_t>;
  // A message with its data, or a request-to-send, from a peer.
  struct Arrival {
    int sender;
    PacketHeader head;
    SendQueue::Bytes packet;  // Holds that data.
  };
  // A matched receive that can either read the sender's tensor, or ask for chunks.
  struct Readable {
    MessagePtr receive;
    uint64_t address;
    PacketHeader clear_to_send;
  };
  // Why a peer is gone, and when this rank learnt of it.
  struct Fate {
    Failure why;
    Clock::time_point since;
  };

  void start_sends();
  void start_send(const MessagePtr& send);
  void dispatch_packet(int sender);
  void on_arrival(int sender);
  void on_reply(int receiver);
  void match(const MessagePtr& receive, Arrival& arrival);
  void accept(const MessagePtr& receive, const Arrival& arrival);
  bool can_read(const Message& message) const;
  Failure why_cannot_complete(const Message& message, Clock::time_point now);
  Failure why_peer_is_gone(int peer, bool has_started, Clock::time_point now);
  void end(const MessagePtr& message, Failure failure = {});

  HostConnection& connection_;
  const int rank_;
  std::deque<MessagePtr>& ended_;
  SendQueue send_queue_;
  RendezvousPipeline pipeline_;

  std::set<MessagePtr> pending_;
  std::list<MessagePtr> unsent_;  // Sends whose tensors are not ready, and those behind them.
  // Eager sends, each with the value of packets_delivered() at which it completes.
  std::deque<std::pair<uint64_t, MessagePtr>> undelivered_;
  // Sends that await a reply, by id.
  std::unordered_map<uint64_t, MessagePtr> requested_;
  std::map<Key, MessagePtr> unmatched_;  // Posted receives that no send has matched yet.
  // Arrivals that no receive has matched yet, each under its sender and again under kAnySource.
  std::map<Key, std::shared_ptr<Arrival>> unexpected_;
  uint64_t keys_ = 0;
  // Matched receives whose tensors the GPU is still using.
  std::list<std::pair<MessagePtr, Arrival>> unready_;
  std::deque<Readable> readable_;
  Arrival latest_{};  // The packet being dispatched. Its buffer is reused.
  uint64_t sends_ = 0;

  std::set<int> closing_;
  std::map<int, Fate> fates_;
  std::set<int> asked_;  // The peers whose fate this inspect() has asked for.
  Clock::time_point awaited_since_ = Clock::time_point::max();
  bool has_backlog_ = false;  // Packets have come that may not have been read yet.
  bool closed_ = false;
  bool announced_ = false;  // kClosing has been posted to the peers.
};

}  // namespace densecoll
