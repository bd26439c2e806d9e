// The engine over shared memory, with a thread for each rank.

#include <future>
#include <latch>

#include "engine/agreement/header.h"
#include "engine/execute.h"
#include "engine/group.h"
#include "engine/operands.h"
#include "random_views.h"
#include "shm_world.h"
#include "transport/subgroup.h"

using namespace densecoll;
using namespace densecoll::test;

namespace {

// Every rank draws the same operation from the seed, and a stride and a way to call of its own.
void random_collective(Group& group, int rank, int size, int seed, int64_t most) {
  std::mt19937 shared(seed), own(seed * size + rank);
  const auto operation = static_cast<Operation>(shared() % 9);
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
  const Executor executor =
      executor_with(kKernels, {Reducing::kExact, assumes ? Agreeing::kAssume : Agreeing::kAlways},
                    std::make_shared<Traffic>());

  const int64_t whole = call.splits() || is_pairwise(operation) ? count * size : count;
  Numbers many(whole * step), single(count * step), others(whole * step);
  for (int64_t i = 0; i < whole; ++i) many[i * step] = value(seed, rank, i);
  for (int64_t i = 0; i < count; ++i) single[i * step] = value(seed, rank, i);
  const auto view = [&](Numbers& numbers, int64_t n) {
    return View(numbers.data(), 4, {&n, 1}, {&step, 1});
  };
  const auto blocks = [&](Numbers& numbers) {
    std::vector<View> views;
    for (int peer = 0; peer < size; ++peer)
      views.push_back(*view(numbers, whole).piece(peer, size));
    return views;
  };
  if (!call.splits()) call.root = root;
  if (operation == Operation::kAllToAll) {
    set_all_to_all(call, blocks(others), blocks(many), rank, size);
  } else if (is_pairwise(operation) && rank != root) {
    set_off_root(call, view(single, count), size);
  } else if (call.splits() || is_pairwise(operation)) {
    set_flat(call, view(single, count), view(many, whole), rank, size);
  } else if (operation != Operation::kBarrier) {
    set_tensor(call, view(many, whole), true);
  }

  Failure failure;
  if (own() % 4 == 0) std::this_thread::sleep_for(own() % 2 * 1ms);  // Sends the others to sleep.
  if (own() % 4 == 0 || !group.try_run(call, executor, failure)) {
    const auto done = std::make_shared<std::promise<Failure>>();
    group.submit(std::move(call), executor,
                 [done](const Failure& result) { done->set_value(result); });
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
    if (operation == Operation::kReduce)
      CHECK(got == (rank == root ? total(i) : value(seed, rank, i)));
    if (operation == Operation::kAllToAll) {
      CHECK(others[i * step] == value(seed, i / count, rank * count + i % count));
    }
    if (operation == Operation::kScatter && i < count) {
      CHECK(single[i * step] == value(seed, root, rank * count + i));
    }
    if (operation == Operation::kAllGather || (operation == Operation::kGather && rank == root))
      CHECK(got == value(seed, i / count, i % count));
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
    const auto group = Group::create(rank, world.join(rank));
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
    const auto connection = world.join(rank);
    if (connection->capabilities().most_zero_copy == 0) return;  // This kernel does not permit it.
    Cancellation cancellation;
    OperationContext context{"test", 1, "", rank, 120s, cancellation};
    connection->begin(context);
    connection->exchange_headers(0);
    Traffic traffic;
    Subgroup all(*connection, traffic);
    Lane& lane = all.lane(0);
    if (rank == 0) {
      lane.send(1, memory[0].data(), 4096);
      context.timeout = 100ms;
      CHECK(error_of([&] { lane.wait(); }).starts_with("reached the timeout"));
      connection->leave(kCollectives, Fault("too slow"));
      given_up.set_value();
    } else {
      lane.receive(0, memory[1].data(), 4096);
      lane.launch();
      given_up.get_future().wait();
      CHECK(error_of([&] { lane.wait(); }) == "another rank gave this group up: too slow");
    }
  });
}

void offsets_from_a_peer_are_checked() {
  std::latch corrupted(2);
  const World world(2, 1 << 20, Reads::kNever);
  world.on_each_rank([&](int rank) {
    const auto connection = world.join(rank);
    Cancellation cancellation;
    const OperationContext context{"test", 1, "", rank, 120s, cancellation};
    connection->begin(context);
    connection->exchange_headers(0);
    Traffic traffic;
    Subgroup all(*connection, traffic);
    Lane& lane = all.lane(0);
    lane.send(1 - rank, lane.acquire(64), 64);
    lane.receive(1 - rank, nullptr, 64);
    lane.launch();
    std::byte* const descriptors = world.segment->data() + world.layout.descriptors(rank, 0, 1);
    shm::Descriptor& sent = reinterpret_cast<shm::Descriptor*>(descriptors)[1 - rank];
    rank == 0 ? void(sent.place = world.layout.buffer_bytes() - 63) : void(sent.bytes = 65);
    corrupted.arrive_and_wait();
    CHECK(error_of([&] { lane.wait(); }).ends_with("corrupt."));
  });
}

Call sum_of(Numbers& numbers, Timeout timeout) {
  Call call;
  call.operation = Operation::kAllReduce;
  call.dtype = {{'u'}, Scalar::kUInt32, 4};
  call.timeout = timeout;
  set_tensor(call, View::flat(reinterpret_cast<std::byte*>(numbers.data()), 4, std::ssize(numbers)),
             true);
  return call;
}

Executor plain_executor() {
  return executor_with(kKernels, {}, std::make_shared<Traffic>());
}

std::future<Failure> submit(Group& group, Call call) {
  const auto done = std::make_shared<std::promise<Failure>>();
  group.submit(std::move(call), plain_executor(),
               [done](const Failure& result) { done->set_value(result); });
  return done->get_future();
}

// One rank's program gives up at a random moment, with collectives queued on all. Every rank frees
// a tensor as soon as its call is over, so ThreadSanitizer sees any later access.
void gives_up_at_any_moment(int seed) {
  const int size = 2 + seed % 3;
  const World world(size, 1, Reads::kNever);
  world.on_each_rank([&](int rank) {
    const auto group = Group::create(rank, world.join(rank));
    std::vector<Numbers> tensors(6, Numbers(500));
    std::vector<std::future<Failure>> outcomes;
    const bool quits = rank == seed % size;
    for (size_t i = 0; i < tensors.size() - quits; ++i) {
      outcomes.push_back(submit(*group, sum_of(tensors[i], 120s)));
    }
    if (quits) {
      std::this_thread::sleep_for(std::mt19937(seed)() % 3000 * 1us);
      if (seed % 4 == 0) group->abort();
      if (seed % 4 == 1) group->fail(Fault("enough"));
      if (seed % 4 >= 2)
        group->stop(seed % 4 == 2 ? Cancellation::kCtrlC : Cancellation::kExpiry, 1ms);
    }
    Failure last;
    for (size_t i = 0; i < outcomes.size(); ++i) {
      const Failure failure = outcomes[i].get();
      CHECK(failure || !last);  // None succeeds after one has failed.
      last = failure;
      tensors[i] = Numbers();
    }
    CHECK(quits || last);
    group->close();
  });
}

void timeout_names_all_that_are_absent() {
  const World world(7, 1 << 20, Reads::kNever);
  std::latch over(3);
  world.on_each_rank([&](int rank) {
    const auto group = Group::create(rank, world.join(rank));
    if (rank == 0 || rank == 2 || rank == 6) {
      Numbers numbers(10);
      const Failure failure = submit(*group, sum_of(numbers, 1s)).get();
      CHECK(failure->kind == Fault::kTimeout);
      CHECK(failure->words.find("ranks 1, 3-5 never arrived") != std::string::npos);
      over.count_down();
    }
    over.wait();
    group->close();
  });
}

// A fault passes through two ranks, each of which repeats it.
void notices_keep_a_fault_whole() {
  const auto relay = [](const Fault& fault) {
    return gave_up(*Notice::decode({0, Packet::kNotice, Notice{0, 0, fault}.encode()}).reason);
  };
  const Fault heard = relay(relay("in a call: " + Fault("they differ.", Fault::kCallsDiffer)));
  CHECK(heard.words == "another rank gave this group up: in a call: they differ.");
  CHECK(heard.kind == Fault::kCallsDiffer && heard.cause().words == "they differ.");
  CHECK(!Notice::decode({0, Packet::kNotice, Notice{}.encode()}).reason);
}

// The second task starts while the first waits for it: at once if it is urgent, and else later.
void callback_may_wait_for_the_next(bool is_urgent) {
  const auto callbacks = std::make_shared<Callbacks>();
  const auto second = std::make_shared<std::promise<void>>();
  const auto first = std::make_shared<std::promise<bool>>();
  callbacks->expect();
  callbacks->post(nullptr, /*is_urgent=*/false, [=] {
    second->get_future().wait();
    first->set_value(Callbacks::are_running_here());
  });
  callbacks->expect();
  callbacks->post(nullptr, is_urgent, [=] { second->set_value(); });
  CHECK(first->get_future().get() && !Callbacks::are_running_here());
}

// Rank 1 sends the header that rank 0's all_to_all expects, but for the size of its blocks.
void counts_from_a_peer_are_checked(int64_t count) {
  const World world(2, 1 << 20, Reads::kNever);
  world.on_each_rank([&](int rank) {
    const auto connection = world.join(rank);
    Cancellation cancellation;
    const OperationContext context{"test", 1, "", rank, 120s, cancellation};
    Call call;
    call.operation = Operation::kAllToAll;
    call.dtype = {{'u'}, Scalar::kUInt32, 4};
    call.blocks = call.outgoing = std::vector<Block>(2);
    if (rank == 0) {
      Traffic traffic;
      const auto error = error_of(
          [&] { execute(call, context, {*connection, *connection, kKernels, {}, traffic}); });
      CHECK(error == "rank 1 sent a header that is corrupt.");
      return connection->finish();
    }
    Header header = header_of(call);
    header.sequence = context.sequence;
    header.count = count;
    std::memcpy(connection->next_header().data(), &header, sizeof header);
    connection->begin(context);
    connection->exchange_headers(0);
    connection->finish();
  });
}

void segments_are_sized_by_the_workspace() {
  for (int size = 1; size < 200; ++size) {
    const shm::SegmentLayout layout(size, 16 << 20);
    // A ring takes memory only once its pair has exchanged a message, and padding never does.
    const int64_t rings = size <= 22 ? 0 : layout.ring_bytes() * size * size;
    const int64_t padding = size <= 22 ? 0 : (3 * size + 2) * sysconf(_SC_PAGESIZE);
    CHECK(layout.bytes() - rings - padding <= 16 << 20 && layout.bytes() > 14 << 20);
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
  test_messages();
  test_call_checks();
  test_selection();
  test_cluster();
  sender_waits_and_reader_notices();
  offsets_from_a_peer_are_checked();
  counts_from_a_peer_are_checked(-1);
  counts_from_a_peer_are_checked(INT64_MAX);
  for (int seed = 0; seed < 120; ++seed) gives_up_at_any_moment(seed);
  timeout_names_all_that_are_absent();
  notices_keep_a_fault_whole();
  for (bool is_urgent : {false, true}) callback_may_wait_for_the_next(is_urgent);
  std::printf("all cases passed\n");
}
