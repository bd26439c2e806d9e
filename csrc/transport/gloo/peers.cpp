#include "transport/gloo/peers.h"

#include <algorithm>
#include <cstring>

#include "base/threads.h"

namespace densecoll::gloo {

using namespace std::chrono_literals;

Peers::Peers(c10::intrusive_ptr<c10d::Backend> prototype, int listener, int rank,
             const std::vector<Endpoint>& endpoints, int64_t longest_packet,
             std::function<void()> wake, std::atomic<uint64_t>& posted,
             std::atomic<uint64_t>& delivered)
    : prototype_(std::move(prototype)),
      rank_(rank),
      size_(endpoints.size()),
      interfaces_(endpoints[rank].interfaces),
      longest_packet_(std::max<size_t>(longest_packet, Notice::kMostBytes)),
      wake_(std::move(wake)),
      posted_(posted),
      delivered_(delivered),
      sockets_(std::make_shared<ControlSockets>(listener, rank, endpoints, longest_packet_)) {
  if (size_ > 1) thread_ = densecoll::start_thread("densecoll-gloo", [this] { serve(); });
}

// Pairs that are connecting get a moment to finish. Once a peer has this rank's address, its thread
// may be inside gloo, which would wait for this rank for ever.
void Peers::close() {
  const auto is_connecting = [](const auto& entry) {
    return entry.second.pair && entry.second.pair->is_connecting();
  };
  Lock lock(mutex_);
  is_leaving_ = true;
  const Clock::time_point deadline = Clock::now() + 300ms;
  while (std::ranges::any_of(peers_, is_connecting) && Clock::now() < deadline) {
    flushed_.wait_for(lock, 1ms);
  }
  is_closed_ = true;
  // The watchdog would do this too, unless it is the caller.
  for (auto& [rank, peer] : peers_) {
    if (!peer.incoming.empty() && peer.incoming.front().work) peer.incoming.front().work->abort();
  }
  lock.unlock();
  sockets_->close();
  if (thread_.joinable()) thread_.join();
  sends_.stop();
  lock.lock();
  for (auto& [rank, peer] : peers_) {
    peer.incoming.clear();
    peer.posted.clear();
    peer.next_header.reset();
    peer.flushes.clear();
    if (peer.pair) peer.pair->close(Fault("this rank has left the group."));
  }
}

Peers::Peer& Peers::contact(int peer) {
  const auto [found, is_new] = peers_.try_emplace(peer);
  if (!is_new) return found->second;
  if (const Failure failure = sockets_->open(peer)) lose(peer, *failure);
  for (const auto& notice : notices_) sockets_->send(peer, Packet::kNotice, notice);
  return found->second;
}

Pair& Peers::pair_with(int peer) {
  Peer& state = contact(peer);
  if (state.pair) return *state.pair;
  state.pair = std::make_shared<Pair>(rank_, peer, interfaces_);
  if (state.loss || is_leaving_) {
    state.pair->close(state.loss.value_or(Fault("this rank has left the group.")));
  } else {
    const auto send_address = [sockets = sockets_, peer](std::span<const std::byte> address) {
      sockets->send(peer, kAddress, address);
    };
    const auto send_failure = [sockets = sockets_, peer](const Fault& why) {
      sockets->send(peer, kNoPair, Notice{.reason = why}.encode());
    };
    state.pair->connect(prototype_, {send_address, send_failure});
  }
  return *state.pair;
}

// A pair that is connected stays open, since the peer's last data may still be in it.
void Peers::lose(int peer, const Fault& why) {
  Peer& state = peers_.at(peer);
  if (state.loss) return;
  state.loss = why;
  state.lost_at = Clock::now();
  if (state.pair && state.pair->is_connecting()) state.pair->close(why);
  sends_.abandon(peer);
  flushed_.notify_all();
}

// A peer counts as lost only once its last packets are in the inbox.
Failure Peers::loss_of(int peer) {
  if (peer == rank_) return std::nullopt;
  if (is_short()) return lacks_descriptors(rank_);
  const Lock lock(mutex_);
  const Peer& state = contact(peer);
  return state.incoming.empty() ? state.loss : std::nullopt;
}

void Peers::fail(const Fault& reason) {
  if (const Lock lock(mutex_); !failure_) failure_ = reason;
  wake_();
}

Handle Peers::start(const Transfer& transfer, Tag tag) {
  Lock lock(mutex_);
  Pair& pair = pair_with(transfer.peer);
  lock.unlock();
  return pair.start(transfer.outgoing, transfer.data, transfer.bytes, tag);
}

Handle Peers::receive_header(Transfer& receive) {
  const Lock lock(mutex_);
  Pair& pair = pair_with(receive.peer);
  Peer& state = peers_.at(receive.peer);
  const auto post_next = [&] {
    std::swap(state.headers[0], state.headers[1]);
    if (!state.headers[1]) state.headers[1].reset(new std::byte[receive.bytes]);
    return std::exchange(state.next_header, pair.start(/*outgoing=*/false, state.headers[1].get(),
                                                       receive.bytes, kHeaderTag));
  };
  if (!state.next_header) post_next();
  Handle work = post_next();
  receive.data = state.headers[0].get();
  return work;
}

void Peers::post_receive(int peer, size_t bytes) {
  Incoming& packet = peers_.at(peer).posted.emplace_back();
  packet.data.resize(bytes);
  packet.work = pair_with(peer).start(/*outgoing=*/false, packet.data.data(), bytes, kPacketTag);
}

Handle Peers::send_over_gloo(int peer, int32_t kind, std::span<std::byte> data) {
  auto work = pair_with(peer).start(/*outgoing=*/true, data.data(), data.size(), kPacketTag);
  const Envelope envelope{kind, static_cast<uint32_t>(data.size())};
  sockets_->send(peer, kOverGloo, std::as_bytes(std::span(&envelope, 1)));
  return work;
}

// A packet to a rank that has gone may vanish. One that cannot reach a rank which may be alive
// fails all messages, or its send would seem to have succeeded.
void Peers::post(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  const Lock lock(mutex_);
  if (is_closed_) return;
  // The first handshakes go over gloo too, which connects the pair or finds why that fails.
  const std::shared_ptr<Pair>& pair = contact(peer).pair;
  const bool connects = kind == Packet::kHandshake && (!pair || pair->is_connecting());
  if (kind != Packet::kMessage && !connects) return sockets_->send(peer, kind, data);
  const auto packet = std::make_shared<std::vector<std::byte>>(data.begin(), data.end());
  const auto conclude = [this, peer, packet](Failure loss) {
    if (const Lock lock(mutex_); loss) {
      lose(peer, *loss);
      loss = peers_.at(peer).loss;
    }
    if (loss && loss->kind != Fault::kDisconnected) return fail(*loss);
    ++delivered_;
    wake_();
  };
  ++posted_;
  sends_.add(peer, send_over_gloo(peer, kind, *packet), conclude);
  if (peers_.at(peer).loss) sends_.abandon(peer);
}

// A failure goes to all ranks, and any other notice only to the peers so far. Closing a socket may
// drop what is in it, so a rank that is about to close waits until the peers have read everything.
void Peers::announce(const Notice& notice) noexcept {
  const bool fails = notice.reason.has_value(), flushes = fails || notice.is_last();
  Lock lock(mutex_);
  if (is_closed_) return;
  for (int peer = 0; fails && peer < size_; ++peer) {
    if (peer != rank_) contact(peer);
  }
  notices_.push_back(notice.encode());
  is_leaving_ |= notice.is_last();
  for (auto& [peer, state] : peers_) {
    sockets_->send(peer, Packet::kNotice, notices_.back());
    if (state.loss || !flushes) continue;
    state.unanswered_flushes += state.pair ? interfaces_ : 1;
    if (!state.pair) sockets_->send(peer, kFlush);
    for (int i = 0; state.pair && i < interfaces_; ++i) {
      state.flushes.push_back(send_over_gloo(peer, kFlush, {&flush_byte_, 1}));
    }
  }
  if (!flushes) return;
  flushed_.wait_for(lock, fails ? 300ms : 3s, [&] {
    return std::ranges::all_of(peers_, [](const auto& entry) {
      return entry.second.loss || entry.second.unanswered_flushes == 0;
    });
  });
}

bool Peers::fetch(Packet& packet) {
  const Lock lock(mutex_);
  if (inbox_.empty() && failure_) throw_fault(*std::exchange(failure_, {}));
  if (inbox_.empty()) return false;
  packet = std::move(inbox_.front());
  inbox_.pop_front();
  return true;
}

// The thread cannot wait for gloo and for the sockets at once, so it takes them in turn.
void Peers::serve() {
  for (int most_milliseconds = -1;;) {
    std::vector<ControlSockets::Frame> frames = sockets_->receive(most_milliseconds);
    Lock lock(mutex_);
    if (is_closed_) return;
    // Losses go first, so that no thread starts to connect to a peer that has gone.
    std::ranges::stable_partition(frames, [](const ControlSockets::Frame& frame) {
      return frame.kind == ControlSockets::kClosed;
    });
    for (ControlSockets::Frame& frame : frames) take(std::move(frame));
    const bool has_waited = await_packet(lock);
    if (is_closed_) return;
    most_milliseconds = awaited_.empty() ? -1 : has_waited ? 0 : 2;
    const bool has_packets = !inbox_.empty();
    lock.unlock();
    if (has_packets) wake_();
  }
}

void Peers::take(ControlSockets::Frame frame) {
  auto& [peer, kind, data] = frame;
  Peer& state = contact(peer);
  if (kind == ControlSockets::kOpened) return;
  if (kind == ControlSockets::kClosed || kind == kNoPair) {
    return lose(
        peer,
        data.size() < Notice::kLeastBytes
            ? corruption(peer)
            : Notice::decode({peer, Packet::kNotice, data}).reason.value_or(corruption(peer)));
  }
  if (kind == kAddress) return pair_with(peer).add_address(std::move(data));
  if (kind == kFlushed) {
    --state.unanswered_flushes;
    return flushed_.notify_all();
  }
  if (kind == kOverGloo) {
    Envelope envelope{};
    if (data.size() == sizeof envelope) std::memcpy(&envelope, data.data(), sizeof envelope);
    if (envelope.bytes == 0 || envelope.bytes > longest_packet_) {
      return lose(peer, corruption(peer));
    }
    if (state.posted.empty()) post_receive(peer, envelope.bytes);
    state.incoming.splice(state.incoming.end(), state.posted, state.posted.begin());
    state.incoming.back().kind = envelope.kind;
    state.incoming.back().data.resize(envelope.bytes);
  } else {
    state.incoming.push_back({kind, std::move(data)});
  }
  if (state.incoming.size() == 1) deliver(peer);
}

// Passes on a peer's packets up to the first that is still with gloo.
void Peers::deliver(int peer) {
  std::list<Incoming>& incoming = peers_.at(peer).incoming;
  for (; !incoming.empty(); incoming.pop_front()) {
    auto& [kind, data, work] = incoming.front();
    if (work) return awaited_.push_back(peer);
    if (kind == kFlush) {
      sockets_->send(peer, kFlushed);
    } else {
      data.shrink_to_fit();
      inbox_.push_back({peer, static_cast<Packet::Kind>(kind), std::move(data)});
    }
    // Two receives stay posted, since the peer may send again before it has heard of a new one.
    const bool expects_more = kind <= Packet::kHandshake && incoming.size() == 1 && !is_leaving_;
    while (expects_more && peers_.at(peer).posted.size() < 2) post_receive(peer, longest_packet_);
  }
}

// Waits a moment for one packet. Returns false if all that are awaited need a pair to connect
// first, for which the sockets must be served.
bool Peers::await_packet(Lock& lock) {
  const auto next = std::ranges::find_if(
      awaited_, [&](int peer) { return !peers_.at(peer).pair->is_connecting(); });
  if (next == awaited_.end()) return false;
  const int peer = *next;
  awaited_.erase(next);
  Peer& state = peers_.at(peer);
  Incoming& first = state.incoming.front();
  bool is_done = false;
  Failure error;
  lock.unlock();
  try {
    is_done = wait_a_moment(*first.work);
  } catch (const std::exception& thrown) {
    error = explain_loss(peer, thrown);
  }
  lock.lock();
  if (is_done) first.work.reset();
  if (error) lose(peer, *error);
  if (error || (first.work && state.loss && Clock::now() > state.lost_at + kLastDataGrace)) {
    state.incoming.remove_if([](const Incoming& packet) { return packet.work.defined(); });
  }
  deliver(peer);
  return true;
}

}  // namespace densecoll::gloo
