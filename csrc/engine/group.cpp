#include "engine/group.h"

#include <thread>
#include <utility>
#include <vector>

#include "base/process.h"
#include "base/threads.h"
#include "engine/check/call_checker.h"
#include "engine/p2p/progress_engine.h"

namespace densecoll {
namespace {

template <class T>
std::vector<std::shared_ptr<T>> all() {
  return process_state<Instances<T>>().alive();
}

// Drives all groups' messages and call checks, for an MPI that allows no second thread.
void advance_all_messages() {
  for (const auto& progress_engine : all<ProgressEngine>()) {
    while (progress_engine->advance_quietly()) {
    }
  }
  CallChecker::poll_all_unthreaded();
}

// A process that is failing does not wait for its peers.
void end_groups_at_exit(int status) {
  if (status != 0) return;
  Group::close_all();
  CallChecker::exit_if_unraised();
}

}  // namespace

Group::Group(int rank, std::shared_ptr<HostConnection> connection)
    : rank_(rank),
      threaded_(!connection || connection->is_threaded()),
      forks_(fork_count()),
      connection_(std::move(connection)) {}

std::shared_ptr<Group> Group::create(int rank, std::shared_ptr<HostConnection> connection) {
  at_exit(ExitStep::kEndGroups, end_groups_at_exit);
  // A forked child has none of the threads, and must not touch the parent's transport.
  const auto destroy = [](Group* group) {
    if (!group->inherited()) delete group;
  };
  const std::shared_ptr<Group> group(new Group(rank, connection), destroy);
  process_state<Instances<Group>>().add(group);
  if (connection) {
    group->progress_engine_ = std::make_shared<ProgressEngine>(
        std::move(connection), group->threaded_ ? nullptr : advance_all_messages,
        [weak = std::weak_ptr(group)](const Fault& reason) {
          if (const std::shared_ptr<Group> alive = weak.lock()) alive->fail(reason);
        });
    // A progress engine with pending messages outlives its group.
    process_state<Instances<ProgressEngine>>().add(group->progress_engine_);
  }
  return group;
}

std::shared_ptr<HostConnection> Group::connection() const {
  const Lock lock(mutex_);
  return connection_;
}

bool Group::inherited() const {
  return forks_ != fork_count();
}

Failure Group::unusable(const Call& call) const {
  const auto prefix = [&] { return error_prefix(name(call.operation), sequence_ + 1, call.group); };
  if (inherited()) {
    return prefix() + "the group belongs to the process that this one was forked from.";
  }
  if (closed_ && cancellation_.cause() == Cancellation::kAbort) return prefix() + why_stopped();
  if (closed_) return prefix() + "the group was destroyed.";
  if (running_ != std::this_thread::get_id()) return std::nullopt;
  return prefix() + "a signal handler cannot call the group whose collective it has interrupted.";
}

bool Group::try_run(const Call& call, const Executor& executor, Failure& failure) {
  Lock lock = inherited() ? Lock() : Lock(mutex_);
  if ((failure = unusable(call))) return true;
  if (running_ || !queue_.empty()) return false;
  among_threads_ |= std::this_thread::get_id() != maker_;
  failure = run(call, executor, ++sequence_, lock);
  return true;
}

uint64_t Group::submit(Call call, Executor executor, Done done) {
  Lock lock = inherited() ? Lock() : Lock(mutex_);
  if (const Failure failure = unusable(call)) {
    const uint64_t sequence = sequence_ + 1;
    lock = Lock();
    done(failure);
    return sequence;
  }
  // The thread is started first, so that a call which throws ThreadShortage is never queued.
  if (threaded_ && !has_thread_) {
    start_thread("densecoll", [self = shared_from_this()] { self->serve(); }).detach();
    has_thread_ = true;
  }
  among_threads_ |= std::this_thread::get_id() != maker_;
  const uint64_t sequence = ++sequence_;
  queue_.emplace_back(new Job{std::move(call), std::move(executor), sequence, std::move(done)});
  threaded_ ? changed_.notify_all() : run_queue(lock);
  return sequence;
}

void Group::forget_last_call() {
  const Lock lock(mutex_);
  --sequence_;
}

uint64_t Group::sequence() const {
  const Lock lock(mutex_);
  return sequence_;
}

bool Group::has_run_queue_to(uint64_t sequence) const {
  const Lock lock(mutex_);
  return queue_.empty() || queue_.front()->sequence > sequence;
}

std::optional<std::pair<Operation, uint64_t>> Group::running_call() const {
  const Lock lock(mutex_);
  return running_ ? std::optional(running_call_) : std::nullopt;
}

Failure Group::failure() const {
  if (inherited()) return std::nullopt;
  const Lock lock(mutex_);
  if (broken_ || pending_failure_) return broken_ ? broken_ : pending_failure_;
  return cancellation_.cause() == Cancellation::kNone ? std::nullopt : Failure(why_stopped());
}

Failure Group::run(const Call& call, const Executor& executor, uint64_t sequence, Lock& lock) {
  running_ = std::this_thread::get_id();
  running_call_ = {call.operation, sequence};
  const OperationContext context{name(call.operation),
                                 sequence,
                                 call.group,
                                 rank_,
                                 call.timeout,
                                 cancellation_,
                                 threaded_ ? nullptr : advance_all_messages,
                                 among_threads_};
  lock.unlock();
  Failure failure;
  if (broken_) {
    failure = context.prefix() + out_of_use(*broken_);
  } else {
    try {
      // After an expired wait(), the call still runs, to find out which ranks are late.
      if (cancellation_.cause() != Cancellation::kExpiry) context.check();
      executor(call, context, connection_.get());
      if (connection_) connection_->finish();
    } catch (const Mismatch& mismatch) {
      if (connection_) connection_->finish();
      failure = context.prefix() + Fault(mismatch.what(), Fault::kMismatch);
    } catch (const std::exception& error) {
      lock.lock();
      // The peers may have heard of this rank's own reason first, and be repeating it.
      const bool own = cancellation_.cause() == Cancellation::kAbort ||
                       cancellation_.cause() == Cancellation::kCtrlC;
      const Fault cause = pending_failure_ ? out_of_use(*pending_failure_)
                          : own            ? why_stopped()
                                           : fault_of(error);
      failure = broken_ = context.prefix() + cause;
      lock.unlock();
      leave(cause);
      if (progress_engine_) progress_engine_->fail(cause);
    }
  }
  lock.lock();
  running_.reset();
  if (cancellation_.cause() != Cancellation::kNone && !pending_failure_)
    pending_failure_ = why_stopped();
  apply_pending_failure();
  leave_if_closed();
  if (!queue_.empty()) changed_.notify_all();
  return failure;
}

void Group::run_queue(Lock& lock) {
  while (true) {
    changed_.wait(lock, [&] { return !running_ || queue_.empty(); });
    if (queue_.empty()) return;
    const Job& next = *queue_.front();
    const Failure failure = run(next.call, next.executor, next.sequence, lock);
    std::unique_ptr<Job> job = std::move(queue_.front());
    queue_.pop_front();
    leave_if_closed();
    lock.unlock();
    job->done(failure);
    drop(job);
    lock.lock();
  }
}

void Group::serve() {
  for (Lock lock(mutex_); !has_left_; run_queue(lock)) {
    changed_.wait(lock, [&] { return !queue_.empty() || has_left_; });
  }
}

void Group::leave(const Failure& reason) {
  if (connection_) connection_->leave(kCollectives, reason);
}

void Group::leave_if_closed() {
  if (!closed_ || running_ || !queue_.empty() || has_left_) return;
  if (!broken_) leave(cancellation_.cause() == Cancellation::kNone ? Failure() : why_stopped());
  connection_.reset();
  has_left_ = true;
  changed_.notify_all();
}

void Group::apply_pending_failure() {
  if (!pending_failure_ || running_ || broken_ || has_left_) return;
  broken_ = pending_failure_;
  leave(pending_failure_);
}

void Group::fail(const Fault& reason) {
  if (progress_engine_) progress_engine_->fail(reason);
  const Lock lock(mutex_);
  if (!pending_failure_) pending_failure_ = reason;
  cancellation_.request(Cancellation::kAbort);
  apply_pending_failure();
}

void Group::close() {
  if (inherited()) return;
  if (progress_engine_) progress_engine_->close();
  for (const auto& callbacks : callbacks_) callbacks->close();
  const Lock lock(mutex_);
  closed_ = true;
  leave_if_closed();
}

void Group::abort() {
  cancellation_.request(Cancellation::kAbort);
  if (progress_engine_ && !inherited()) progress_engine_->fail(was_aborted(rank_));
  close();
}

void Group::close_all() {
  CallChecker::finish_all();
  const auto groups = all<Group>();
  for (const auto& group : groups) group->close();
  for (const auto& progress_engine : all<ProgressEngine>()) progress_engine->await_closed();
  for (const auto& group : groups) {
    Lock lock(group->mutex_);
    group->changed_.wait(lock, [&] { return group->has_left_; });
  }
}

}  // namespace densecoll
