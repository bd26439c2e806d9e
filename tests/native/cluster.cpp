// The two-level algorithms on uneven hosts, over a network that moves data as early or as late as a
// real one may.

#include <condition_variable>
#include <deque>
#include <map>

#include "engine/execute.h"
#include "engine/operands.h"
#include "random_views.h"
#include "shm_world.h"
#include "transport/cluster/cluster_connection.h"

namespace densecoll::test {
namespace {

struct Network {
  struct Pair {
    std::deque<Transfer> sends, receives;  // Those that have not been matched.
    int64_t started[2] = {};               // Receives and sends.
    int64_t completed = 0;

    void move_next() {
      CHECK(sends.front().bytes <= receives.front().bytes);
      std::memcpy(receives.front().data, sends.front().data, sends.front().bytes);
      sends.pop_front();
      receives.pop_front();
      ++completed;
    }
    bool has_match() const { return !sends.empty() && !receives.empty(); }
  };

  const bool is_eager;
  std::mutex mutex{};
  std::condition_variable changed{};
  std::map<std::pair<int, int>, Pair> pairs{};
};

// Both lanes of a pair are matched in the order of starting, as in MPI and gloo.
class NetworkConnection final : public HostConnection {
 public:
  NetworkConnection(Network& network, int rank, int size, int64_t workspace)
      : HostConnection(rank, size, {.name = "network"}, {}),
        network_(network),
        memory_(2 * lane_bytes_within(workspace, size)) {}

  std::byte* acquire(Channel lane, int64_t bytes) override { return arena_.acquire(lane, bytes); }
  void release(Channel lane) override { arena_.release(lane); }
  void start(Channel channel, std::span<Transfer> transfers) override {
    const std::lock_guard lock(network_.mutex);
    for (const Transfer& transfer : transfers) {
      Network::Pair& pair = network_.pairs[transfer.outgoing ? std::pair(rank(), transfer.peer)
                                                             : std::pair(transfer.peer, rank())];
      (transfer.outgoing ? pair.sends : pair.receives).push_back(transfer);
      awaited_[channel].emplace_back(&pair, ++pair.started[transfer.outgoing]);
      if (network_.is_eager && pair.has_match()) pair.move_next();
    }
    network_.changed.notify_all();
  }
  void wait(Channel channel, std::span<Transfer>) override {
    std::unique_lock lock(network_.mutex);
    for (const auto& [pair, number] : std::exchange(awaited_[channel], {})) {
      while (pair->completed < number)
        pair->has_match() ? pair->move_next() : network_.changed.wait(lock);
    }
  }
  bool test(Channel) override { std::abort(); }

 private:
  bool post(int, Packet::Kind, std::span<const std::byte>) override { return true; }
  bool fetch(Packet&) override { return false; }
  void announce(const Notice&) noexcept override {}
  Failure loss_of(int) override { return std::nullopt; }

  Network& network_;
  HostMemory memory_;
  Arena arena_{memory_.get()};
  std::vector<std::pair<Network::Pair*, int64_t>> awaited_[kFirstSendSlot];
};

// A sum does not show how its operands were grouped.
const PlainKernels kSummingKernels(/*weight=*/1);

void check_collective(HostConnection& connection, Operation operation, int seed, int64_t count) {
  const int rank = connection.rank(), size = connection.size(), root = seed % size;
  Call call;
  call.operation = operation;
  call.dtype = {{'u'}, Scalar::kUInt32, 4};
  const bool has_blocks = call.splits() || operation == Operation::kAllToAll;
  if (has_blocks) count = divided_up(count, size);
  const int64_t whole = has_blocks ? count * size : count, step = 1 + (seed + rank) % 3 / 2;
  Numbers inputs(whole * step), outputs(whole * step);
  for (int64_t i = 0; i < whole; ++i) inputs[i * step] = value(seed, rank, i);
  const auto view = [&](Numbers& numbers, int64_t n, int64_t first = 0) {
    return View(&numbers[first * step], 4, {&n, 1}, {&step, 1});
  };
  if (operation == Operation::kAllGather) {
    set_flat(call, view(inputs, count), view(outputs, whole), rank, size);
  } else if (operation == Operation::kReduceScatter) {
    set_flat(call, view(outputs, count), view(inputs, whole), rank, size);
  } else if (operation == Operation::kAllToAll) {
    std::vector<View> from, to;
    for (int peer = 0; peer < size; ++peer) {
      from.push_back(view(inputs, count, peer * count));
      to.push_back(view(outputs, count, peer * count));
    }
    set_all_to_all(call, to, from, rank, size);
  } else {
    outputs = inputs;
    set_tensor(call, view(outputs, count), true);
    if (operation != Operation::kAllReduce) call.root = root;
  }
  Traffic traffic;
  Cancellation cancellation;
  execute(call, {"test", 1, "", rank, 120s, cancellation},
          {connection, connection, kSummingKernels, {}, traffic});
  connection.finish();

  const auto wanted = [&](int64_t i) {
    if (operation == Operation::kAllGather) return value(seed, i / count, i % count);
    if (operation == Operation::kAllToAll) return value(seed, i / count, rank * count + i % count);
    if (operation == Operation::kBroadcast) return value(seed, root, i);
    if (operation == Operation::kReduce && rank != root) return value(seed, rank, i);
    uint32_t total = 0;
    for (int peer = 0; peer < size; ++peer)
      total += value(seed, peer, has_blocks * rank * count + i);
    return total;
  };
  for (int64_t i = 0; i < (operation == Operation::kReduceScatter ? count : whole); ++i) {
    CHECK(outputs[i * step] == wanted(i));
  }
}

void check_cluster(const Topology& topology, int64_t workspace, bool is_eager,
                   std::initializer_list<int64_t> counts) {
  std::deque<World> hosts;
  for (int host = 0; host < topology.hosts(); ++host) {
    hosts.emplace_back(topology.ranks_on(host).size(), workspace, Reads::kNever, topology.size());
  }
  Network network{is_eager};
  const auto take_part = [&](int rank) {
    ClusterConnection connection(
        topology, hosts[topology.host_of(rank)].join(topology.local_rank(rank)),
        std::make_shared<NetworkConnection>(network, rank, topology.size(), workspace), workspace);
    int seed = 0;
    for (int64_t count : counts) {
      using enum Operation;
      for (Operation each :
           {kAllGather, kReduceScatter, kAllReduce, kBroadcast, kReduce, kAllToAll}) {
        check_collective(connection, each, ++seed, count);
      }
    }
  };
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < topology.size(); ++rank) threads.emplace_back(take_part, rank);
}

}  // namespace

void test_cluster() {
  const Topology uneven({{0, 4, 7}, {1}, {2, 3, 8, 10}, {5, 9}, {6}});
  for (bool is_eager : {false, true}) {
    check_cluster(uneven, 1, is_eager, {3, 700});
    check_cluster(uneven, 64 << 10, is_eager, {300, 20'000});
    check_cluster(Topology({{0, 2, 4}, {1, 3}}), 256 << 10, is_eager, {70'000});
  }
  check_cluster(Topology::regular(11, 2), 256 << 10, false, {1000, 40'000});
}

}  // namespace densecoll::test
