#include "engine/cost_model.h"

#include "engine/algorithms/collective.h"
#include "transport/cluster/cluster_connection.h"

namespace densecoll {
namespace {

// Addresses far apart, for memory that is never touched.
std::byte* unmapped(uintptr_t region) {
  return reinterpret_cast<std::byte*>(region << 56);
}

struct NoKernels final : Kernels {
  void pack(const View&, Range, std::byte*) const override {}
  void unpack(const std::byte*, const View&, Range) const override {}
  void reduce(Reduction, const Sources&, const View&, Range) const override {}
  void pack_converted(Scalar, std::span<const Piece>) const override {}
  void unpack_converted(Scalar, std::span<const Piece>, int) const override {}
  void reduce_widened(Reduction, const Sources&, const View&, Range) const override {}
};

class CountingConnection final : public Connection {
 public:
  // Without a `local` connection, this one is a host's shared memory.
  CountingConnection(int rank, const Capabilities& capabilities, Connection* local, Cost& cost)
      : Connection(rank, capabilities.topology->size(), capabilities),
        cost_(cost),
        arena_({unmapped(local ? 1 : 2), 2 * static_cast<size_t>(capabilities.lane_bytes)}) {
    local_ = local ? local : this;
  }

  std::byte* acquire(Channel channel, int64_t bytes) override {
    return channel == kScratch ? unmapped(3) : arena_.acquire(channel, bytes);
  }
  void start(Channel, std::span<Transfer> transfers) override {
    ++(capabilities_.spans_hosts() ? cost_.between_hosts : cost_.within_host).steps;
    for (Transfer& transfer : transfers) {
      if (!transfer.data) transfer.data = unmapped(4);
      const bool is_local = capabilities_.topology->share_host(rank(), transfer.peer);
      Cost::Level& level = is_local ? cost_.within_host : cost_.between_hosts;
      level.messages += transfer.outgoing;
      level.bytes += transfer.outgoing * transfer.bytes;
    }
  }
  void wait(Channel, std::span<Transfer>) override {}
  void release(Channel channel) override {
    if (channel != kScratch) arena_.release(channel);
  }

 private:
  Cost& cost_;
  Arena arena_;
};

Call call_of(const ModelledCall& modelled, int rank, int size) {
  Call call;
  call.operation = modelled.operation;
  call.dtype = modelled.dtype;
  call.root = modelled.root;
  const auto block = [&](uintptr_t region, int index, bool has_elements = true) {
    const int width = call.dtype.width;
    return Block(View::flat(unmapped(region) + index * modelled.count * width, width,
                            has_elements ? modelled.count : 0));
  };
  if (call.splits()) call.single = block(5, 0);
  for (int peer = 0; peer < (call.splits() || is_pairwise(call.operation) ? size : 1); ++peer) {
    const auto sends = [&](int from, int to) {
      return (call.operation != Operation::kGather || to == call.root) &&
             (call.operation != Operation::kScatter || from == call.root);
    };
    call.blocks.push_back(block(6, peer, sends(peer, rank)));
    if (is_pairwise(call.operation)) call.outgoing.push_back(block(5, peer, sends(rank, peer)));
  }
  return call;
}

// The bytes of the input of a rank that has one.
int64_t input_bytes(const ModelledCall& call, int size) {
  const bool has_block_for_each = call.operation == Operation::kReduceScatter ||
                                  call.operation == Operation::kAllToAll ||
                                  call.operation == Operation::kScatter;
  return call.count * call.dtype.width * (has_block_for_each ? size : 1);
}

// Records are merged unless they hold data, or the balance of a pairwise call.
int64_t record_bytes_of(std::span<const int> ranks, const ModelledCall& call,
                        int64_t inline_bytes) {
  const bool only_root_sends =
      call.operation == Operation::kBroadcast || call.operation == Operation::kScatter;
  int64_t bytes = 0;
  bool was_plain = false;
  for (int rank : ranks) {
    const int64_t data = only_root_sends && rank != call.root ? 0 : inline_bytes;
    const bool is_plain = data == 0 && !is_pairwise(call.operation);
    if (!std::exchange(was_plain, is_plain) || !is_plain)
      bytes += HeaderRecords::record_bytes(data);
  }
  return bytes;
}

Cost::Level agreement_of(const ModelledCall& call, const Topology& topology, int rank,
                         int64_t inline_bytes) {
  Cost::Level cost;
  for (int held = 1; topology.local_rank(rank) == 0 && held < topology.hosts(); held *= 2) {
    cost.messages = ++cost.steps;
    for (int shift = 0; shift < std::min(held, topology.hosts() - held); ++shift) {
      const int host = topology.after(topology.host_of(rank), shift);
      cost.bytes += record_bytes_of(topology.ranks_on(host), call, inline_bytes);
    }
  }
  return cost;
}

}  // namespace

Cost cost_of(const ModelledCall& modelled, const Topology& topology, int64_t workspace_bytes,
             int rank) {
  const int size = topology.size();
  const Topology host = Topology::regular(1, topology.ranks_on(topology.host_of(rank)).size());
  const shm::SegmentLayout layout(host.size(), workspace_bytes);
  Cost cost{.algorithm = "inline", .agreement{}, .between_hosts{}, .within_host{}};
  CountingConnection local(topology.local_rank(rank),
                           shm::ShmConnection::capabilities_for(host, layout), nullptr, cost);
  CountingConnection cluster(rank, ClusterConnection::capabilities_for(topology, workspace_bytes),
                             &local, cost);
  Connection& connection = topology.hosts() > 1 ? cluster : local;

  const int64_t input = input_bytes(modelled, size);
  const bool is_inline = input <= (topology.hosts() > 1 ? ClusterConnection::inline_bytes_for(
                                                              topology, workspace_bytes)
                                                        : layout.inline_bytes());
  cost.agreement = agreement_of(modelled, topology, rank, is_inline ? input : 0);
  if (is_inline) return cost;

  const Call call = call_of(modelled, rank, size);
  const Facts facts{.operation = call.operation,
                    .reduction = call.reduction(),
                    .width = call.dtype.width,
                    .size = size,
                    .longest = modelled.count,
                    .traits = kAdjacent | kSeparate | kContiguous,
                    .reducing = modelled.reducing};
  const Selection chosen = select(facts, connection.capabilities());
  cost.algorithm = chosen.name();
  Traffic traffic;
  Subgroup all(connection, traffic);
  Cancellation cancellation;
  const OperationContext context{name(call.operation), 1, "model", rank, {}, cancellation};
  run({call, facts, chosen, all, NoKernels(), context, nullptr});
  return cost;
}

}  // namespace densecoll
