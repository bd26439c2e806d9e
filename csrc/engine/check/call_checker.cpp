#include "engine/check/call_checker.h"

#include <unistd.h>

#include <cstdio>

#include "base/backoff.h"
#include "base/process.h"
#include "base/watchdog.h"

namespace densecoll {
namespace {

// A rank polls while it waits in a round, so rounds are rare unless the program awaits one.
constexpr Timeout kBetweenRounds{75};

// What the ranks compare first of a round's calls.
struct Summary {
  uint64_t digest;
  uint64_t balance;  // The sum over all ranks is 0 if the pairwise calls match.
};

Summary summary_of(const std::vector<CallRecord>& calls) {
  Digest digest;
  const auto add = [&]<class Field>(const Field& field) {
    if constexpr (std::is_class_v<Field>) {
      for (uint64_t word : std::bit_cast<std::array<uint64_t, 2>>(field)) digest.add(word);
    } else {
      digest.add(static_cast<uint64_t>(field));
    }
  };
  uint64_t balance = 0;
  for (const auto& [header, counts, declared] : calls) {
    std::apply([&](const auto&... fields) { (add(fields), ...); }, header.signature());
    digest.add(header.declared_shape);
    // The factor keeps the errors of two calls from cancelling.
    if (is_pairwise(header.operation)) balance += header.splits * digest.nonzero();
  }
  return {digest.value(), balance};
}

}  // namespace

// Keeps a checker until it has ended, and after that for a mismatch that has not been raised.
struct CallChecker::Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<CallChecker>> checkers;
  std::optional<WatchdogTask> task;

  std::vector<std::shared_ptr<CallChecker>> all() {
    const std::lock_guard lock(mutex);
    std::erase_if(checkers, [](const auto& checker) {
      return checker->ended_ && (!checker->has_mismatch() || checker->raised_);
    });
    return checkers;
  }

  void inspect() {
    for (const auto& checker : all()) checker->poll();
    const std::lock_guard lock(mutex);
    if (checkers.empty()) task.reset();
  }
};

CallChecker::CallChecker(const std::shared_ptr<Group>& host, int rank, std::string name,
                         OnMismatch on_mismatch)
    : host_(host),
      rank_(rank),
      name_(std::move(name)),
      on_mismatch_(std::move(on_mismatch)),
      threaded_(host->is_threaded()),
      forks_(fork_count()) {}

std::shared_ptr<CallChecker> CallChecker::create(const std::shared_ptr<Group>& host,
                                                 std::string name, OnMismatch on_mismatch) {
  const std::shared_ptr<HostConnection> connection = host->connection();
  if (!connection) return nullptr;
  Registry& registry = process_state<Registry>();
  const std::lock_guard lock(registry.mutex);
  if (!registry.task) registry.task.emplace([&registry] { registry.inspect(); });
  return registry.checkers.emplace_back(
      new CallChecker(host, connection->rank(), std::move(name), std::move(on_mismatch)));
}

void CallChecker::compare_over(std::shared_ptr<HostConnection> connection) {
  const std::shared_ptr<Group> rounds = Group::create(rank_, std::move(connection));
  // The group's thread starts here, where the program can be told if it cannot.
  rounds->submit({}, [](auto&&...) {}, [](const Failure&) {});
  const Lock lock(mutex_);
  rounds_ = rounds;
  if (ended_) rounds->abort();
}

bool CallChecker::compares_collectives() {
  const Lock lock(mutex_);
  return rounds_ != nullptr;
}

// ---- Recording

uint64_t CallChecker::add(CallRecord record) {
  Lock lock(mutex_);
  if (!lost_ && !failed_ && !closing_deadline_) calls_.push_back(std::move(record));
  const uint64_t calls = matched_ + calls_.size() + lost_.has_value();
  lock.unlock();
  poll_if_unthreaded();
  return calls;
}

void CallChecker::note(const Call& call, bool captured, bool among_threads) {
  Header header = counted_header_of(call, rank_);
  if (!call.refused) {
    header.among_threads = among_threads;
    header.form |= (call.flat && !is_pairwise(call.operation) ? kFlat : 0) |
                   (captured ? kCaptured : 0) | (call.forwarded ? kForwarded : 0);
  }
  add({call, header});
}

uint64_t CallChecker::note_agreed(Operation operation) {
  Header header{};
  header.operation = operation;
  header.form = kAgreed;
  return add({{}, header});
}

void CallChecker::note(const MessageHeader& header) {
  if (const Lock lock(mutex_); header.peer != rank_ && !ended_) new_messages_.push_back(header);
  poll_if_unthreaded();
}

uint64_t CallChecker::note_barrier(bool is_compared) {
  Lock lock(mutex_);
  wants_flush_ = true;
  lock.unlock();
  return is_compared ? note_agreed(Operation::kBarrier) : 0;
}

// ---- Comparing

void CallChecker::poll_if_unthreaded() {
  if (!threaded_ && Clock::now() >= next_poll_.load()) poll();
}

void CallChecker::poll_all_unthreaded() {
  for (const auto& checker : process_state<Registry>().all()) checker->poll_if_unthreaded();
}

// The checker goes on answering its peers for as long as the host's group is connected.
bool CallChecker::poll(std::optional<uint64_t> awaited_calls) {
  const std::lock_guard polling(poll_mutex_);
  if (ended_) return true;
  const bool may_use_host = threaded_ || gettid() == getpid();
  const std::shared_ptr<Group> host = may_use_host ? host_.lock() : nullptr;
  const std::shared_ptr<HostConnection> connection = host ? host->connection() : nullptr;
  if (may_use_host) next_poll_ = Clock::now() + std::chrono::milliseconds(1);
  if (connection && !failed_) compare_messages(*connection);

  Lock lock(mutex_);
  const bool is_late = closing_deadline_ && Clock::now() >= *closing_deadline_;
  if (is_late && !calls_.empty()) {
    note_mismatch("Rank " + std::to_string(rank_) + " reached the timeout of " +
                  in_words(timeout_) + " waiting for all others to call " + first_call() + ".");
  }
  if (failed_) {
    lock.unlock();
    if (may_use_host) act_on_failure(host.get());
    return true;
  }
  const bool has_no_host = may_use_host && !connection;
  const bool is_flushed = has_no_host || is_late || (!wants_flush_ && messages_.is_flushed());
  const bool is_settled = is_flushed && (calls_.empty() || matched_ >= awaited_calls);
  if (closing_deadline_ && calls_.empty()) {
    if (rounds_) rounds_->close();
    ended_ = has_no_host;
  }
  // A barrier is held back until the messages before it have been compared.
  if (is_flushed) start_round(awaited_calls || closing_deadline_, lock);
  return is_settled;
}

void CallChecker::compare_messages(HostConnection& host) {
  try {
    const std::vector<Packet> packets = host.control().fetch_call_checks();
    Lock lock(mutex_);
    const std::vector<MessageHeader> headers = std::exchange(new_messages_, {});
    const bool flushes = std::exchange(wants_flush_, false);
    lock.unlock();
    for (const MessageHeader& header : headers) messages_.add(header);
    if (flushes) messages_.request_flush();
    messages_.advance(packets, host);
    const Failure heard = host.control().failure();
    lock.lock();
    if (heard) note_failure(*heard, /*is_to_be_told=*/false);
  } catch (const Mismatch& mismatch) {
    const Lock lock(mutex_);
    note_mismatch(mismatch.what());
  } catch (const std::exception& error) {
    const Lock lock(mutex_);
    note_failure(fault_of(error), /*is_to_be_told=*/true);
  }
}

void CallChecker::start_round(bool is_awaited, Lock& lock) {
  if (!rounds_ || is_in_round_ || calls_.empty()) return;
  if (!is_awaited && Clock::now() < next_round_) return;
  is_in_round_ = true;
  offered_ = calls_.size();
  const std::shared_ptr<Group> rounds = rounds_;
  lock.unlock();
  Call round;
  round.group = name_;
  round.timeout = Timeout::max();  // A call that some rank never makes meets NCCL's own timeout.
  rounds->submit(
      std::move(round),
      [this](const Call&, const OperationContext& context, HostConnection* connection) {
        run_round(context, *connection);
      },
      [self = shared_from_this()](const Failure& failure) { self->end_round(failure); });
}

// Compares as many calls as all ranks have made: by a summary, and only if that differs one by one,
// which also lets through the differences that are lawful.
void CallChecker::run_round(OperationContext context, Connection& connection) {
  context.began = Clock::time_point::max();  // Ctrl-C is not meant for this wait.
  connection.begin(context);
  uint64_t count = offered_;
  connection.share(count);
  for (int peer = 0; peer < connection.size(); ++peer) {
    count = std::min(count, connection.header_as<uint64_t>(peer));
  }
  Lock lock(mutex_);
  const std::vector<CallRecord> calls(calls_.begin(),
                                      calls_.begin() + std::min(count, calls_.size()));
  lock.unlock();

  const Summary mine = summary_of(calls);
  connection.share(mine);
  uint64_t balance = 0;
  bool are_equal = true;
  for (int peer = 0; peer < connection.size(); ++peer) {
    are_equal &= connection.header_as<Summary>(peer).digest == mine.digest;
    balance += connection.header_as<Summary>(peer).balance;
  }
  for (const CallRecord& call : calls) {
    if (!are_equal || balance != 0) {
      connection.share(call.header);
      if (!headers_match(connection, call.header, [](int, const Header&) {})) {
        std::string subject(name(call.header.operation));
        for (int peer = 0; peer < connection.size(); ++peer) {
          if (connection.header_as<Header>(peer).operation != call.header.operation)
            subject = "call";
        }
        throw Mismatch("In " + subject + " #" + std::to_string(matched_ + 1) + ", " +
                       explain_mismatch(call, connection));
      }
    }
    const Lock lock(mutex_);
    if (!calls_.empty()) calls_.pop_front();
    ++matched_;
  }
}

void CallChecker::end_round(const Failure& failure) {
  const Lock lock(mutex_);
  is_in_round_ = false;
  next_round_ = Clock::now() + kBetweenRounds;
  has_round_failed_ = failure.has_value();
  if (!failure || calls_.empty()) return;
  const Header& first = calls_.front().header;
  // An agreement finds out for itself that a rank has left.
  const bool is_agreed = first.form & kAgreed && first.operation != Operation::kBarrier;
  if (failure->kind == Fault::kMismatch) {
    // All ranks have this error, and one is enough to tell the host's group.
    note_mismatch(failure->cause().words, /*is_to_be_told=*/rank_ == 0);
  } else if (failure->kind == Fault::kCallsDiffer) {
    note_failure(*failure, /*is_to_be_told=*/false);
  } else if (failure->kind == Fault::kLeft && !is_agreed) {
    note_mismatch("Rank " + std::to_string(rank_) + " called " + first_call() + ", but " +
                  failure->cause().words);
  } else {
    lost_ = failure->cause();
    calls_.clear();
  }
}

std::string CallChecker::first_call() const {
  return std::string(name(calls_.front().header.operation)) + " #" + std::to_string(matched_ + 1);
}

std::optional<std::string> CallChecker::first_unmatched() {
  const Lock lock(mutex_);
  return failed_ || calls_.empty() ? std::nullopt : std::optional(first_call());
}

// A round that is stopped names the ranks that are late.
void CallChecker::await_barrier(uint64_t calls, const OperationContext& context) {
  for (Backoff backoff(std::chrono::milliseconds(2)); !poll(calls);) {
    if (!context.overdue(backoff.pause())) continue;
    const Lock lock(mutex_);
    if (calls > matched_ && is_in_round_) {
      rounds_->stop(Cancellation::kExpiry, context.timeout);
    } else if (!lost_ && !failed_) {
      context.time_out("not all ranks have arrived.");
    }
  }
  if (const Failure reason = failure()) throw_fault(*reason);
  if (const Lock lock(mutex_); lost_ && calls > matched_) throw_fault(*lost_);
}

// ---- Failures

void CallChecker::note_failure(const Fault& reason, bool is_to_be_told) {
  if (failed_) return;
  failure_ = reason.kind == Fault::kCallsDiffer ? reason.cause() : reason;
  is_to_be_told_ = is_to_be_told;
  failed_ = true;
}

void CallChecker::note_mismatch(const std::string& words, bool is_to_be_told) {
  note_failure({"the ranks made different calls on NCCL. " + words, Fault::kCallsDiffer},
               is_to_be_told);
}

// The peers are told first. Otherwise they could first get NCCL's own error, which names no cause.
void CallChecker::act_on_failure(Group* host) {
  Lock lock(mutex_);
  const std::shared_ptr<Group> rounds = rounds_;
  const bool stops_round =
      !has_round_failed_;  // Or a peer would hear only that this rank has left.
  ended_ = true;
  lock.unlock();
  if (host && is_to_be_told_) host->fail(*failure_);
  if (rounds && stops_round) rounds->fail(*failure_);
  if (rounds) rounds->close();
  if (!has_mismatch()) return;
  // The program may be in a wait for the GPU, and never call the group again.
  if (is_to_be_told_) {
    std::fprintf(stderr, "densecoll: in group \"%s\", %s\n", name_.c_str(),
                 failure_->words.c_str());
  }
  on_mismatch_(*failure_);
}

Failure CallChecker::take_mismatch() {
  if (!has_mismatch()) return {};
  raised_ = true;
  return failure_;
}

Failure CallChecker::take_unraised() {
  if (forks_ != fork_count() || !has_mismatch() || raised_.exchange(true)) return {};
  return "densecoll: in group \"" + name_ + "\", " + *failure_;
}

// ---- Ending

void CallChecker::give_up() {
  if (forks_ != fork_count()) return;
  Lock lock(mutex_);
  const std::shared_ptr<Group> rounds = failed_ ? nullptr : rounds_;
  lost_ = was_aborted(rank_);
  calls_.clear();
  closing_deadline_ = Clock::now();
  lock.unlock();
  if (rounds) rounds->abort();
}

void CallChecker::close() {
  if (forks_ != fork_count()) return;
  const Lock lock(mutex_);
  if (closing_deadline_) return;
  closing_deadline_ = deadline_after(timeout_);
  wants_flush_ = true;
}

void CallChecker::await_end() {
  const Clock::time_point began = Clock::now();
  for (Backoff backoff(std::chrono::milliseconds(2)); !poll(UINT64_MAX); backoff.pause()) {
    poll_all_unthreaded();
    if (ctrl_c_ends_wait(began)) give_up();
  }
}

// A peer with no thread answers only when it next calls, so waiting for it here could deadlock.
void CallChecker::finish() {
  if (forks_ != fork_count()) return;
  close();
  threaded_ ? await_end() : poll_if_unthreaded();
}

void CallChecker::finish_all() {
  const auto checkers = process_state<Registry>().all();
  for (const auto& checker : checkers) checker->close();
  for (const auto& checker : checkers) checker->await_end();
  for (const auto& checker : checkers) {
    const std::lock_guard polling(checker->poll_mutex_);  // MPI may be finalized next.
    checker->ended_ = true;
  }
}

void CallChecker::exit_if_unraised() {
  for (const auto& checker : process_state<Registry>().all()) {
    const Failure error = checker->take_unraised();
    if (!error) continue;
    std::fprintf(stderr, "%s Rank %d exits with status 1.\n", error->words.c_str(), checker->rank_);
    std::fflush(nullptr);
    std::_Exit(1);
  }
}

}  // namespace densecoll
