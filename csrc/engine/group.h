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

#include "engine/call.h"
#include "kernels/kernels.h"
#include "transport/transport.h"

namespace densecoll {

// The message of a collective that failed.
using Failure = std::optional<std::string>;

// Runs one group's collectives one at a time, in the order of the calls. Any thread may call it.
//
// Its own thread starts with the first queued call, sleeps while there is none, and keeps the group
// alive until close() has been called and the peers have left too. So nobody ever joins it.
class Group : public std::enable_shared_from_this<Group> {
 public:
  using Done = std::function<void(const Failure&)>;

  static std::shared_ptr<Group> create(std::shared_ptr<Transport> transport, const Kernels& kernels,
                                       bool exact);

  // Runs the call on this thread and returns true, unless other calls are ahead of it.
  bool try_run(Call& call, Failure& failure);
  // Queues the call, and returns its sequence number. `done` runs on the group's thread. If the
  // transport allows no such thread, or this is that thread, the call is over on return.
  uint64_t submit(Call call, Done done);
  // For a `done` that waits for a queued call, which would otherwise wait for it in turn.
  void run_queue_if_own_thread();
  // The number of calls so far.
  uint64_t sequence() const;

  // Takes no more calls. Those queued still run. Does not wait.
  void close();
  // Also fails the calls that have not begun to move data, here and on the peers.
  void abort();

  // For the end of the process, over all groups. Each wait is bounded by the calls' timeouts.
  static void finish_all_calls(bool abort_first);
  static void close_all();

 private:
  struct Job {
    Call call;
    uint64_t sequence;
    Done done;
  };
  using Lock = std::unique_lock<std::mutex>;

  Group(std::shared_ptr<Transport> transport, const Kernels& kernels, bool exact);
  bool inherited() const;
  Failure unusable(const Call& call) const;
  Failure run(Call& call, uint64_t sequence, Lock& lock);
  void run_queue(Lock& lock);
  void wake();
  void serve();
  void leave();

  const Kernels& kernels_;
  const bool exact_;
  const bool threaded_;
  const unsigned forks_;                // How many forks had led to the process that made it.
  std::atomic<bool> cancelled_{false};  // Publishes nothing but itself.

  // Only the thread that set running_ touches these.
  std::shared_ptr<Transport> transport_;
  Failure broken_;  // The error that left the ranks out of step.
  Timeout longest_timeout_ = kLeavingTimeout;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> queue_;
  std::thread::id thread_;
  uint64_t sequence_ = 0;
  int unfinished_ = 0;  // Jobs whose `done` has not returned.
  bool running_ = false;
  bool closed_ = false;
  bool left_ = false;
};

}  // namespace densecoll
