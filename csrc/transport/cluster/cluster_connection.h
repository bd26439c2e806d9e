#pragma once

#include <memory>

#include "transport/host_connection.h"
#include "transport/shm/shm_connection.h"

namespace densecoll {

// A connection for a group on several hosts. Headers, packets and slots go through shared memory to
// the peers on this host, and over a network to the others. The lanes are the network's, and a
// two-level algorithm finds those of shared memory at local().
class ClusterConnection final : public HostConnection {
 public:
  // `local` joins the ranks of this host, in the topology's order, and `network` all ranks. Both
  // were made with this workspace, and are used only through the new connection from now on.
  ClusterConnection(Topology topology, std::shared_ptr<shm::ShmConnection> local,
                    std::shared_ptr<HostConnection> network, int64_t workspace_bytes);
  ~ClusterConnection() override { leave_all(); }

  // The capabilities are the same over either network, and refer to the topology.
  static Capabilities capabilities_for(const Topology& topology, int64_t workspace_bytes);

  std::byte* acquire(Channel channel, int64_t bytes) override;
  void start(Channel channel, std::span<Transfer> transfers) override;
  void wait(Channel channel, std::span<Transfer> transfers) override {
    network_->wait(channel, transfers);
  }
  void release(Channel channel) override { network_->release(channel == kScratch ? 0 : channel); }

  void start_threads() override { network_->start_threads(); }
  bool test(Channel slot) override { return network_->test(slot); }
  bool can_read(int peer, int64_t bytes) const override;
  bool read(int peer, uint64_t address, std::span<std::byte> into) override;
  void leave(Service service, const Failure& reason) noexcept override;

 private:
  bool post(int peer, Packet::Kind kind, std::span<const std::byte> data) override;
  bool fetch(Packet& packet) override;
  bool flush() override { return network_->flush(); }
  void announce(const Notice& notice) noexcept override;
  Failure loss_of(int peer) override;

  bool is_local(int peer) const { return topology_.share_host(rank(), peer); }
  std::span<const int> local_ranks() const { return topology_.ranks_on(topology_.host_of(rank())); }

  const Topology topology_;
  const std::string name_;
  const std::shared_ptr<HostConnection> shm_;
  const std::shared_ptr<HostConnection> network_;
  // The host's ranks have had this rank's last notice. Publishes nothing but itself.
  std::atomic<bool> has_told_host_{false};
  std::atomic<bool> has_announced_failure_{false};  // Publishes nothing but itself.
};

}  // namespace densecoll
