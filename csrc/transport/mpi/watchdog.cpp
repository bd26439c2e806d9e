#include "transport/mpi/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "base/process.h"
#include "base/threads.h"
#include "transport/mpi/runtime.h"

namespace densecoll::mpi {

class Watchdog {
 public:
  void add(const Watch* watch) {
    const std::lock_guard lock(mutex_);
    if (!has_thread_) start_thread("densecoll-watch", [this] { run(); }).detach();
    has_thread_ = true;
    watches_.push_back(watch);
    if (std::exchange(asleep_, false)) changed_.notify_one();
  }

  void remove(const Watch* watch) {
    const std::lock_guard lock(mutex_);
    std::erase(watches_, watch);
  }

 private:
  static constexpr Timeout kInterval{100};

  void run() {
    for (std::unique_lock lock(mutex_);;) {
      asleep_ = watches_.empty();
      changed_.wait(lock, [&] { return !asleep_; });
      changed_.wait_for(lock, kInterval);
      notice_ctrl_c(lock);
      for (const Watch* watch : watches_) watch->inspect(Clock::now());
    }
  }

  // The check for Ctrl-C may wait for the GIL, whose holder may be adding or removing a watch. The
  // check is rate-limited, so it is made only for the oldest watch.
  void notice_ctrl_c(std::unique_lock<std::mutex>& lock) {
    const auto oldest = std::ranges::find(watches_, false, &Watch::is_interrupted_);
    if (oldest == watches_.end()) return;
    const Clock::time_point began = (*oldest)->awaited_since();
    lock.unlock();
    const bool is_pressed = ctrl_c_ends_wait(began);
    lock.lock();
    for (const Watch* watch : watches_) {
      watch->is_interrupted_ |= is_pressed && watch->awaited_since() <= began;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<const Watch*> watches_;
  bool has_thread_ = false;
  bool asleep_ = false;
};

Watch::Watch(const Runtime& runtime, Timeout timeout, const char* doing)
    : runtime_(runtime), timeout_(timeout), doing_(doing) {
  process_state<Watchdog>().add(this);
}

Watch::Watch(const Runtime& runtime, const OperationContext& context, Diagnosis diagnose)
    : runtime_(runtime),
      timeout_(context.timeout),
      context_(&context),
      diagnose_(std::move(diagnose)) {
  process_state<Watchdog>().add(this);
}

void Watch::inspect(Clock::time_point now) const {
  const auto end_job = [&](const std::string& cause) {
    runtime_.abort((context_ ? context_->prefix() : "densecoll: " + std::string(doing_) + ": ") +
                   cause + " Ending the job.");
  };
  if (std::chrono::floor<Timeout>(now - began_) >= timeout_) {
    const Failure cause = diagnose_ ? diagnose_(/*is_overdue=*/true) : std::nullopt;
    end_job("reached the timeout of " + in_words(timeout_) +
            " inside MPI, which cannot be interrupted" + (cause ? ": " + cause->words : "."));
  }
  if (!reason_ && (reason_ = reason_to_stop(now))) reason_seen_ = now;
  if (reason_ && now - reason_seen_ >= kMpiGrace) {
    end_job(reason_->words + (context_ ? " MPI holds the tensors, and" : " MPI") +
            " cannot be interrupted.");
  }
}

Failure Watch::reason_to_stop(Clock::time_point now) const {
  if (!context_) return is_interrupted_ ? Failure("Ctrl-C was pressed.") : std::nullopt;
  if (is_interrupted_) context_->cancellation.request(Cancellation::kCtrlC);
  if (context_->cancellation.cause() != Cancellation::kNone)
    return context_->cancellation.reason(context_->rank);
  return now - began_ >= kMpiGrace ? diagnose_(/*is_overdue=*/false) : std::nullopt;
}

Watch::~Watch() {
  process_state<Watchdog>().remove(this);
}

}  // namespace densecoll::mpi
