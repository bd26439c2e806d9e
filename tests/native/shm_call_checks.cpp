// The comparison of calls that NCCL gets.

#include <future>
#include <latch>

#include "engine/check/call_checker.h"
#include "random_views.h"
#include "shm_world.h"

namespace densecoll::test {
namespace {

constexpr int kRanks = 20;

struct Checked {
  Checked(const World& world, const World& second, int rank)
      : rank(rank),
        group(Group::create(rank, world.join(rank))),
        checker(CallChecker::create(group, "test", [found = found](const Fault& mismatch) {
          found->set_value(mismatch.words);
        })) {
    checker->set_timeout(120s);
    checker->compare_over(second.join(rank));
  }
  ~Checked() {
    checker->finish();
    checker->take_mismatch();
    group->close();
  }

  void note(Operation operation, int64_t count, int64_t to_last_rank = 0) const {
    Call call;
    call.operation = operation;
    call.dtype = {{'u'}, Scalar::kUInt32, 4};
    call.blocks.assign(is_pairwise(operation) ? kRanks : 1, Block(View::flat(nullptr, 4, count)));
    if (is_pairwise(operation)) call.outgoing = call.blocks;
    if (to_last_rank > 0) call.outgoing.back() = Block(View::flat(nullptr, 4, to_last_rank));
    checker->note(call, /*captured=*/false, /*among_threads=*/false);
  }
  void barrier() const {
    Cancellation cancellation;
    checker->await_barrier(checker->note_barrier(/*is_compared=*/true),
                           {"", 0, "", rank, 120s, cancellation});
  }
  bool is_told(const std::string& ending) const {
    return found->get_future().get().ends_with(ending);
  }

  const int rank;
  const std::shared_ptr<std::promise<std::string>> found =
      std::make_shared<std::promise<std::string>>();
  const std::shared_ptr<Group> group;
  const std::shared_ptr<CallChecker> checker;
};

void on_each_rank(auto body) {
  const World world(kRanks, 1, Reads::kNever), second(kRanks, 1, Reads::kNever);
  std::latch joined(kRanks);
  world.on_each_rank([&](int rank) {
    const Checked checked(world, second, rank);
    joined.arrive_and_wait();
    body(checked, rank);
  });
}

void matching_calls_pass() {
  on_each_rank([](const Checked& checked, int rank) {
    for (int call = 1; call <= 300; ++call) {
      checked.note(call % 3 ? Operation::kAllReduce : Operation::kAllToAll, call);
      checked.checker->note(MessageHeader{(rank + 1) % kRanks, true, true, call, {'u'}});
      checked.checker->note(MessageHeader{(rank + kRanks - 1) % kRanks, false, true, call, {'u'}});
      if (call % 140 == 0) checked.barrier();
    }
    checked.checker->finish();
    CHECK(!checked.checker->failure() && checked.checker->matched() == 302);
  });
}

void the_first_difference_is_named() {
  on_each_rank([](const Checked& checked, int rank) {
    for (int call = 1; call <= 200; ++call) {
      checked.note(Operation::kAllReduce, rank == 19 && call >= 77 ? 1 : call);
    }
    CHECK(checked.is_told("In all_reduce #77, rank 19 passed 1 x u, ranks 0-18 passed 77 x u."));
    CHECK(checked.checker->matched() <= 76);
  });
}

void an_uneven_pair_is_named() {
  on_each_rank([](const Checked& checked, int rank) {
    checked.note(Operation::kAllToAll, 4, rank == 9 ? 5 : 0);
    CHECK(checked.is_told("In all_to_all #1, rank 9 sends 5 x u to rank 19, which expects 4."));
  });
}

void a_call_after_a_rank_has_left_is_named() {
  on_each_rank([](const Checked& checked, int rank) {
    checked.note(Operation::kAllReduce, 4);
    if (rank == 9) return;
    if (rank == 19) checked.note(Operation::kBroadcast, 4);
    CHECK(
        checked.is_told("Rank 19 called broadcast #2, but rank 9 destroyed the group or exited."));
  });
}

}  // namespace

void test_call_checks() {
  matching_calls_pass();
  the_first_difference_is_named();
  an_uneven_pair_is_named();
  a_call_after_a_rank_has_left_is_named();
}

}  // namespace densecoll::test
