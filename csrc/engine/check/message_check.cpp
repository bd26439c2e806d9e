#include "engine/check/message_check.h"

#include <algorithm>
#include <cstring>

#include "engine/call.h"

namespace densecoll {

void MessageCheck::add(const MessageHeader& header) {
  peers_[header.peer].unsent.push_back({Record::kHeader, header});
  match(header, /*is_own=*/true);
}

void MessageCheck::match(const MessageHeader& header, bool is_own) {
  const bool outgoing = header.sends == is_own;
  Queue& queue = peers_[header.peer].queues[(outgoing ? 2 : 0) + (header.on_pair_communicator & 1)];
  if (queue.waiting.empty() || queue.are_own == is_own) {
    queue.are_own = is_own;
    return queue.waiting.push_back(header);
  }
  const MessageHeader other = queue.waiting.front();
  queue.waiting.pop_front();
  ++queue.matched;
  if (header.count == other.count && header.dtype == other.dtype) return;
  const auto end = [&](bool sender, const char* verb) {
    const MessageHeader& its = header.sends == sender ? header : other;
    return "rank " + std::to_string(outgoing == sender ? rank_ : header.peer) + verb +
           std::to_string(its.count) + " x " + std::string(text(its.dtype));
  };
  throw Mismatch("In message #" + std::to_string(queue.matched) + " between them, " +
                 end(true, " sent ") + ", but " + end(false, " expected ") + ".");
}

void MessageCheck::request_flush() {
  const auto awaits_peer = [](const Queue& each) { return each.are_own && !each.waiting.empty(); };
  for (auto& [rank, peer] : peers_) {
    if (std::ranges::none_of(peer.queues, awaits_peer)) continue;
    peer.unsent.push_back({Record::kFlushRequest});
    ++peer.unanswered;
  }
}

bool MessageCheck::is_flushed() const {
  return std::ranges::all_of(peers_, [](const auto& entry) { return entry.second.is_flushed(); });
}

void MessageCheck::advance(const std::vector<Packet>& packets, HostConnection& connection) {
  for (const auto& [sender, kind, bytes] : packets) {
    if (bytes.size() % sizeof(Record) != 0) throw_corrupt(sender);
    Peer& peer = peers_[sender];
    for (size_t done = 0; done < bytes.size(); done += sizeof(Record)) {
      Record record;
      std::memcpy(&record, &bytes[done], sizeof record);
      record.header.peer = sender;
      if (record.kind == Record::kHeader) match(record.header, /*is_own=*/false);
      if (record.kind == Record::kFlushRequest) peer.unsent.push_back({Record::kFlushed});
      if (record.kind == Record::kFlushed && peer.unanswered > 0) --peer.unanswered;
    }
  }
  for (auto& [rank, peer] : peers_) {
    const size_t most = connection.limits_for(rank).inline_bytes / sizeof(Record);
    while (!peer.unsent.empty()) {
      const auto end = peer.unsent.begin() + std::min(most, peer.unsent.size());
      const std::vector<Record> some(peer.unsent.begin(), end);
      if (!connection.control().post(rank, Packet::kCallCheck, std::as_bytes(std::span(some))))
        break;
      peer.unsent.erase(peer.unsent.begin(), end);
    }
    // Asking for a fate costs a system call or a packet. A rank's last packets may arrive after its
    // notice, so the notice counts only one interval later.
    if (peer.is_flushed() || Clock::now() < peer.asked + std::chrono::milliseconds(100)) continue;
    peer.asked = Clock::now();
    if (std::exchange(peer.has_left, connection.control().fate(rank, kCollectives).has_value())) {
      peer.unsent.clear();
      peer.unanswered = 0;
    }
  }
}

}  // namespace densecoll
