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
  network.exchange_ = exchange_;
  network.futex_ = futex_ = &shared_memory->futex();
  network.completed_ = completed_ = shared_memory->completed_;
  *completed_ = 0;
  carrier_ = &network;
}

void HostConnection::set_exchange(std::shared_ptr<HeaderExchange> exchange) {
  exchange_ = std::move(exchange);
  next_header_ = exchange_->own_header();
  capabilities_.inlined = exchange_->limits();
}

bool HostConnection::send_header_ahead() {
  if (!exchange_ || size() == 1) return false;
  exchange_->start(*this, 0, nullptr);
  return is_header_ahead_ = true;
}

// A rank that comes late finds the header of one that has given up. Over MPI it must not go on
// alone into a transfer, which only the watchdog could end. MPI works through a backlog a message
// or so per call, so after a pause it takes several looks to be sure that no rank has given up.
void HostConnection::exchange_headers(int64_t inline_bytes, const InlineReducer* reducer) {
  if (!std::exchange(is_header_ahead_, false)) exchange_->start(*this, inline_bytes, reducer);
  merged_ = exchange_->finish(*this, reducer, headers_);
  if (!limits_.polled) return control().check(begun());
  const Clock::time_point now = Clock::now();
  const bool has_paused = now - std::exchange(last_exchange_, now) > std::chrono::milliseconds(1);
  const int looks = has_paused ? 8 + std::min(2 * size(), 56) : inline_bytes == 0;
  for (int look = 0; look < looks; ++look) control().check(begun());
  if (looks > 0) control().await_failure_detector(begun());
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
