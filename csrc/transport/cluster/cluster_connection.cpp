#include "transport/cluster/cluster_connection.h"

#include <cstring>

namespace densecoll {

// The least scratch has a cache line for each of an algorithm's nine buffers and for each rank of a
// host, with enough to spare that the ranks' lines may take a quarter of it.
Capabilities ClusterConnection::capabilities_for(const Topology& topology,
                                                 int64_t workspace_bytes) {
  const int64_t lane_bytes =
      lane_bytes_within(workspace_bytes - message_bytes_of(workspace_bytes), topology.size());
  return {
      .name = "cluster",
      .lane_bytes = lane_bytes,
      .chunk_bytes = 1 << 20,
      .inlined = HeaderExchange::limits_within(workspace_bytes, topology.size()),
      .topology = &topology,
      .scratch_bytes = std::max(lane_bytes, (10 + 2 * topology.most_ranks()) * kBufferAlignment)};
}

ClusterConnection::ClusterConnection(Topology topology, std::shared_ptr<shm::ShmConnection> local,
                                     std::shared_ptr<HostConnection> network,
                                     int64_t workspace_bytes)
    : HostConnection(network->rank(), network->size(), {}, network->message_limits(),
                     network->is_threaded()),
      topology_(std::move(topology)),
      name_((topology_.most_ranks() > 1 ? "shm+" : "") + std::string(network->capabilities().name)),
      shm_(local),
      network_(std::move(network)) {
  capabilities_ = capabilities_for(topology_, workspace_bytes);
  capabilities_.name = name_;
  local_ = shm_.get();
  sent_to_other_hosts_ = std::make_shared<LinkTraffic>();
  set_exchange(std::make_shared<HeaderExchange>(topology_, rank(), workspace_bytes, shm_.get(),
                                                local->bundles()));
  adopt(shm_, *network_);
  // loss_of() also subscribes to a peer's notices. A leader needs those of the leaders that it
  // exchanges headers with, to see them leave the group.
  for (int partner : exchange_->partners()) network_->loss_of(partner);
}

// The scratch is the network's workspace, which a two-level algorithm has no other use for.
std::byte* ClusterConnection::acquire(Channel channel, int64_t bytes) {
  if (channel >= kFirstSendSlot) return shm_->acquire(channel, bytes);
  return network_->acquire(channel == kScratch ? 0 : channel, bytes);
}

void ClusterConnection::start(Channel channel, std::span<Transfer> transfers) {
  if (channel >= kFirstSendSlot && is_local(transfers.front().peer)) {
    Transfer chunk = transfers.front();
    chunk.peer = topology_.local_rank(chunk.peer);
    shm_->start(channel, {&chunk, 1});
    transfers.front().data = chunk.data;
    return;
  }
  for (const Transfer& send : transfers) {
    if (channel >= kFirstSendSlot || !send.outgoing || is_local(send.peer)) continue;
    sent_to_other_hosts_->messages += 1;
    sent_to_other_hosts_->bytes += send.bytes;
  }
  network_->start(channel, transfers);
}

bool ClusterConnection::can_read(int peer, int64_t bytes) const {
  return is_local(peer) && shm_->can_read(topology_.local_rank(peer), bytes);
}

bool ClusterConnection::read(int peer, uint64_t address, std::span<std::byte> into) {
  return shm_->read(topology_.local_rank(peer), address, into);
}

// The control channel does not repeat a failure that another rank has announced. But the ranks of
// this host may be waiting for this one in shared memory, and hear of it sooner there.
void ClusterConnection::leave(Service service, const Failure& reason) noexcept {
  network_->leave(service, reason);
  if (service == kCollectives && reason && !has_told_host_) {
    control().tell(*shm_, {kAllServices, first_incomplete(), reason});
    has_told_host_ = true;
  }
  // A rank that is reading a message from this one's memory must know before that is reused.
  if (service == kMessages && reason && !has_told_host_ && !has_announced_failure_) {
    control().tell(*shm_, {kMessages, 0, reason});
  }
}

void ClusterConnection::announce(const Notice& notice) noexcept {
  shm_->announce(notice);
  if (notice.first_incomplete != 0) has_told_host_ = true;
  if (notice.reason) has_announced_failure_ = true;
  network_->announce(notice);
}

bool ClusterConnection::post(int peer, Packet::Kind kind, std::span<const std::byte> data) {
  return is_local(peer) ? shm_->post(topology_.local_rank(peer), kind, data)
                        : network_->post(peer, kind, data);
}

// The network goes first, since MPI moves data only while it is polled.
bool ClusterConnection::fetch(Packet& packet) {
  if (network_->fetch(packet)) return true;
  if (!shm_->fetch(packet)) return false;
  packet.sender = local_ranks()[packet.sender];
  return true;
}

Failure ClusterConnection::loss_of(int peer) {
  return is_local(peer) ? shm_->loss_of(topology_.local_rank(peer)) : network_->loss_of(peer);
}

}  // namespace densecoll
