#include "engine/p2p/send_queue.h"

namespace densecoll {

using Kind = PacketHeader::Kind;

// A peer holds a request-to-send for every pending send, and so may as well hold this much data.
constexpr int64_t kMostSynchronousBytes = 512;

// A message's data is in `packet_` already, after the room for the header.
bool SendQueue::try_post(int peer, PeerQueue& queue, PacketHeader head) {
  const Packet::Kind kind = head.has_data() ? Packet::kMessage : Packet::kHandshake;
  if (kind == Packet::kHandshake) packet_.resize(sizeof head);
  head.credit = queue.credit_due;
  std::memcpy(packet_.data(), &head, sizeof head);
  if (peer == rank_) {
    own_.push_back(packet_);
  } else if (!connection_.control().post(peer, kind, packet_)) {
    return false;
  }
  queue.credit_due = 0;
  return true;
}

void SendQueue::post(int peer, const PacketHeader& head) {
  PeerQueue& queue = queues_[peer];
  if (queue.held.empty() && try_post(peer, queue, head)) return;
  queue.held.push_back(head);
  ++held_;
  awaited_ += head.kind != Kind::kClosing;
}

void SendQueue::try_post_data(const Message& message, PacketHeader& head) {
  const Block& block = message.block();
  const int64_t bytes = block.bytes(block.range);
  const int64_t length = sizeof head + bytes;
  PeerQueue& queue = queues_[message.peer];
  const MessageLimits& limits = connection_.limits_for(message.peer);
  const bool is_eager = queue.window_used + length <= limits.window_bytes;
  if (bytes > limits.inline_bytes || !queue.held.empty()) return;
  if (!is_eager && bytes > kMostSynchronousBytes) return;
  packet_.resize(length);
  if (bytes > 0) message.stager->pack(block.view, block.range, packet_.data() + sizeof head);
  PacketHeader with_data = head;
  with_data.kind = is_eager ? Kind::kEager : Kind::kSynchronous;
  if (!try_post(message.peer, queue, with_data)) return;
  head = with_data;
  if (is_eager) queue.window_used += length;
  message.stager->traffic->staged += bytes;
  if (!block.view.contiguous()) message.stager->traffic->packed += bytes;
}

void SendQueue::drop_first(PeerQueue& queue) {
  --held_;
  awaited_ -= queue.held.front().kind != Kind::kClosing;
  queue.held.pop_front();
}

bool SendQueue::flush() {
  const int64_t before = held_;
  for (auto next = queues_.begin(); held_ > 0 && next != queues_.end(); ++next) {
    auto& [peer, queue] = *next;
    while (!queue.held.empty() && try_post(peer, queue, queue.held.front())) {
      drop_first(queue);
    }
  }
  return held_ < before;
}

std::optional<int> SendQueue::fetch(Bytes& packet, PacketHeader& head) {
  std::optional<int> sender = rank_;
  if (own_.empty()) {
    if (!connection_.control().fetch_message(fetched_)) return std::nullopt;
    sender = fetched_.sender;
    packet.swap(fetched_.data);
  } else {
    packet = std::move(own_.front());
    own_.pop_front();
  }
  if (packet.size() < sizeof head) throw_corrupt(*sender);
  std::memcpy(&head, packet.data(), sizeof head);
  if (head.credit != 0) {
    int64_t& window_used = queues_[*sender].window_used;
    if (head.credit < 0 || head.credit > window_used) throw_corrupt(*sender);
    window_used -= head.credit;
  }
  return sender;
}

void SendQueue::release(int peer, const Bytes& packet) {
  PeerQueue& queue = queues_[peer];
  queue.credit_due += static_cast<int32_t>(packet.size());
  // If there is no room, the credit goes with a later packet.
  if (queue.credit_due >= connection_.limits_for(peer).window_bytes / 4 && queue.held.empty()) {
    try_post(peer, queue, {Kind::kCredit});
  }
}

std::vector<int> SendQueue::backlogged_peers() const {
  std::vector<int> peers;
  for (const auto& [peer, queue] : queues_) {
    if (!queue.held.empty()) peers.push_back(peer);
  }
  return peers;
}

void SendQueue::forget(int peer) {
  for (PeerQueue& queue = queues_[peer]; !queue.held.empty();) drop_first(queue);
}

}  // namespace densecoll
