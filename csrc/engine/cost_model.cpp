#include "engine/cost_model.h"

#include <utility>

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

// What a rank has inline. Its block for itself stays behind, unless it is reduced on the way.
int64_t inline_bytes_of(const Call& call, const Facts& facts, int rank) {
  const Operation operation = call.operation;
  const bool only_root_sends =
      operation == Operation::kBroadcast || operation == Operation::kScatter;
  if (!facts.is_inline || (only_root_sends && rank != call.root)) return 0;
  if (operation == Operation::kGather && rank == call.root) return 0;
  const bool has_block_for_each = operation == Operation::kReduceScatter ||
                                  operation == Operation::kAllToAll ||
                                  operation == Operation::kScatter;
  return facts.longest * facts.width * (has_block_for_each ? facts.size - !facts.merged : 1);
}

// The bundle of a range of hosts. Records are shared unless they hold data, or the balance of a
// pairwise call.
int64_t bundle_bytes(const Call& call, const Facts& facts, const Topology& topology, Range hosts) {
  int64_t bytes = 0;
  bool was_bare = false;
  for (int host = hosts.begin; host < hosts.end; ++host) {
    for (int rank : topology.ranks_on(host)) {
      const int64_t data = inline_bytes_of(call, facts, rank);
      if (facts.merged && bytes > 0) {
        return HeaderExchange::record_bytes(data / facts.width * facts.merged->width);
      }
      const bool is_bare = data == 0 && !is_pairwise(call.operation);
      if (!std::exchange(was_bare, is_bare) || !is_bare)
        bytes += HeaderExchange::record_bytes(data);
    }
  }
  return bytes;
}

Cost::Level agreement_of(const Call& call, const Facts& facts, const Topology& topology, int rank) {
  Cost::Level cost;
  if (topology.local_rank(rank) > 0) return cost;
  const int host = topology.host_of(rank);
  for (const HeaderStep& step : header_steps(host, topology.hosts())) {
    const Range held =
        host < step.middle ? Range{step.first, step.middle} : Range{step.middle, step.end};
    ++cost.steps;
    cost.messages += std::ssize(step.to);
    cost.bytes += std::ssize(step.to) * bundle_bytes(call, facts, topology, held);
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

  const Call call = call_of(modelled, rank, size);
  Facts facts{.operation = call.operation,
              .reduction = call.reduction(),
              .width = call.dtype.width,
              .size = size,
              .longest = modelled.count,
              .traits = kAdjacent | kSeparate | kContiguous,
              .reducing = modelled.reducing};
  choose_inlining(facts, connection.capabilities(), modelled.count * (call.splits() ? size : 1));
  cost.agreement = agreement_of(call, facts, topology, rank);
  if (facts.is_inline) return cost;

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
