#include "transport/mpi/watchdog.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "transport/mpi/runtime.h"

namespace densecoll::mpi {

// Never destroyed, since it guards MPI_Finalize while the process exits.
class Watchdog {
 public:
  static Watchdog& get() {
    static Watchdog* const watchdog = new Watchdog;
    return *watchdog;
  }

  void add(const Watch* watch) {
    const std::lock_guard lock(mutex_);
    watches_.push_back(watch);
    if (std::exchange(asleep_, false)) changed_.notify_one();
  }

  void remove(const Watch* watch) {
    const std::lock_guard lock(mutex_);
    std::erase(watches_, watch);
  }

 private:
  static constexpr Timeout kInterval{100};

  Watchdog() { std::thread(&Watchdog::run, this).detach(); }

  void run() {
    pthread_setname_np(pthread_self(), "densecoll-watch");
    for (std::unique_lock lock(mutex_);;) {
      asleep_ = watches_.empty();
      changed_.wait(lock, [&] { return !asleep_; });
      changed_.wait_for(lock, kInterval);
      for (const Watch* watch : watches_) watch->inspect(Clock::now());
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Watch*> watches_;
  bool asleep_ = false;
};

Watch::Watch(const Runtime& runtime, Timeout timeout, const char* doing)
    : runtime_(runtime), timeout_(timeout), doing_(doing) {
  Watchdog::get().add(this);
}

Watch::Watch(const Runtime& runtime, const Task& task)
    : runtime_(runtime), timeout_(task.timeout), task_(&task) {
  Watchdog::get().add(this);
}

void Watch::inspect(Clock::time_point now) const {
  if (now >= deadline_) {
    runtime_.abort((task_ ? task_->prefix() : "densecoll: " + std::string(doing_) + ": ") +
                   "reached the timeout of " + in_words(timeout_) +
                   " inside MPI, which cannot be interrupted. Ending the job.");
  }
  if (!task_) return;
  task_->notice_ctrl_c();
  if (!stopped_ && task_->stop.cause() != Stop::kNone) stopped_ = now;
  if (stopped_ && now - *stopped_ >= kMpiGrace) {
    runtime_.abort(task_->prefix() + task_->stop.reason(task_->rank) +
                   " MPI holds the tensors, and cannot be interrupted. Ending the job.");
  }
}

Watch::~Watch() {
  Watchdog::get().remove(this);
}

}  // namespace densecoll::mpi
