#include "transport/host_connection.h"

#include <utility>

namespace densecoll {

HostConnection::HostConnection(int rank, int size, const Capabilities& capabilities,
                               const MessageLimits& limits, bool threaded)
    : Connection(rank, size, capabilities),
      limits_(limits),
      threaded_(threaded),
      control_(*this, rank, size) {
  headers_.resize(size);
}

void HostConnection::synchronize(Timeout timeout) {
  Cancellation cancellation;
  const OperationContext context{"set-up", 0, "", rank(), timeout, cancellation};
  begin(context);
  try {
    exchange_headers(0);
  } catch (const std::exception& error) {
    leave(kCollectives, fault_of(error));  // Or the peers would hear only that this rank has left.
    throw;
  }
  finish();
}

void HostConnection::adopt(const std::shared_ptr<HostConnection>& shared_memory,
                           HostConnection& network) {
  shared_memory->whole_ = network.whole_ = this;
  network.segment_ = shared_memory;
  network.records_ = records_;
  network.futex_ = futex_ = &shared_memory->futex();
  network.completed_ = completed_ = shared_memory->completed_;
  *completed_ = 0;
  carrier_ = &network;
}

void HostConnection::allocate_headers(int64_t inline_bytes) {
  records_ = std::make_shared<HeaderRecords>(size(), inline_bytes);
  next_header_ = records_->own_header();
}

void HostConnection::exchange_headers(int64_t inline_bytes) {
  if (!flat_) flat_ = Topology::regular(size(), 1);
  records_->begin(inline_bytes);
  gather_records(*flat_);
  finish_headers(*flat_);
}

// Each step doubles the hosts whose records a leader holds. A receive may be longer than its send.
void HostConnection::gather_records(const Topology& topology) {
  const int host = topology.host_of(rank());
  const auto leader = [&](int shift) { return topology.ranks_on(topology.after(host, shift))[0]; };
  const auto ranks_on = [&](int first_shift, int hosts) {
    int ranks = 0;
    for (int shift = first_shift; shift < first_shift + hosts; ++shift) {
      ranks += std::ssize(topology.ranks_on(topology.after(host, shift)));
    }
    return ranks;
  };
  for (int held = 1; held < topology.hosts(); held *= 2) {
    const int hosts = std::min(held, topology.hosts() - held), coming = ranks_on(held, hosts);
    const std::span<std::byte> sent = records_->first(ranks_on(0, hosts));
    const std::span<std::byte> room = records_->room_for(coming);
    Transfer step[] = {{leader(-held), /*outgoing=*/true, sent.data(), std::ssize(sent)},
                       {leader(held), /*outgoing=*/false, room.data(), std::ssize(room)}};
    start(kHeaderChannel, step);
    wait(kHeaderChannel, step);
    records_->accept(coming, leader(held));
  }
  control().check(begun());  // A rank that comes late finds the header of one that has given up.
}

// Over MPI, a rank that comes late must not go on alone into a transfer, which only the watchdog
// could end. MPI works through a backlog a message or so per call, so after a pause it takes
// several looks to be sure that no rank has given up.
void HostConnection::finish_headers(const Topology& topology) {
  for (int shift = 0, place = 0; shift < topology.hosts(); ++shift) {
    for (int peer : topology.ranks_on(topology.after(topology.host_of(rank()), shift))) {
      headers_[peer] = records_->header(place++);
    }
  }
  if (!limits_.polled) return;
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_exchange_, now) > std::chrono::milliseconds(1)) {
    for (int looks = 8 + std::min(2 * size(), 56); looks > 0; --looks) control().check(begun());
  }
  control().await_failure_detector(begun());
}

// The notice names the first collective that this rank will not complete, since a peer may still be
// finishing the one before.
void HostConnection::leave(Service service, const Failure& reason) noexcept {
  control().end(service, reason, service == kCollectives ? first_incomplete() : 0);
}

void HostConnection::leave_all() noexcept {
  if (is_part()) return;
  Failure none;  // GCC 12 takes a temporary one for uninitialized.
  for (Service service : {kMessages, kCollectives}) HostConnection::leave(service, none);
}

}  // namespace densecoll
