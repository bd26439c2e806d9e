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
      .topology = &topology,
      .scratch_bytes = std::max(lane_bytes, (10 + 2 * topology.most_ranks()) * kBufferAlignment)};
}

// A record must fit where the fullest host's shared memory has a header and its inline data.
int64_t ClusterConnection::inline_bytes_for(const Topology& topology, int64_t workspace_bytes) {
  const int64_t wanted = HeaderRecords::inline_bytes_within(workspace_bytes, topology.size());
  if (topology.most_ranks() == 1) return wanted;
  const shm::SegmentLayout fullest(topology.most_ranks(), workspace_bytes);
  return std::min<int64_t>(wanted, fullest.inline_bytes() - sizeof(HeaderRecords::Prefix));
}

ClusterConnection::ClusterConnection(Topology topology, std::shared_ptr<shm::ShmConnection> local,
                                     std::shared_ptr<HostConnection> network,
                                     int64_t workspace_bytes)
    : HostConnection(network->rank(), network->size(), {}, network->message_limits(),
                     network->is_threaded()),
      topology_(std::move(topology)),
      name_((topology_.most_ranks() > 1 ? "shm+" : "") + std::string(network->capabilities().name)),
      shm_(std::move(local)),
      network_(std::move(network)) {
  capabilities_ = capabilities_for(topology_, workspace_bytes);
  capabilities_.name = name_;
  local_ = shm_.get();
  sent_to_other_hosts_ = std::make_shared<LinkTraffic>();
  allocate_headers(inline_bytes_for(topology_, workspace_bytes));
  adopt(shm_, *network_);
  // loss_of() also subscribes to a peer's notices. A leader needs those of the leaders that it
  // exchanges headers with, to see them leave the group.
  const int host = topology_.host_of(rank());
  for (int distance = 1; shm_->rank() == 0 && distance < topology_.hosts(); distance *= 2) {
    for (int shift : {distance, -distance}) {
      network_->loss_of(topology_.ranks_on(topology_.after(host, shift)).front());
    }
  }
}

void ClusterConnection::exchange_headers(int64_t inline_bytes) {
  records_->begin(inline_bytes);
  if (shm_->size() > 1) collect_on_leader();
  if (shm_->rank() == 0) gather_records(topology_);
  if (shm_->size() > 1) hand_out_from_leader();
  finish_headers(topology_);
}

void ClusterConnection::collect_on_leader() {
  std::ranges::copy(records_->filled(), shm_->next_header().begin());
  shm_->exchange_headers(0);
  for (int peer = 1; shm_->rank() == 0 && peer < shm_->size(); ++peer) {
    records_->add(shm_->header_from(peer), local_ranks()[peer]);
  }
}

// The records go out as the leader's headers, in as many pieces as that takes. Each piece starts
// with their whole length.
void ClusterConnection::hand_out_from_leader() {
  const bool leads = shm_->rank() == 0;
  const int leader = local_ranks().front();
  int64_t length = std::ssize(records_->filled());
  if (!leads) records_->clear();
  const std::span<std::byte> all = leads ? records_->filled() : records_->room_for(size());
  const int64_t piece = std::ssize(shm_->next_header()) - sizeof length;
  for (int64_t done = 0; done < length; done += piece) {
    if (leads) {
      std::byte* const to = shm_->next_header().data();
      std::memcpy(to, &length, sizeof length);
      std::memcpy(to + sizeof length, &all[done], std::min(piece, length - done));
    }
    shm_->exchange_headers(0);
    if (leads) continue;
    std::memcpy(&length, shm_->header_from(0), sizeof length);
    if (length <= done || length > std::ssize(all)) throw_corrupt(leader);
    std::memcpy(&all[done], shm_->header_from(0) + sizeof length, std::min(piece, length - done));
  }
  if (!leads) records_->accept(size(), leader);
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
