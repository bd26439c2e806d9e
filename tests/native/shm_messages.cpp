// Point-to-point messages over shared memory.

#include <future>
#include <latch>
#include <numeric>

#include "engine/group.h"
#include "engine/operands.h"
#include "engine/p2p/progress_engine.h"
#include "random_views.h"
#include "shm_world.h"

namespace densecoll::test {
namespace {

struct Posted {
  Posted(ProgressEngine& progress_engine, const std::shared_ptr<Stager>& stager,
         Operation operation, int peer, int tag, int64_t count, int64_t step, int rank)
      : numbers(count * step), message(std::make_shared<Message>()) {
    for (int64_t i = 0; i < count; ++i) numbers[i * step] = value(tag, rank, i);
    message->call.operation = operation;
    message->call.dtype = {{'u'}, Scalar::kUInt32, 4};
    message->call.timeout = 120s;
    set_tensor(message->call, View(numbers.data(), 4, {&count, 1}, {&step, 1}), true);
    message->peer = peer;
    message->tag = tag;
    message->stager = stager;
    const auto promise = std::make_shared<std::promise<Failure>>();
    outcome = promise->get_future();
    message->done = [promise](const Message& ended) { promise->set_value(ended.failure); };
    progress_engine.post(message);
  }

  Numbers numbers;
  MessagePtr message;
  std::future<Failure> outcome;
};

// Two threads of each rank post their sends and receives in an order of their own. Some are left to
// the progress engine's thread.
void exchanges(int size, int64_t workspace, int messages, int64_t most) {
  const World world(size, workspace, Reads::kNever);
  world.on_each_rank([&](int rank) {
    const auto group = Group::create(rank, world.join(rank));
    ProgressEngine& progress_engine = *group->progress_engine();
    const auto stager = std::make_shared<HostStager>(kKernels, progress_engine.limits(),
                                                     std::make_shared<Traffic>());
    const auto take_part = [&](int half) {
      std::mt19937 own(2 * rank + half);
      std::vector<int> order(2 * messages);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, own);
      std::vector<Posted> posted;
      for (int index : order) {
        const int tag = index / 2 * 2 + half;
        std::mt19937 shared(tag);
        const int distance = shared() % size;
        const int64_t count = shared() % (shared() % 2 ? most : 20);
        const int source = own() % 2 ? kAnySource : (rank - distance + size) % size;
        const bool sends = index % 2;
        posted.emplace_back(progress_engine, stager, sends ? Operation::kSend : Operation::kReceive,
                            sends ? (rank + distance) % size : source, tag, count, 1 + own() % 2,
                            rank);
      }
      for (Posted& one : posted) {
        if (own() % 2) CHECK(progress_engine.wait(*one.message, Clock::time_point::max()));
        CHECK(!one.outcome.get());
        const Message& message = *one.message;
        const int64_t count = message.block().count();
        for (int64_t i = 0; i < count && !message.sends(); ++i) {
          CHECK(one.numbers[i * (one.numbers.size() / count)] ==
                value(message.tag, message.peer, i));
        }
      }
    };
    std::jthread(take_part, 0), take_part(1);
    group->close();
  });
}

void a_packet_of_a_wrong_length_fails_the_messages() {
  const World world(2, 1 << 20, Reads::kNever);
  std::latch corrupted(1);
  world.on_each_rank([&](int rank) {
    const auto group = Group::create(rank, world.join(rank));
    const auto stager = std::make_shared<HostStager>(kKernels, group->progress_engine()->limits(),
                                                     std::make_shared<Traffic>());
    if (rank == 1) corrupted.wait();
    Posted one(*group->progress_engine(), stager, rank ? Operation::kReceive : Operation::kSend,
               1 - rank, 0, 4, 1, rank);
    if (rank == 0) {
      world.segment->data()[world.layout.ring(0, 1) + 1] = std::byte{1};
      corrupted.count_down();
    }
    CHECK(one.outcome.get().value_or(Fault("")).words.ends_with("corrupt.") == (rank == 1));
    group->close();
  });
}

}  // namespace

void test_messages() {
  exchanges(1, 1, 50, 500);
  exchanges(2, 1, 200, 500);
  exchanges(5, 1 << 20, 100, 20'000);
  exchanges(32, 16 << 20, 10, 3000);
  a_packet_of_a_wrong_length_fails_the_messages();
}

}  // namespace densecoll::test
