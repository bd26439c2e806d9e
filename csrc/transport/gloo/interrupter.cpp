#include "transport/gloo/interrupter.h"

#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <mutex>
#include <vector>

#include "base/process.h"
#include "base/threads.h"
#include "transport/gloo/waiter.h"

namespace densecoll::gloo {
namespace {

struct Interrupter {
  struct Wait {
    c10d::Work* work;
    bool is_seen = false;  // By the thread, at its last look.
  };

  void run() {
    for (std::unique_lock lock(mutex);;) {
      is_asleep = true;
      changed.wait(lock, [&] { return !waits.empty(); });
      is_asleep = false;
      for (Wait& wait : waits) {
        if (std::exchange(wait.is_seen, true)) wait.work->abort();
      }
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(25));
      lock.lock();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Wait> waits;
  bool has_thread = false;
  bool is_asleep = false;
};

}  // namespace

void start_interrupter() {
  Interrupter& interrupter = process_state<Interrupter>();
  const std::lock_guard lock(interrupter.mutex);
  if (interrupter.has_thread) return;
  start_thread("densecoll-gloo", [&] { interrupter.run(); }).detach();
  interrupter.has_thread = true;
}

bool wait_a_moment(c10d::Work& work) {
  Interrupter& interrupter = process_state<Interrupter>();
  {
    const std::lock_guard lock(interrupter.mutex);
    interrupter.waits.push_back({&work});
    if (interrupter.is_asleep) interrupter.changed.notify_one();
  }
  const auto forget = c10::make_scope_exit([&] {
    const std::lock_guard lock(interrupter.mutex);
    std::erase_if(interrupter.waits, [&](const auto& wait) { return wait.work == &work; });
  });
  return work.wait(kForever);
}

}  // namespace densecoll::gloo
