#include "base/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "base/process.h"
#include "base/threads.h"

namespace densecoll {

struct Watchdog {
  void start() {
    if (thread != std::thread::id()) return;
    std::thread started = start_thread("densecoll-watch", [this] { run(); });
    thread = started.get_id();
    started.detach();
  }

  void run() {
    for (std::unique_lock lock(mutex);;) {
      is_asleep = tasks.empty();
      woken.wait(lock, [&] { return !is_asleep; });
      woken.wait_for(lock, std::chrono::milliseconds(25));
      for (const WatchdogTask* task : std::vector(tasks)) {
        if (std::ranges::find(tasks, task) == tasks.end()) continue;
        const std::function<void()> inspect = (running = task)->inspect_;
        lock.unlock();
        inspect();
        lock.lock();
        running = nullptr;
        inspected.notify_all();
      }
    }
  }

  std::mutex mutex;
  std::condition_variable woken, inspected;
  std::vector<const WatchdogTask*> tasks;
  const WatchdogTask* running = nullptr;
  std::thread::id thread;
  bool is_asleep = false;
};

void start_watchdog() {
  Watchdog& watchdog = process_state<Watchdog>();
  const std::lock_guard lock(watchdog.mutex);
  watchdog.start();
}

WatchdogTask::WatchdogTask(std::function<void()> inspect)
    : watchdog_(process_state<Watchdog>()), inspect_(std::move(inspect)) {
  const std::lock_guard lock(watchdog_.mutex);
  watchdog_.start();
  watchdog_.tasks.push_back(this);
  if (std::exchange(watchdog_.is_asleep, false)) watchdog_.woken.notify_one();
}

WatchdogTask::~WatchdogTask() {
  std::unique_lock lock(watchdog_.mutex);
  std::erase(watchdog_.tasks, this);
  if (watchdog_.thread == std::this_thread::get_id()) return;
  watchdog_.inspected.wait(lock, [&] { return watchdog_.running != this; });
}

}  // namespace densecoll
