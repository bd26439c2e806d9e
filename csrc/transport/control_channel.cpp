#include "transport/control_channel.h"

#include <cstring>
#include <utility>

#include "base/backoff.h"
#include "transport/host_connection.h"

namespace densecoll {
namespace {

// So that a flood of packets does not keep a caller from returning.
constexpr int kMostPacketsPerPoll = 1024;

// A notice on the wire. The words of its reason follow, and there are none without a reason.
struct NoticeHead {
  uint64_t ended;
  uint64_t first_incomplete;
  uint32_t cause_at;
  uint16_t kind;
  uint16_t is_relayed;
};
static_assert(sizeof(NoticeHead) + kLongestReason == Notice::kMostBytes);

}  // namespace

std::vector<std::byte> Notice::encode() const {
  const Fault fault = reason.value_or(Fault(""));
  const NoticeHead head{ended, first_incomplete, fault.cause_at, fault.kind, fault.is_relayed};
  const size_t length = std::min<size_t>(fault.words.size(), kLongestReason);
  std::vector<std::byte> bytes(sizeof head + length);
  std::memcpy(bytes.data(), &head, sizeof head);
  std::memcpy(bytes.data() + sizeof head, fault.words.data(), length);
  return bytes;
}

Notice Notice::decode(const Packet& packet) {
  NoticeHead head;
  if (packet.data.size() < sizeof head) throw_corrupt(packet.sender);
  std::memcpy(&head, packet.data.data(), sizeof head);
  const auto* const text = reinterpret_cast<const char*>(packet.data.data());
  Fault fault({text + sizeof head, text + packet.data.size()}, static_cast<Fault::Kind>(head.kind));
  fault.is_relayed = head.is_relayed;
  fault.cause_at = head.cause_at;
  return {head.ended, head.first_incomplete, fault.words.empty() ? Failure() : fault};
}

ControlChannel::ControlChannel(HostConnection& connection, int rank, int size)
    : connection_(connection), peers_(size) {
  peers_[rank].is_present = peers_[rank].knows_we_are_present = true;
}

// Nothing may follow the last notice.
bool ControlChannel::post(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  const Lock lock(mutex_);
  return ended_ == kAllServices || connection_.post(peer, kind, data);
}

bool ControlChannel::is_flushed() {
  const Lock lock(mutex_);
  return connection_.flush();
}

// Returns true at the progress engine's first packet, and deals with all others on the way. If
// packets cannot be received, that fails messages and call checks, but collectives may still
// complete.
bool ControlChannel::receive(Packet& packet) {
  try {
    while (connection_.fetch(packet)) {
      if (packet.kind == Packet::kMessage || packet.kind == Packet::kHandshake) return true;
      if (packet.kind == Packet::kNotice) note(packet.sender, Notice::decode(packet));
      if (packet.kind == Packet::kPresent) peers_[packet.sender].is_present = has_timed_out_ = true;
      if (packet.kind == Packet::kCallCheck) call_checks_.push_back(std::exchange(packet, {}));
    }
  } catch (const std::exception& error) {
    if (!failure_) failure_ = fault_of(error);
  }
  return false;
}

void ControlChannel::poll() {
  Packet packet;
  for (int count = 0; count < kMostPacketsPerPoll && receive(packet); ++count) {
    if (!(ended_ & kMessages)) messages_.push_back(std::exchange(packet, {}));
  }
}

void ControlChannel::note(int sender, const Notice& notice) {
  const bool fails = notice.reason.has_value();
  const Fault why = fails ? gave_up(*notice.reason) : has_left(sender);
  if (!fails) peers_[sender].ended |= notice.ended;
  if (fails && !failure_) failure_ = why;
  is_failure_announced_ |= fails;
  Ending& first = fails ? first_failure_ : first_departure_;
  if (notice.first_incomplete != 0 && notice.first_incomplete < first.collective) {
    first = {notice.first_incomplete, why};
  }
}

bool ControlChannel::fetch_message(Packet& packet) {
  const Lock lock(mutex_);
  if (!messages_.empty()) {
    packet = std::move(messages_.front());
    messages_.pop_front();
    return true;
  }
  if (receive(packet)) return true;
  if (failure_) throw_fault(*failure_);
  return false;
}

std::vector<Packet> ControlChannel::fetch_call_checks() {
  const Lock lock(mutex_);
  poll();
  connection_.flush();
  return std::exchange(call_checks_, {});
}

// A failure that all ranks have been told of is not passed on, or P ranks would send P^2 notices.
// A rank that lacks descriptors cannot tell them all. Failed collectives take the other services
// with them.
void ControlChannel::end(Service service, const Failure& reason,
                         uint64_t first_incomplete) noexcept {
  const Lock lock(mutex_);
  if (ended_ & service) return;
  const bool fails = reason.has_value();
  const bool is_known = service == kCollectives ? first_failure_.collective <= first_incomplete
                                                : is_failure_announced_;
  ended_ |= fails && service == kCollectives ? kAllServices : service;
  if (ended_ & kMessages) messages_.clear();
  if (fails && !failure_) failure_ = reason;
  is_failure_announced_ |= fails;
  if (!fails || !is_known || reason->kind == Fault::kNoDescriptors) {
    connection_.announce({ended_, first_incomplete, reason});
  }
}

void ControlChannel::tell(HostConnection& part, const Notice& notice) noexcept {
  const Lock lock(mutex_);
  part.announce(notice);
}

Failure ControlChannel::failure() {
  const Lock lock(mutex_);
  poll();
  return failure_;
}

// A rank sends its notice before it exits, so the notices are read after the test for death. A rank
// that has given up has not left, and failure() says why.
Failure ControlChannel::fate(int peer, Service service) {
  const Lock lock(mutex_);
  Failure death = connection_.loss_of(peer);
  poll();
  return peers_[peer].ended & service ? Failure(has_left(peer)) : std::move(death);
}

void ControlChannel::say_present(int peer) {
  bool& knows = peers_[peer].knows_we_are_present;
  knows = knows || connection_.post(peer, Packet::kPresent, {});
}

// A rank that gave up in a later collective has done its part of this one.
void ControlChannel::check(uint64_t collective) {
  const Lock lock(mutex_);
  poll();
  for (const Ending* ending : {&first_failure_, &first_departure_}) {
    if (ending->collective <= collective) throw_fault(*ending->why);
  }
  for (int peer = 0; has_timed_out_ && peer < std::ssize(peers_); ++peer) {
    if (peers_[peer].is_present) say_present(peer);
  }
}

std::vector<int> ControlChannel::find_absent(uint64_t collective) {
  std::vector<int> absent;
  Backoff backoff({});
  do {
    check(collective);
    const Lock lock(mutex_);
    absent.clear();
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      say_present(peer);
      if (!peers_[peer].is_present) absent.push_back(peer);
    }
  } while (!absent.empty() && backoff.pause() < patience());
  return absent;
}

void ControlChannel::await_failure_detector(uint64_t collective) {
  if (const Lock lock(mutex_); !has_timed_out_) return;
  for (Backoff backoff({}); backoff.pause() < 2 * patience();) check(collective);
  throw_fault(gave_up({"it reached its timeout before this rank arrived.", Fault::kTimeout}));
}

}  // namespace densecoll
