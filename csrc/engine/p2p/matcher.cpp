#include "engine/p2p/matcher.h"

#include <algorithm>
#include <utility>

#include "engine/agreement/wire_order.h"

namespace densecoll {
namespace {

using Kind = PacketHeader::Kind;
using std::to_string;

// A rank's last packets may arrive after the news that it has gone.
constexpr std::chrono::milliseconds kLastPackets{100};
// A departed rank's last chunks may arrive later still.
constexpr std::chrono::seconds kLastChunks{1};
// So that a flood of packets does not keep a caller from returning.
constexpr int kMostPacketsAtOnce = 256;

Header tensor_of(const Call& call, bool with_layout) {
  Header header = header_of(call);
  header.count = call.blocks.front().count();
  if (with_layout && header.count > 0) WireOrder(call, 0, header);
  return header;
}

// Both ends call this with the same two headers, and so choose the same order. Returns whether both
// tensors are contiguous in it.
bool take_wire_order(Call& call, const Header& sent, const Header& expected) {
  if (sent.count == 0) return false;
  if (sent.logical_traits & expected.logical_traits & kContiguous) return true;
  Header mine{};
  WireOrder order(call, 0, mine);
  order.consider(sent);
  order.consider(expected);
  return std::move(order).apply(call) & kContiguous;
}

bool fit(const Header& sent, const Header& expected) {
  return sent.count == expected.count && sent.dtype == expected.dtype &&
         sent.on_gpu == expected.on_gpu;
}

std::string explain_dropped(int sender, const Header& sent, int receiver, const Header& expected) {
  const auto describe = [&](const Header& header) {
    const char* const where = header.on_gpu ? " on a GPU" : " on the CPU";
    return to_string(header.count) + " x " + std::string(text(header.dtype)) +
           (sent.on_gpu != expected.on_gpu ? where : "");
  };
  return "rank " + to_string(sender) + " sent " + describe(sent) + ", but rank " +
         to_string(receiver) + " expected " + describe(expected) + ". The message was dropped.";
}

std::string explain_timeout(const Message& message) {
  if (message.ready) return "work on its GPU has not ended.";
  if (message.chunk > 0) return stopped_midway({message.peer});
  if (message.peer == kAnySource) return "no rank made a matching send.";
  return "rank " + to_string(message.peer) + " made no matching " +
         (message.sends() ? "recv." : "send.");
}

// The oldest entry under the tag and the peer, or the map's end.
auto oldest(auto& map, int64_t tag, int peer) {
  const auto found = map.lower_bound({tag, peer, 0});
  return found == map.end() || found->first >= std::tuple(tag, peer + 1, uint64_t{0}) ? map.end()
                                                                                      : found;
}

uint64_t number_of(const auto& entry) {
  return std::get<2>(entry->first);
}

}  // namespace

Matcher::Matcher(HostConnection& connection, std::deque<MessagePtr>& ended)
    : connection_(connection),
      rank_(connection.rank()),
      ended_(ended),
      send_queue_(connection),
      pipeline_(connection, send_queue_, [this](const MessagePtr& message) { end(message); }) {}

void Matcher::end(const MessagePtr& message, Failure failure) {
  if (failure) message->failure = message->prefix() + *failure;
  message->over = true;
  ended_.push_back(message);
  pending_.erase(ended_.back());
}

void Matcher::add(const MessagePtr& message) {
  pending_.insert(message);
  if (message->sends()) return unsent_.push_back(message);
  const auto found = oldest(unexpected_, message->tag, message->peer);
  if (found == unexpected_.end()) {
    unmatched_[{message->tag, message->peer, ++keys_}] = message;
    return;
  }
  const std::shared_ptr<Arrival> arrival = found->second;
  const uint64_t number = number_of(found);
  for (int peer : {arrival->sender, kAnySource}) unexpected_.erase({message->tag, peer, number});
  match(message, *arrival);
}

// Packets are read before sends start, for their credits, and again after, for sends to this rank.
bool Matcher::exchange_packets() {
  const std::shared_ptr<void> entered = pipeline_.enter_device();
  bool moved = send_queue_.flush();
  const auto read_packets = [&] {
    for (int packets = 0; packets < kMostPacketsAtOnce; ++packets, moved = true) {
      const std::optional<int> sender = send_queue_.fetch(latest_.packet, latest_.head);
      has_backlog_ = sender.has_value();
      if (!sender) break;
      dispatch_packet(*sender);
    }
  };
  read_packets();
  start_sends();
  for (; !undelivered_.empty() && connection_.packets_delivered() >= undelivered_.front().first;
       undelivered_.pop_front()) {
    if (!undelivered_.front().second->over) end(undelivered_.front().second);
    moved = true;
  }
  unready_.remove_if([&](const auto& matched) {
    if (!matched.first->is_ready()) return false;
    accept(matched.first, matched.second);
    return moved = true;
  });
  if (closed_ && unsent_.empty() && !std::exchange(announced_, true) && !pending_.empty()) {
    for (int peer = 0; peer < connection_.size(); ++peer) send_queue_.post(peer, {Kind::kClosing});
  }
  if (!send_queue_.settled()) read_packets();
  return moved;
}

void Matcher::start_sends() {
  if (unsent_.empty()) return;
  std::set<std::pair<int, int64_t>> blocked;
  unsent_.remove_if([&](const MessagePtr& send) {
    const std::pair queue(send->peer, send->tag);
    if (blocked.contains(queue) || !send->is_ready()) return blocked.insert(queue), false;
    start_send(send);
    return true;
  });
}

void Matcher::start_send(const MessagePtr& send) {
  PacketHeader head{.kind = Kind::kRequestToSend,
                    .id = send->id = ++sends_,
                    .tag = send->tag,
                    .header = tensor_of(send->call, /*with_layout=*/false)};
  send_queue_.try_post_data(*send, head);
  if (head.kind == Kind::kEager) {
    if (send->peer == rank_ || connection_.limits_for(send->peer).shared_slots) return end(send);
    return void(undelivered_.emplace_back(connection_.packets_posted(), send));
  }
  requested_[send->id] = send;
  if (head.has_data()) return;
  head.header = tensor_of(send->call, /*with_layout=*/true);
  if (can_read(*send)) head.amount = reinterpret_cast<intptr_t>(send->block().view.data());
  send_queue_.post(send->peer, head);
}

void Matcher::dispatch_packet(int sender) {
  switch (latest_.head.kind) {
    case Kind::kEager:
    case Kind::kSynchronous:
    case Kind::kRequestToSend:
      return on_arrival(sender);
    case Kind::kClearToSend:
    case Kind::kRead:
    case Kind::kMismatch:
    case Kind::kDecline:
      return on_reply(sender);
    case Kind::kReady:
    case Kind::kChunk:
      return pipeline_.on_chunk(sender, latest_.head);
    case Kind::kTaken:
      return pipeline_.on_taken(sender, latest_.head);
    case Kind::kCredit:
      return;
    case Kind::kClosing:
      closing_.insert(sender);
      return;
  }
  throw_corrupt(sender);
}

void Matcher::on_arrival(int sender) {
  latest_.sender = sender;
  const int64_t tag = latest_.head.tag;
  auto found = oldest(unmatched_, tag, sender);
  if (const auto any = oldest(unmatched_, tag, kAnySource); any != unmatched_.end()) {
    if (found == unmatched_.end() || number_of(any) < number_of(found)) found = any;
  }
  if (found != unmatched_.end()) {
    match(found->second, latest_);
    unmatched_.erase(found);
  } else if (!closed_) {
    ++keys_;
    unexpected_[{tag, sender, keys_}] = unexpected_[{tag, kAnySource, keys_}] =
        std::make_shared<Arrival>(latest_);
  } else if (latest_.head.kind != Kind::kEager) {
    send_queue_.post(sender, {.kind = Kind::kDecline, .id = latest_.head.id});
  }
}

void Matcher::match(const MessagePtr& receive, Arrival& arrival) {
  receive->peer = arrival.sender;
  receive->id = arrival.head.id;
  receive->moved = true;
  if (receive->is_ready()) return accept(receive, arrival);
  unready_.emplace_back(receive, std::move(arrival));
}

void Matcher::accept(const MessagePtr& receive, const Arrival& arrival) {
  const Header& sent = arrival.head.header;
  const bool eager = arrival.head.kind == Kind::kEager;
  PacketHeader reply{.kind = Kind::kMismatch,
                     .id = receive->id,
                     .header = tensor_of(receive->call, /*with_layout=*/!arrival.head.has_data())};
  if (eager) send_queue_.release(arrival.sender, arrival.packet);
  if (!fit(sent, reply.header)) {
    if (!eager) send_queue_.post(arrival.sender, reply);
    return end(receive, explain_dropped(arrival.sender, sent, rank_, reply.header));
  }
  if (arrival.head.has_data()) {
    const Block& block = receive->block();
    const int64_t bytes = block.bytes(block.range);
    if (arrival.packet.size() != sizeof(PacketHeader) + bytes) throw_corrupt(arrival.sender);
    if (bytes > 0)
      receive->stager->unpack(&arrival.packet[sizeof(PacketHeader)], block.view, block.range);
    if (!block.view.contiguous()) receive->stager->traffic->packed += bytes;
    if (!eager) send_queue_.post(arrival.sender, {.kind = Kind::kRead, .id = receive->id});
    return end(receive);
  }
  const bool contiguous = take_wire_order(receive->call, sent, reply.header);
  reply.kind = Kind::kClearToSend;
  reply.amount = receive->chunk =
      pipeline_.most_per_chunk(*receive, contiguous && !sent.unexportable);
  if (contiguous && can_read(*receive)) {
    return readable_.push_back({receive, static_cast<uint64_t>(arrival.head.amount), reply});
  }
  send_queue_.post(arrival.sender, reply);
  pipeline_.add(receive);
}

// The two ends of a message give the same answer.
bool Matcher::can_read(const Message& message) const {
  const Block& block = message.block();
  return !message.call.on_gpu && message.peer != rank_ &&
         connection_.can_read(message.peer, block.bytes(block.range));
}

// Through slots, the two ends each make one copy, at the same time. That is the faster way for one
// message. A rank that sends too would make both copies, so it reads if the kernel lets it.
bool Matcher::move_chunks() {
  const bool moved = pipeline_.advance();
  if (readable_.empty()) return moved;
  const auto [receive, address, clear_to_send] = std::move(readable_.front());
  readable_.pop_front();
  const Block& block = receive->block();
  const size_t bytes = block.bytes(block.range);
  if (requested_.empty() || !connection_.read(receive->peer, address, {block.view.data(), bytes})) {
    send_queue_.post(receive->peer, clear_to_send);
    pipeline_.add(receive);
    return true;
  }
  receive->stager->traffic->passed_through += bytes;
  send_queue_.post(receive->peer, {.kind = Kind::kRead, .id = receive->id});
  end(receive);
  return true;
}

void Matcher::on_reply(int receiver) {
  const PacketHeader& reply = latest_.head;
  const auto found = requested_.extract(reply.id);
  if (!found || found.mapped()->peer != receiver) throw_corrupt(receiver);
  const MessagePtr& send = found.mapped();
  if (reply.kind == Kind::kDecline) return end(send, has_left(receiver));
  if (reply.kind == Kind::kRead) {
    const Block& block = send->block();
    if (can_read(*send)) send->stager->traffic->passed_through += block.bytes(block.range);
    return end(send);
  }
  const Header sent = tensor_of(send->call, /*with_layout=*/true);
  if (!fit(sent, reply.header))
    return end(send, explain_dropped(rank_, sent, receiver, reply.header));
  if (reply.amount <= 0) throw_corrupt(receiver);
  take_wire_order(send->call, sent, reply.header);
  send->chunk = std::min(reply.amount, pipeline_.most_per_chunk(*send, /*both_are_plain=*/true));
  send->moved = true;
  pipeline_.add(send);
}

// A peer that is closing starts no more messages, but may still complete those that it has.
Failure Matcher::why_peer_is_gone(int peer, bool has_started, Clock::time_point now) {
  if (!has_started && closing_.contains(peer)) return has_left(peer);
  if (peer != rank_ && !fates_.contains(peer) && asked_.insert(peer).second) {
    if (Failure fate = connection_.control().fate(peer, kMessages))
      fates_[peer] = {std::move(fate), now};
  }
  const auto found = fates_.find(peer);
  if (found == fates_.end() || now - found->second.since < kLastPackets || has_backlog_) return {};
  return found->second.why;
}

Failure Matcher::why_cannot_complete(const Message& message, Clock::time_point now) {
  if (!pipeline_.needs_peer(message) && now - message.still_since < kLastChunks)
    return std::nullopt;
  if (message.peer != kAnySource) {
    return why_peer_is_gone(message.peer, message.sends() || message.id != 0, now);
  }
  const int size = connection_.size();
  Failure last;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank_ && size > 1) continue;
    Failure why = why_peer_is_gone(peer, false, now);
    if (!why) return std::nullopt;
    // Prefer to name a rank that was killed.
    if (!last || why->kind == Fault::kOther) last = std::move(why);
  }
  return "no other rank is left to send: " + *last;
}

std::vector<AwaitedMessage> Matcher::awaited() const {
  std::vector<AwaitedMessage> found;
  for (const MessagePtr& message : pending_) {
    if (!message->watched || message->moved) continue;
    found.push_back({message->call.operation, message->peer, message->tag, message->still_since});
  }
  return found;
}

void Matcher::inspect(Clock::time_point now) {
  asked_.clear();
  std::vector<std::pair<MessagePtr, Fault>> lost;
  std::set<MessagePtr> have_their_data;
  for (const auto& [receive, arrival] : unready_) {
    if (arrival.head.has_data()) have_their_data.insert(receive);
  }
  awaited_since_ = Clock::time_point::max();
  for (const MessagePtr& message : pending_) {
    if (message->watched) awaited_since_ = std::min(awaited_since_, *message->watched);
    if (std::exchange(message->moved, false)) {
      message->still_since = now;
      continue;
    }
    Failure why =
        have_their_data.contains(message) ? std::nullopt : why_cannot_complete(*message, now);
    // A message that matched late would go to the wrong receive, so a timeout fails them all. After
    // close() there is no later receive, so an unmatched one fails alone.
    const bool timed_out =
        !why && (message->watched || closed_) &&
        std::chrono::floor<Timeout>(now - message->still_since) >= message->call.timeout;
    if (timed_out) {
      why = Fault("reached the timeout of " + in_words(message->call.timeout) + " on rank " +
                      to_string(rank_) + ": " + explain_timeout(*message),
                  Fault::kTimeout);
    }
    if (!why) continue;
    const bool unmatched = !message->sends() && message->id == 0;
    if (message->chunk > 0 || (timed_out && !(closed_ && unmatched))) {
      end(message, why);
      throw_fault(*ended_.back()->failure);
    }
    lost.emplace_back(message, *std::move(why));
  }
  for (auto& [message, why] : lost) end(message, std::move(why));
  if (!lost.empty()) {
    unsent_.remove_if([](const MessagePtr& send) { return send->over.load(); });
    std::erase_if(requested_, [](const auto& entry) { return entry.second->over.load(); });
    std::erase_if(unmatched_, [](const auto& entry) { return entry.second->over.load(); });
    unready_.remove_if([](const auto& matched) { return matched.first->over.load(); });
  }
  for (int peer : send_queue_.backlogged_peers()) {
    if (why_peer_is_gone(peer, true, now)) send_queue_.forget(peer);
  }
}

void Matcher::close() {
  closed_ = true;
  for (const MessagePtr& message : pending_) message->moved = true;
  for (const auto& [key, arrival] : std::exchange(unexpected_, {})) {
    const bool is_request = arrival->head.kind != Kind::kEager;
    if (!is_request || std::get<1>(key) == kAnySource || pending_.empty()) continue;
    send_queue_.post(arrival->sender, {.kind = Kind::kDecline, .id = arrival->head.id});
  }
}

void Matcher::fail_all(const Fault& reason) {
  while (!pending_.empty()) end(*pending_.begin(), reason);
}

}  // namespace densecoll
