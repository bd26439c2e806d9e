#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "base/context.h"
#include "base/shutdown.h"

namespace densecoll {

// Runs the program's callbacks on threads of its own, so that no call waits for one. Any thread may
// call it.
//
// Tasks run one at a time and in order. But a callback may wait for a future whose task is behind
// it, where we cannot see that wait. So the next task starts anyway after a second, and an *urgent*
// one starts at once.
class Callbacks : public std::enable_shared_from_this<Callbacks> {
 public:
  // Whether this thread is in a task of any instance.
  static bool are_running_here();

  // Must precede each post(), which then has a thread. Throws ThreadShortage.
  void expect();
  void post(const void* key, bool is_urgent, std::function<void()> task);

  // Makes the task that was posted under this key urgent, if it has not started.
  void hurry(const void* key);

  // From now on, a thread ends as soon as it has no task to run or to expect.
  void close();

 private:
  struct Task {
    const void* key;
    std::function<void()> run;
    ExitDelay delay{ExitDelay::kPendingCall};
  };

  void ensure_idle_thread();
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Task> in_turn_, urgent_;
  Clock::time_point next_turn_{};  // When the next task starts, if the last one is still running.
  int expected_ = 0;
  int threads_ = 0;
  int idle_threads_ = 0;
  bool is_closed_ = false;
};

}  // namespace densecoll
