#include "transport/gloo/gloo_connection.h"

#include <array>

#include "base/backoff.h"
#include "base/watchdog.h"
#include "transport/gloo/peers.h"

namespace densecoll::gloo {
namespace {

using namespace std::chrono_literals;

// The time that a peer's notice gets, once its connection is seen to have closed.
constexpr auto kNoticeGrace = 100ms;

class GlooConnection final : public HostConnection {
 public:
  GlooConnection(c10::intrusive_ptr<c10d::Backend> prototype, int listener, int rank, int size,
                 const std::vector<Endpoint>& endpoints, int64_t workspace_bytes)
      : HostConnection(rank, size,
                       {.name = "gloo",
                        .lane_bytes = lane_bytes_within(
                            workspace_bytes - message_bytes_of(workspace_bytes), size),
                        .chunk_bytes = 2 << 20},
                       MessageLimits::within(workspace_bytes, size, /*polled=*/false)),
        workspace_(2 * capabilities().lane_bytes),
        peers_(
            std::move(prototype), listener, rank, endpoints,
            kPacketHeaderBytes + message_limits().inline_bytes, [this] { futex().wake(); },
            packets_posted_, packets_delivered_) {
    set_exchange(
        std::make_shared<HeaderExchange>(Topology::regular(size, 1), rank, workspace_bytes));
  }
  ~GlooConnection() override { leave_all(); }

  std::byte* acquire(Channel lane, int64_t bytes) override {
    if (!arena_.has_memory()) arena_ = Arena(workspace_.get());
    return arena_.acquire(lane, bytes);
  }
  void release(Channel lane) override { arena_.release(lane); }

  void start(Channel channel, std::span<Transfer> transfers) override {
    if (channel >= kFirstSendSlot) return start_slot(channel, transfers.front());
    const Tag tag = channel == kHeaderChannel ? kHeaderTag : kCollectiveTag;
    for (Transfer& transfer : transfers) {
      const bool is_posted = tag == kHeaderTag && !transfer.outgoing;
      works_[channel].push_back(is_posted ? peers_.receive_header(transfer)
                                          : peers_.start(transfer, tag));
    }
  }

  void wait(Channel channel, std::span<Transfer> transfers) override {
    if (channel != kHeaderChannel) context().check();
    for (size_t i = 0; i < transfers.size(); ++i) {
      const int peer = transfers[i].peer;
      const auto is_done = [&] { return wait_a_moment(*works_[channel][i]); };
      const Clock::time_point start = Clock::now();
      for (Clock::duration last_alive{}; !explaining(peer, is_done);) {
        const Clock::duration waited = Clock::now() - start;
        control().check(begun());
        const Failure loss = peers_.loss_of(peer);
        if (!loss) last_alive = waited;
        if (waited > last_alive + kLastDataGrace) throw_loss(*loss);
        if (context().overdue(waited)) context().time_out(blame(peer, channel));
      }
    }
    works_[channel].clear();
  }

  void start_threads() override {
    if (size() == 1) return;
    peers_.start_thread();
    sends_.start();
    receives_.start();
  }
  bool test(Channel slot) override { return is_done_[slot]; }

  // gloo lets go of a transfer's memory when its handle is dropped, and that stalls the connection.
  // So the notice goes first. Once both services have ended in failure, the connections close,
  // unless the notice has not reached the peers that this rank lacks the descriptors for.
  void leave(Service service, const Failure& reason) noexcept override {
    HostConnection::leave(service, reason);
    if (service == kCollectives) {
      for (std::vector<Handle>& works : works_) works.clear();
    } else {
      sends_.stop();
      receives_.stop();
    }
    if (reason && !peers_.is_short()) has_failed_ = true;
    const uint8_t left = left_ |= service;
    if (has_failed_ && left == kAllServices && !is_closed_.exchange(true)) {
      peers_.close();
    }
  }

 private:
  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data) override {
    peers_.post(peer, kind, data);
    return true;
  }
  bool fetch(Packet& packet) override { return peers_.fetch(packet); }
  void announce(const Notice& notice) noexcept override { peers_.announce(notice); }
  Failure loss_of(int peer) override { return peers_.loss_of(peer); }

  // Sends and receives have a thread each, since a peer sends a chunk only once it has seen a send
  // end.
  void start_slot(Channel slot, const Transfer& chunk) {
    is_done_[slot] = false;
    const auto conclude = [this, slot](const Failure& failure) {
      if (failure) return peers_.fail(*failure);
      is_done_[slot] = true;
      futex().wake();
    };
    (chunk.outgoing ? sends_ : receives_).add(chunk.peer, peers_.start(chunk, kSlotTag), conclude);
  }

  template <class Action>
  std::invoke_result_t<Action> explaining(int peer, const Action& action) {
    try {
      return action();
    } catch (const std::exception& error) {
      throw_loss(peers_.loss_of(peer).value_or(explain_loss(peer, error)));
    }
  }

  // A connection also closes when its rank gives up, and then a notice says why.
  [[noreturn]] void throw_loss(const Fault& loss) {
    for (Backoff backoff({}); backoff.pause() < kNoticeGrace;) control().check(begun());
    throw_fault(control().failure().value_or(loss));
  }

  // Ranks that have completed the collective do not answer the failure detector either.
  std::string blame(int awaited, Channel channel) {
    const std::vector<int> absent = control().find_absent(begun());
    if (channel == kHeaderChannel) return never_arrived(absent);
    return stopped_midway(std::ranges::binary_search(absent, awaited) ? std::vector{awaited}
                                                                      : absent);
  }

  HostMemory workspace_;
  Arena arena_;
  std::array<std::vector<Handle>, kFirstSendSlot> works_;
  Peers peers_;

  // These three publish that a service no longer uses the backend.
  std::atomic<uint8_t> left_{0};
  std::atomic<bool> has_failed_{false};
  std::atomic<bool> is_closed_{false};
  std::array<std::atomic<bool>, kChannels> is_done_{};  // Publishes that gloo is done with a slot.
  Waiter sends_, receives_;
};

}  // namespace

std::shared_ptr<HostConnection> connect(c10::intrusive_ptr<c10d::Backend> prototype, int listener,
                                        int rank, const std::vector<Endpoint>& endpoints,
                                        int64_t workspace_bytes) {
  start_watchdog();
  return std::make_shared<GlooConnection>(std::move(prototype), listener, rank, endpoints.size(),
                                          endpoints, workspace_bytes);
}

}  // namespace densecoll::gloo
