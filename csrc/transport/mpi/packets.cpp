#include "transport/mpi/packets.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/header_exchange.h"

namespace densecoll::mpi {
namespace {

constexpr int kMostUnfinishedPerPeer = 64;
// About where MPIs stop sending eagerly. A longer message would need its sender's help to arrive.
constexpr size_t kFragmentBytes = (8 << 10) + kPacketHeaderBytes;

}  // namespace

Packets::Packets(std::shared_ptr<Communicator> communicator, int64_t longest)
    : communicator_(std::move(communicator)),
      mpi_(communicator_->library()),
      longest_(std::max<int64_t>(longest, Notice::kMostBytes)),
      peers_(communicator_->size()) {
  for (HeaderStep& step : header_steps(communicator_->rank(), communicator_->size())) {
    step.to.push_back(step.from);
    for (int peer : step.to) peers_[peer].is_neighbour = peers_[peer].is_subscriber = true;
  }
}

void Packets::send(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  for (bool is_first = true; is_first || !data.empty(); is_first = false) {
    const std::span<const std::byte> fragment = data.first(std::min(data.size(), kFragmentBytes));
    data = data.subspan(fragment.size());
    const Frame frame{communicator_->rank(), kind, int32_t(fragment.size()), is_first,
                      data.empty()};
    Outgoing sent{peer, std::vector<std::byte>(sizeof frame + fragment.size())};
    std::memcpy(sent.data.data(), &frame, sizeof frame);
    std::ranges::copy(fragment, sent.data.begin() + sizeof frame);
    mpi_.check(mpi_.Isend(sent.data.data(), sent.data.size(), mpi_.byte, peer, kPacketTag,
                          communicator_->handle(), &sent.request),
               "MPI_Isend");
    outgoing_.push_back(std::move(sent));
    ++peers_[peer].unfinished_sends;
  }
}

void Packets::add_subscriber(int peer) {
  if (std::exchange(peers_[peer].is_subscriber, true)) return;
  for (const std::vector<std::byte>& notice : notices_) send(peer, Packet::kNotice, notice);
}

void Packets::subscribe(int peer) {
  if (!peers_[peer].is_subscriber) post(peer, Packet::kSubscribe, {});
}

bool Packets::post(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  if (peers_[peer].has_left) return true;
  if (peers_[peer].unfinished_sends >= kMostUnfinishedPerPeer) return false;
  send(peer, kind, data);
  add_subscriber(peer);
  return true;
}

bool Packets::flush() {
  std::erase_if(outgoing_, [&](Outgoing& packet) {
    if (!mpi_.test(packet.request)) return false;
    --peers_[packet.peer].unfinished_sends;
    return true;
  });
  return outgoing_.empty();
}

// A receive is posted only for a message that has arrived, so none is left to be cancelled.
std::optional<Packets::Frame> Packets::receive() {
  if (receiving_ == 0) {
    std::optional<Handle> message = communicator_->match(kPacketTag);
    if (!message) return std::nullopt;
    incoming_.resize(sizeof(Frame) + kFragmentBytes);
    mpi_.check(mpi_.Imrecv(incoming_.data(), incoming_.size(), mpi_.byte, &*message, &receiving_),
               "MPI_Imrecv");
  }
  if (!mpi_.test(receiving_)) return std::nullopt;
  receiving_ = 0;
  Frame frame;
  std::memcpy(&frame, incoming_.data(), sizeof frame);
  if (frame.sender < 0 || frame.sender >= std::ssize(peers_) ||
      size_t(frame.bytes) > kFragmentBytes ||
      (frame.is_first ? 0 : std::ssize(peers_[frame.sender].fragments)) + frame.bytes > longest_) {
    throw std::runtime_error("a corrupt message arrived over MPI.");
  }
  std::vector<std::byte>& fragments = peers_[frame.sender].fragments;
  if (frame.is_first) fragments.clear();
  const std::byte* const data = &incoming_[sizeof frame];
  fragments.insert(fragments.end(), data, data + frame.bytes);
  return frame;
}

bool Packets::fetch(Packet& packet) {
  Frame frame{};
  while (!frame.is_last) {
    const std::optional<Frame> next = receive();
    if (!next) return false;
    frame = *next;
  }
  packet.sender = frame.sender;
  packet.kind = frame.kind;
  packet.data.swap(peers_[frame.sender].fragments);  // Both buffers are reused.
  if (frame.kind == Packet::kNotice) {
    const Notice notice = Notice::decode(packet);
    if (notice.reason.has_value()) communicator_->retire();
    peers_[frame.sender].has_left |= notice.is_last();
  }
  if (!communicator_->retired()) add_subscriber(frame.sender);
  return true;
}

// A rank that has left is told of a failure too, so that it keeps the communicator.
void Packets::announce(const Notice& notice) noexcept {
  const bool fails = notice.reason.has_value();
  if (fails) communicator_->retire();
  try {
    notices_.push_back(notice.encode());
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer == communicator_->rank() || !(fails || peers_[peer].is_subscriber)) continue;
      send(peer, Packet::kNotice, notices_.back());
    }
  } catch (const std::exception&) {  // The other ranks are left to their timeouts.
    communicator_->retire();
  }
}

// After a failure, messages may arrive at any time, and sends may never be received.
Departure Packets::depart() noexcept {
  try {
    for (Packet unwanted; fetch(unwanted);) {
    }
    if (communicator_->retired()) {
      for (Outgoing& packet : outgoing_) {
        if (packet.request != 0) mpi_.Request_free(&packet.request);
        packet.request = 0;
      }
      return Departure::kListening;
    }
    const auto is_awaited = [&](bool Peer::* role) {
      return std::ranges::any_of(peers_, [&](const Peer& p) { return p.*role && !p.has_left; });
    };
    if (!flush() || is_awaited(&Peer::is_neighbour)) return Departure::kUnderWay;
    return receiving_ != 0 || is_awaited(&Peer::is_subscriber) ? Departure::kListening
                                                               : Departure::kComplete;
  } catch (const std::exception&) {
    communicator_->retire();
    return Departure::kListening;
  }
}

}  // namespace densecoll::mpi
