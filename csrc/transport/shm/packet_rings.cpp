#include "transport/shm/packet_rings.h"

#include <cstring>
#include <utility>

namespace densecoll::shm {
namespace {

// Precedes each packet's data in a ring.
struct Frame {
  uint32_t bytes;
  Packet::Kind kind;
};

// Positions only ever grow.
class Ring {
 public:
  Ring(const Peers& peers, int sender, int receiver)
      : data_(peers.at<std::byte>(peers.layout.ring(sender, receiver))),
        bytes_(peers.layout.ring_bytes()) {}

  void write(uint64_t& position, std::span<const std::byte> from) const {
    const size_t first = std::min(from.size(), bytes_ - position % bytes_);
    std::ranges::copy(from.first(first), data_ + position % bytes_);
    std::ranges::copy(from.subspan(first), data_);
    position += from.size();
  }
  void read(uint64_t& position, std::span<std::byte> into) const {
    const size_t first = std::min(into.size(), bytes_ - position % bytes_);
    std::copy_n(data_ + position % bytes_, first, into.begin());
    std::copy_n(data_, into.size() - first, into.begin() + first);
    position += into.size();
  }

 private:
  std::byte* const data_;
  const size_t bytes_;
};

}  // namespace

bool PacketRings::post(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  const SegmentLayout& layout = peers_.layout;
  Positions& at = positions_[peer];
  const Frame frame{static_cast<uint32_t>(data.size()), kind};
  const auto fits = [&] {
    return std::cmp_less_equal(at.written + sizeof frame + data.size() - at.known_read,
                               layout.ring_bytes());
  };
  if (!fits()) at.known_read = peers_.at<Counter>(layout.read_from(peers_.rank))[peer].load();
  if (!fits()) return false;
  if (at.written == 0) {
    peers_.segment->commit(peers_.at<void>(layout.ring(peers_.rank, peer)), layout.ring_bytes());
  }
  const Ring ring(peers_, peers_.rank, peer);
  ring.write(at.written, std::as_bytes(std::span(&frame, 1)));
  ring.write(at.written, data);
  peers_.at<Counter>(layout.written_for(peer))[peers_.rank].store(at.written);
  peers_.state(peer).packets.wake();
  return true;
}

void PacketRings::announce(const Notice& notice) {
  RankState& mine = peers_.state(peers_.rank);
  const std::vector<std::byte> bytes = notice.encode();
  auto& place = mine.notices[notices_written_];
  place.bytes = bytes.size();
  std::ranges::copy(bytes, place.data);
  mine.notice_count = ++notices_written_;
  ++peers_.group().notices;
  for (int peer = 0; peer < peers_.size; ++peer) {
    if (notice.first_incomplete != 0) peers_.state(peer).progress.wake();
    if (notice.reason) peers_.state(peer).packets.wake();
  }
}

bool PacketRings::fetch_notice(Packet& packet) {
  const uint64_t notices = peers_.group().notices;
  if (notices == notices_seen_) return false;
  for (int peer = 0; peer < peers_.size; ++peer) {
    uint64_t& read = positions_[peer].notices_read;
    const RankState& theirs = peers_.state(peer);
    if (peer == peers_.rank ||
        read >= std::min<uint64_t>(theirs.notice_count, Notice::kMostPerRank))
      continue;
    const auto& notice = theirs.notices[read++];
    const size_t bytes = std::min<size_t>(notice.bytes, sizeof notice.data);
    packet = {peer, Packet::kNotice, {notice.data, notice.data + bytes}};
    return true;
  }
  notices_seen_ = notices;
  return false;
}

bool PacketRings::fetch(Packet& packet) {
  if (fetch_notice(packet)) return true;
  const Counter* const counters = peers_.at<Counter>(peers_.layout.written_for(peers_.rank));
  for (int looks = 0; looks < peers_.size; ++looks) {
    const int peer = std::exchange(next_, (next_ + 1) % peers_.size);
    const uint64_t written = counters[peer].load();
    if (written == positions_[peer].read) continue;
    take(peer, written, packet);
    return true;
  }
  return false;
}

void PacketRings::take(int peer, uint64_t written, Packet& packet) {
  const uint64_t capacity = peers_.layout.ring_bytes();
  const uint64_t unread = written - positions_[peer].read;
  uint64_t read = positions_[peer].read;
  const Ring ring(peers_, peer, peers_.rank);
  Frame frame;
  ring.read(read, std::as_writable_bytes(std::span(&frame, 1)));
  if (frame.bytes > capacity || frame.bytes + sizeof frame > unread)
    throw_corrupt(peers_.group_ranks[peer]);
  packet.sender = peer;
  packet.kind = frame.kind;
  packet.data.resize(frame.bytes);
  ring.read(read, packet.data);
  positions_[peer].read = read;
  peers_.at<Counter>(peers_.layout.read_from(peer))[peers_.rank].store(read);
  // Packets are far shorter than a ring, so the sender of an emptier one is not waiting for room.
  if (unread > capacity / 4) peers_.state(peer).packets.wake();
}

}  // namespace densecoll::shm
