#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "base/callbacks.h"
#include "engine/execute.h"
#include "transport/host_connection.h"

namespace densecoll {

class ProgressEngine;

// Runs one group's collectives one at a time, in the order of the calls. Any thread may call it.
//
// The group's thread starts with the first queued call, and sleeps while there is none. It keeps
// the group alive until close() has been called and the queue is empty, so it is never joined.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // Must not block, so the program's own callbacks go to callbacks().
  using Done = std::function<void(const Failure&)>;

  // Without a connection, the group only puts calls in order, and has no messages.
  static std::shared_ptr<Group> create(int rank, std::shared_ptr<HostConnection> connection);

  // Runs the call on this thread and returns true, unless other calls are ahead of it.
  bool try_run(const Call& call, const Executor& executor, Failure& failure);
  // Queues the call, and returns its sequence number. `done` runs on the group's thread. If
  // the transport allows no such thread, the call is over on return. Throws ThreadShortage, and
  // then has queued nothing.
  uint64_t submit(Call call, Executor executor, Done done);
  // Collectives and messages each have their own. Null if the transport allows no second thread.
  std::shared_ptr<Callbacks> callbacks(Service service) const {
    return threaded_ ? callbacks_[service == kMessages] : nullptr;
  }

  // Gives back the sequence number of a call that the peers never heard of.
  void forget_last_call();
  // The number of calls so far.
  uint64_t sequence() const;
  // Whether the queued calls up to that sequence number have all run.
  bool has_run_queue_to(uint64_t sequence) const;
  // The operation and sequence number of the call that is running, if one is.
  std::optional<std::pair<Operation, uint64_t>> running_call() const;
  // Why the group is out of use. Nothing if it is healthy or was closed cleanly.
  Failure failure() const;
  // Whether this process is a forked child of the one that made the group.
  bool inherited() const;

  bool is_threaded() const { return threaded_; }
  // Null once the group has been closed and has run its last call.
  std::shared_ptr<HostConnection> connection() const;
  // Runs the group's point-to-point messages, and closes and fails with the group.
  const std::shared_ptr<ProgressEngine>& progress_engine() const { return progress_engine_; }

  // Takes no more calls. Those queued still run. Does not wait.
  void close();
  // close(), and also fails the pending calls, here and on the peers.
  void abort();
  // Cancels the running call, or else the next. That call fails unless it completes first, and all
  // later ones fail.
  void stop(Cancellation::Cause cause, Timeout timeout) { cancellation_.request(cause, timeout); }
  Fault why_stopped() const { return cancellation_.reason(rank_); }
  // Puts the group out of use for an error from outside its collectives.
  void fail(const Fault& reason);

  // Closes all groups and waits for their calls. Runs when the process exits with status 0.
  static void close_all();

 private:
  struct Job {
    Call call;
    Executor executor;
    uint64_t sequence;
    Done done;
    ExitDelay delay{ExitDelay::kPendingCall};
  };
  using Lock = std::unique_lock<std::mutex>;

  Group(int rank, std::shared_ptr<HostConnection> connection);
  Failure unusable(const Call& call) const;
  Failure run(const Call& call, const Executor& executor, uint64_t sequence, Lock& lock);
  void run_queue(Lock& lock);
  void serve();
  void leave(const Failure& reason);
  void leave_if_closed();
  void apply_pending_failure();

  const int rank_;
  const bool threaded_;
  const unsigned forks_;  // How many forks had led to the process that made it.
  const std::thread::id maker_ = std::this_thread::get_id();
  const std::shared_ptr<Callbacks> callbacks_[2] = {std::make_shared<Callbacks>(),
                                                    std::make_shared<Callbacks>()};
  Cancellation cancellation_;

  std::shared_ptr<ProgressEngine> progress_engine_;  // Set by create().

  // While running_ is set, only the thread that set it touches these.
  std::shared_ptr<HostConnection> connection_;
  Failure broken_;  // The error that left the ranks out of step. It is written under mutex_.

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::unique_ptr<Job>> queue_;  // The first may be running.
  Failure pending_failure_;                 // From fail(), for the call that was running.
  bool among_threads_ = false;              // A thread other than `maker_` has called.
  bool has_thread_ = false;
  uint64_t sequence_ = 0;
  std::optional<std::thread::id> running_;  // The thread that is running a call.
  std::pair<Operation, uint64_t> running_call_;
  bool closed_ = false;
  bool has_left_ = false;  // The group is closed, and has run its last call.
};

}  // namespace densecoll
