#pragma once

#include <functional>

namespace densecoll {

// The watchdog is the process's one thread for what must be looked at from time to time. It sleeps
// while it has no task. This starts it unless it runs, or throws ThreadShortage.
void start_watchdog();

// While this lives, the watchdog calls `inspect` every 25 ms, oldest task first. Any thread may
// make one. The destructor waits for a call that is under way, unless that call has invoked it.
class WatchdogTask {
 public:
  // Throws ThreadShortage.
  explicit WatchdogTask(std::function<void()> inspect);
  WatchdogTask(const WatchdogTask&) = delete;
  WatchdogTask& operator=(const WatchdogTask&) = delete;
  ~WatchdogTask();

 private:
  friend struct Watchdog;

  struct Watchdog& watchdog_;
  const std::function<void()> inspect_;
};

}  // namespace densecoll
