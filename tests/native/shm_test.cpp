// The engine over shared memory, with a thread for each rank. They share one mapping, so that
// ThreadSanitizer sees every access to a slot.

#include <cstring>
#include <future>
#include <thread>

#include "engine/execute.h"
#include "engine/group.h"
#include "random_views.h"
#include "transport/shm/shm_transport.h"

using namespace densecoll;
using namespace densecoll::test;
using namespace std::chrono_literals;
using shm::Reads;

namespace {

using Numbers = std::vector<uint32_t>;

// For views of one dimension of uint32. The real kernels take minutes to instrument.
struct PlainKernels final : Kernels {
  static std::byte* at(const View& view, int64_t i) {
    return view.data() + (view.dims().empty() ? 0 : i * view.dims()[0].stride);
  }
  void pack(const View& from, Range range, std::byte* to) const override {
    for (int64_t i = range.begin; i < range.end; ++i, to += 4) std::memcpy(to, at(from, i), 4);
  }
  void unpack(const std::byte* from, const View& to, Range range) const override {
    for (int64_t i = range.begin; i < range.end; ++i, from += 4) std::memcpy(at(to, i), from, 4);
  }
  void reduce(Reduction, const Sources& sources, const View& to, Range range) const override {
    for (int64_t i = 0; i < range.size(); ++i) {
      uint32_t total = 0;
      for (const std::byte* source : sources.data) {
        total = 3 * total + reinterpret_cast<const uint32_t*>(source)[i];  // Shows the order.
      }
      std::memcpy(at(to, range.begin + i), &total, 4);
    }
  }
} const kKernels;

struct World {
  World(int size, int64_t workspace, Reads reads)
      : size(size),
        reads(reads),
        plan(size, workspace),
        segment(std::make_shared<shm::Segment>(plan.bytes())) {}

  std::shared_ptr<shm::ShmTransport> join(int rank) const {
    auto transport = std::make_shared<shm::ShmTransport>(segment, plan, rank, size);
    transport->connect(reads, 120s);
    return transport;
  }
  void on_each_rank(auto body) const {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
  }

  const int size;
  const Reads reads;
  const shm::FloorPlan plan;
  const std::shared_ptr<shm::Segment> segment;
};

uint32_t value(int seed, int rank, int64_t position) {
  return seed * 7919 + rank * 104729 + static_cast<uint32_t>(position) * 31;
}

// Every rank draws the same operation from the seed, and a stride and a way to call of its own.
void random_collective(Group& group, int rank, int size, int seed, int64_t most) {
  std::mt19937 shared(seed), own(seed * size + rank);
  const auto operation = static_cast<Operation>(shared() % 5);
  const int64_t count = shared() % 2 ? most - shared() % 64 : shared() % (1 + most / 64);
  const int root = shared() % size;
  const bool same_steps = shared() % 2;
  const int64_t step = same_steps ? 1 + shared() % 4 / 3 : 1 + own() % 2;
  Call call;
  call.operation = operation;
  call.dtype = {{'u'}, Scalar::kUInt32, 4};
  call.timeout = 120s;
  // With the same strides everywhere, the agreement may be left out.
  const bool assumes = same_steps && shared() % 2;
  call.executor = executor_with(kKernels, {true, assumes ? Agreeing::kAssume : Agreeing::kAlways});

  const int64_t whole = call.splits() ? count * size : count;
  Numbers many(whole * step), single(count * step);
  for (int64_t i = 0; i < whole; ++i) many[i * step] = value(seed, rank, i);
  for (int64_t i = 0; i < count; ++i) single[i * step] = value(seed, rank, i);
  const auto view = [&](Numbers& numbers, int64_t n) {
    return View(numbers.data(), 4, {&n, 1}, {&step, 1});
  };
  if (operation == Operation::kBroadcast) call.root = root;
  if (call.splits()) {
    set_flat(call, view(single, count), view(many, whole), rank, size);
  } else if (operation != Operation::kBarrier) {
    set_tensor(call, view(many, whole), true);
  }

  Failure failure;
  if (own() % 4 == 0) std::this_thread::sleep_for(own() % 2 * 1ms);  // Sends the others to sleep.
  if (own() % 4 == 0 || !group.try_run(call, failure)) {
    const auto done = std::make_shared<std::promise<Failure>>();
    group.submit(std::move(call), [done](const Failure& result) { done->set_value(result); });
    failure = done->get_future().get();
  }
  CHECK(!failure);

  const auto total = [&](int64_t position) {
    uint32_t sum = 0;
    for (int peer = 0; peer < size; ++peer) sum = 3 * sum + value(seed, peer, position);
    return sum;
  };
  for (int64_t i = 0; i < whole; ++i) {
    const uint32_t got = many[i * step];
    if (operation == Operation::kAllGather) CHECK(got == value(seed, i / count, i % count));
    if (operation == Operation::kAllReduce) CHECK(got == total(i));
    if (operation == Operation::kBroadcast) CHECK(got == value(seed, root, i));
    if (operation == Operation::kReduceScatter && i < count) {
      CHECK(single[i * step] == total(rank * count + i));
    }
  }
}

void mixes_collectives(int size, int64_t workspace, Reads reads, int calls, int64_t most) {
  const World world(size, workspace, reads);
  world.on_each_rank([&](int rank) {
    const auto group = Group::create(world.join(rank));
    for (int seed = 0; seed < calls; ++seed) random_collective(*group, rank, size, seed, most);
    group->close();
  });
}

std::string error_of(auto action) {
  try {
    action();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

// Rank 0 offers its memory, and times out before rank 1 has read it.
void sender_waits_and_reader_notices() {
  const World world(2, 1 << 20, Reads::kAlways);
  std::promise<void> given_up;
  std::vector<std::byte> memory[2] = {std::vector<std::byte>(4096), std::vector<std::byte>(4096)};
  world.on_each_rank([&](int rank) {
    const auto transport = world.join(rank);
    if (!transport->reads_in_place(1 << 20)) return;  // This kernel does not permit it.
    const std::atomic<bool> cancelled{false};
    Task task{"test", 1, "", 120s, &cancelled};
    transport->begin(task);
    transport->exchange_greetings();
    Lane& lane = transport->lane(0);
    if (rank == 0) {
      lane.send(1, memory[0].data(), 4096);
      lane.wait();
      task.timeout = 100ms;
      CHECK(error_of([&] { lane.release(); }).starts_with("reached the timeout"));
      transport->abandon("too slow");
      given_up.set_value();
    } else {
      lane.receive(0, memory[1].data(), 4096);
      lane.launch();
      given_up.get_future().wait();
      CHECK(error_of([&] { lane.wait(); }) == gave_up("too slow"));
    }
  });
}

void offsets_from_a_peer_are_checked() {
  const World world(2, 1 << 20, Reads::kNever);
  world.on_each_rank([&](int rank) {
    const auto transport = world.join(rank);
    const std::atomic<bool> cancelled{false};
    const Task task{"test", 1, "", 120s, &cancelled};
    transport->begin(task);
    transport->exchange_greetings();
    Lane& lane = transport->lane(0);
    lane.send(1 - rank, lane.borrow(64), 64);
    lane.receive(1 - rank, nullptr, 64);
    std::byte* const parcels = world.segment->data() + world.plan.parcels(rank, 0, 1);
    shm::Parcel& parcel = reinterpret_cast<shm::Parcel*>(parcels)[1 - rank];
    rank == 0 ? void(parcel.place = world.plan.slot_bytes() - 63) : void(parcel.bytes = 65);
    CHECK(error_of([&] { lane.wait(); }).ends_with("corrupt."));
  });
}

void segments_are_sized_by_the_workspace() {
  for (int size = 1; size <= 200; ++size) {
    const shm::FloorPlan plan(size, 16 << 20);
    CHECK(plan.bytes() <= 16 << 20 && plan.bytes() > 15 << 20);
  }
}

}  // namespace

int main() {
  segments_are_sized_by_the_workspace();
  mixes_collectives(1, 1, Reads::kAlways, 30, 500);
  mixes_collectives(2, 1, Reads::kNever, 300, 2000);
  mixes_collectives(5, 64 << 10, Reads::kNever, 200, 3000);
  mixes_collectives(3, 1 << 20, Reads::kAlways, 60, 70'000);
  mixes_collectives(3, 1 << 20, Reads::kIfFaster, 20, 40'000);
  mixes_collectives(64, 1, Reads::kNever, 25, 200);
  mixes_collectives(64, 16 << 20, Reads::kIfFaster, 25, 700);
  sender_waits_and_reader_notices();
  offsets_from_a_peer_are_checked();
  std::printf("all cases passed\n");
}
