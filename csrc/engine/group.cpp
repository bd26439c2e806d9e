#include "engine/group.h"

#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include "base/process.h"
#include "base/threads.h"
#include "engine/check/call_checker.h"
#include "engine/p2p/progress_engine.h"

namespace densecoll {
namespace {

thread_local int callback_depth = 0;
// Once callbacks are stopped, any other thread may outlive Python.
thread_local bool is_exiting_thread = false;

// The groups of this process.
struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
  // A progress engine with pending messages outlives its group.
  std::vector<std::weak_ptr<ProgressEngine>> progress_engines;

  template <class T>
  std::vector<std::shared_ptr<T>> alive(const std::vector<std::weak_ptr<T>>& all) {
    const std::lock_guard lock(mutex);
    std::vector<std::shared_ptr<T>> found;
    for (const auto& weak : all) {
      if (auto one = weak.lock()) found.push_back(std::move(one));
    }
    return found;
  }

  template <class T>
  void add(std::vector<std::weak_ptr<T>>& all, const std::shared_ptr<T>& one) {
    const std::lock_guard lock(mutex);
    std::erase_if(all, [](const auto& weak) { return weak.expired(); });
    all.push_back(one);
  }
};

// Drives all groups' messages and call checks, for an MPI that allows no second thread.
void advance_all_messages() {
  Registry& registry = process_state<Registry>();
  for (const auto& progress_engine : registry.alive(registry.progress_engines)) {
    while (progress_engine->advance_quietly()) {
    }
  }
  CallChecker::poll_all_unthreaded();
}

// A process that is failing does not wait for its peers.
void end_groups_at_exit(int status, void*) {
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
  // Handlers run last to first, so this one precedes those of the libraries that are loaded by now.
  [[maybe_unused]] static const int exit_handler = on_exit(end_groups_at_exit, nullptr);
  // A forked child has none of the threads, and must not touch the parent's transport.
  const auto destroy = [](Group* group) {
    if (!group->inherited()) delete group;
  };
  const std::shared_ptr<Group> group(new Group(rank, connection), destroy);
  Registry& registry = process_state<Registry>();
  registry.add(registry.groups, group);
  if (connection) {
    group->progress_engine_ = std::make_shared<ProgressEngine>(
        std::move(connection), group->threaded_ ? nullptr : advance_all_messages,
        [weak = std::weak_ptr(group)](const Fault& reason) {
          if (const std::shared_ptr<Group> alive = weak.lock()) alive->fail(reason);
        });
    registry.add(registry.progress_engines, group->progress_engine_);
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

void Group::note_caller(Call& call) {
  call.among_threads = among_threads_ |= std::this_thread::get_id() != maker_;
}

bool Group::try_run(Call& call, const Executor& executor, Failure& failure) {
  Lock lock = inherited() ? Lock() : Lock(mutex_);
  if ((failure = unusable(call))) return true;
  if (running_ || !queue_.empty()) return false;
  note_caller(call);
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
  const bool in_background = threaded_ && !callbacks_stopped_;
  const bool urgent = in_background && callback_depth > 0;
  // Threads are started first, so that a call which throws ThreadShortage is never queued.
  if (in_background && !has_thread_) {
    start_thread("densecoll", [self = shared_from_this()] { self->serve(); }).detach();
    has_thread_ = true;
  }
  if (urgent && in_callbacks_ > 0 && !has_urgent_thread_) {
    start_thread("densecoll-spare", [self = shared_from_this()] { self->run_urgent(); }).detach();
    has_urgent_thread_ = true;
  }
  note_caller(call);
  const uint64_t sequence = ++sequence_;
  queue_.push_back({std::move(call), std::move(executor), sequence, std::move(done),
                    std::this_thread::get_id(), urgent, std::nullopt});
  ++unfinished_;
  urgent_ += urgent;
  if (in_background) {
    guard_queue();
    changed_.notify_all();
  } else {
    run_queue(lock);
  }
  return sequence;
}

void Group::expedite_if_in_callback(uint64_t sequence) {
  if (callback_depth == 0) return;
  Lock lock(mutex_);
  for (auto* jobs : {&queue_, &ended_}) {
    const auto job = std::ranges::find(*jobs, sequence, &Job::sequence);
    if (job != jobs->end() && !std::exchange(job->urgent, true)) ++urgent_;
  }
  guard_queue();
  changed_.notify_all();
  if (urgent_ > 0 && in_callbacks_ > 0 && !has_urgent_thread_) run_queue(lock);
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
  return queue_.empty() || queue_.front().sequence > sequence;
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

Failure Group::run(Call& call, const Executor& executor, uint64_t sequence, Lock& lock) {
  running_ = std::this_thread::get_id();
  running_call_ = {call.operation, sequence};
  lock.unlock();
  const OperationContext context{name(call.operation),
                                 sequence,
                                 call.group,
                                 rank_,
                                 call.timeout,
                                 cancellation_,
                                 threaded_ ? nullptr : advance_all_messages};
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
      failure = context.prefix() + mismatch.what();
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

// The job stays in the queue while it runs, where expedite_if_in_callback() can find it.
void Group::run_next(Lock& lock) {
  Job& job = queue_.front();
  job.failure = run(job.call, job.executor, job.sequence, lock);
  ended_.push_back(std::move(job));
  queue_.pop_front();
  leave_if_closed();
}

void Group::deliver(std::deque<Job>::iterator ended, Lock& lock) {
  auto job = std::make_unique<Job>(std::move(*ended));
  ended_.erase(ended);
  urgent_ -= job->urgent;
  if (callbacks_stopped_ && !is_exiting_thread && job->caller != std::this_thread::get_id()) {
    job.release();
  } else {
    // `done` runs the user's callbacks, and destroying it may need the GIL.
    ++in_callbacks_;
    ++callbacks_begun_;
    guard_queue();
    lock.unlock();
    ++callback_depth;
    job->done(job->failure);
    job.reset();
    --callback_depth;
    lock.lock();
    --in_callbacks_;
  }
  --unfinished_;
  changed_.notify_all();
}

void Group::run_queue(Lock& lock) {
  while (true) {
    changed_.wait(lock, [&] { return !running_ || queue_.empty() || !ended_.empty(); });
    if (!ended_.empty()) {
      deliver(ended_.begin(), lock);
    } else if (!queue_.empty()) {
      run_next(lock);
    } else {
      return;
    }
  }
}

// Starts spare threads, since a callback may be waiting for the future of a call that is queued
// behind it. If no thread can start here, each later call and callback tries again.
void Group::guard_queue() {
  if (!threaded_ || in_callbacks_ == 0 || (queue_.empty() && ended_.empty())) return;
  const auto spare = [&](void (Group::*duty)()) {
    return try_thread("densecoll-spare", [self = shared_from_this(), duty] { (*self.*duty)(); });
  };
  if (urgent_ > 0 && !has_urgent_thread_) has_urgent_thread_ = spare(&Group::run_urgent);
  if (!has_spare_thread_) has_spare_thread_ = spare(&Group::take_over);
}

// Runs the queue up to the first urgent call, and completes that one alone. The calls before it
// are completed in their turn, so their callbacks still follow the one that is running.
void Group::run_urgent() {
  Lock lock(mutex_);
  while (urgent_ > 0) {
    if (const auto job = std::ranges::find(ended_, true, &Job::urgent); job != ended_.end()) {
      has_urgent_thread_ = false;  // This call's own callbacks may need another spare thread.
      return deliver(job, lock);
    }
    if (running_) {
      changed_.wait(lock);
    } else {
      run_next(lock);
    }
  }
  has_urgent_thread_ = false;
}

// Runs the queue on a spare thread, once no callback has begun for kLongestCallback and one is
// still running.
void Group::take_over() {
  Lock lock(mutex_);
  uint64_t seen;
  do {
    seen = callbacks_begun_;
    lock.unlock();
    std::this_thread::sleep_for(kLongestCallback);
    lock.lock();
  } while (seen != callbacks_begun_);
  has_spare_thread_ = false;
  if (in_callbacks_ > 0) run_queue(lock);
}

void Group::serve() {
  Lock lock(mutex_);
  const auto has_work = [&] { return !queue_.empty() || !ended_.empty(); };
  while (!has_left_ || has_work()) {
    changed_.wait(lock, [&] { return has_work() || has_left_; });
    run_queue(lock);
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
  const Lock lock(mutex_);
  closed_ = true;
  leave_if_closed();
}

void Group::abort() {
  cancellation_.request(Cancellation::kAbort);
  if (progress_engine_ && !inherited()) progress_engine_->fail(was_aborted(rank_));
  close();
}

void Group::stop_callbacks() {
  using namespace std::chrono_literals;
  const Clock::time_point deadline = Clock::now() + 2s;
  is_exiting_thread = true;
  Registry& registry = process_state<Registry>();
  for (const auto& progress_engine : registry.alive(registry.progress_engines))
    progress_engine->stop_callbacks(deadline);
  for (const auto& group : registry.alive(registry.groups)) {
    Lock lock(group->mutex_);
    group->changed_.wait_until(lock, deadline, [&] { return group->unfinished_ == 0; });
    group->changed_.wait_for(lock, 30s, [&] { return group->in_callbacks_ == 0; });
    group->callbacks_stopped_ = true;
  }
}

void Group::close_all() {
  CallChecker::finish_all();
  Registry& registry = process_state<Registry>();
  const auto groups = registry.alive(registry.groups);
  for (const auto& group : groups) group->close();
  for (const auto& progress_engine : registry.alive(registry.progress_engines))
    progress_engine->await_closed();
  for (const auto& group : groups) {
    Lock lock(group->mutex_);
    group->changed_.wait(lock, [&] { return group->has_left_; });
  }
}

}  // namespace densecoll
