#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "engine/p2p/matcher.h"

namespace densecoll {

// Runs one group's point-to-point messages, apart from its collectives. Any thread may call it.
//
// A thread that waits for a message makes progress on all messages. While some are pending and
// nobody waits, a background thread does. That thread keeps the engine alive, and ends soon after
// its last packet has left. A message's `done` runs on any of these threads.
class ProgressEngine : public std::enable_shared_from_this<ProgressEngine> {
 public:
  // `on_failure` is called when the engine itself finds an error, and not for fail(). `meanwhile`
  // is set only if MPI allows no background thread. Waits then call it to advance the other groups'
  // messages.
  ProgressEngine(std::shared_ptr<HostConnection> connection, void (*meanwhile)(),
                 std::function<void(const Fault&)> on_failure);
  ~ProgressEngine();

  const MessageLimits& limits() const { return limits_; }

  // Starts a message. If this throws ThreadShortage, the message has not been posted.
  void post(const MessagePtr& message);
  // Starts the message's timeout. If it makes no progress for that long, the group fails.
  void watch(Message& message);
  // Makes progress until the message is over. Returns false if the deadline comes first.
  bool wait(const Message& message, Clock::time_point deadline);
  // Makes progress once, if there is no background thread.
  void poll();

  // poll() without running any `done`, for use inside another wait. Returns whether anything moved.
  bool advance_quietly();

  // Why the peer will never take part again, if it has left or died. Nothing once the engine has
  // ended.
  Failure fate(int peer);
  // The messages that the program waits for, and that are not moving.
  std::vector<AwaitedMessage> awaited();

  // Takes no more messages. Those that are pending still run, as far as the peers let them.
  void close();
  // Fails all messages, here and on the peers. When it returns, no tensor is written any more.
  void fail(const Fault& reason);

  // After close(), as the process or MPI ends: makes progress until no message is pending.
  void await_closed();

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock enter();
  bool attempt(Lock& lock, const auto& action);
  bool progress_once(Lock& lock);
  void work(Lock& lock, Clock::time_point deadline, const auto& enough);
  bool busy() const { return connection_ && (!matcher_->idle() || !flushed_); }
  void leave(const Failure& reason);
  void deliver(Lock& lock);
  void ensure_progress();
  std::function<void()> server();
  void serve();

  const int rank_;
  const MessageLimits limits_;
  void (*const meanwhile_)();
  const bool threaded_ = !meanwhile_;
  const std::function<void(const Fault&)> on_failure_;
  std::atomic<int> contenders_{0};  // Threads that want the mutex briefly. Publishes nothing.

  std::mutex mutex_;
  std::condition_variable changed_;
  // Null once this rank has left. A sleeping thread holds a reference, to keep the futex alive.
  std::shared_ptr<HostConnection> connection_;
  std::deque<MessagePtr> ended_;
  std::optional<Matcher> matcher_;
  Failure failure_;
  Clock::time_point inspected_{};
  uint64_t posted_ = 0;
  int waiters_ = 0;
  bool flushed_ = true;
  bool has_thread_ = false;
  bool is_parked_ = false;  // The background thread sleeps until a wait is over.
  bool closed_ = false;
  bool is_exiting_ = false;
};

}  // namespace densecoll
