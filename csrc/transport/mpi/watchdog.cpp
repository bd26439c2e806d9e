#include "transport/mpi/watchdog.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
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
    if (watch->deadline_ < alarm_) {
      alarm_ = watch->deadline_;
      changed_.notify_one();
    }
  }

  void remove(const Watch* watch) {
    const std::lock_guard lock(mutex_);
    std::erase(watches_, watch);
  }

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  Watchdog() { std::thread(&Watchdog::run, this).detach(); }

  void run() {
    pthread_setname_np(pthread_self(), "densecoll-watch");
    for (std::unique_lock lock(mutex_);;) {
      if (alarm_ == kNever) {
        changed_.wait(lock);
      } else if (Clock::now() < alarm_) {
        changed_.wait_until(lock, alarm_);
      } else {
        ring();
      }
    }
  }

  void ring() {
    alarm_ = kNever;
    for (const Watch* watch : watches_) {
      if (watch->deadline_ <= Clock::now()) {
        watch->runtime_.abort(watch->prefix_() + "reached the timeout of " +
                              in_words(watch->timeout_) +
                              " inside MPI, which cannot be interrupted. Ending the job.");
      }
      alarm_ = std::min(alarm_, watch->deadline_);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Watch*> watches_;
  Clock::time_point alarm_ = kNever;  // No later than any watch's deadline.
};

Watch::Watch(const Runtime& runtime, Timeout timeout, std::function<std::string()> prefix)
    : runtime_(runtime),
      timeout_(timeout),
      deadline_(deadline_after(timeout)),
      prefix_(std::move(prefix)) {
  Watchdog::get().add(this);
}

Watch::~Watch() {
  Watchdog::get().remove(this);
}

}  // namespace densecoll::mpi
