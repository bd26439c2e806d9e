#include "base/callbacks.h"

#include <algorithm>

#include "base/threads.h"

namespace densecoll {
namespace {

constexpr Timeout kLongestCallback = std::chrono::seconds(1);

// A thread with nothing to do stays this long, so that a training loop does not start one each
// step.
constexpr Timeout kLongestIdling = std::chrono::seconds(1);

thread_local bool is_callback_thread = false;

}  // namespace

bool Callbacks::are_running_here() {
  return is_callback_thread;
}

void Callbacks::expect() {
  const std::lock_guard lock(mutex_);
  if (threads_ == 0) {
    start_thread("densecoll-then", [self = shared_from_this()] { self->serve(); }).detach();
    threads_ = idle_threads_ = 1;
  }
  ++expected_;
}

void Callbacks::post(const void* key, bool is_urgent, std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  --expected_;
  (is_urgent ? urgent_ : in_turn_).push_back({key, std::move(task)});
  ensure_idle_thread();
}

void Callbacks::hurry(const void* key) {
  const std::lock_guard lock(mutex_);
  const auto task = std::ranges::find(in_turn_, key, &Task::key);
  if (task == in_turn_.end()) return;
  urgent_.splice(urgent_.end(), in_turn_, task);
  ensure_idle_thread();
}

void Callbacks::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_all();
}

// If no thread can start here, each later task tries again.
void Callbacks::ensure_idle_thread() {
  changed_.notify_all();
  if (idle_threads_ > 0) return;
  threads_ += idle_threads_ =
      try_thread("densecoll-then", [self = shared_from_this()] { self->serve(); });
}

void Callbacks::serve() {
  is_callback_thread = true;
  std::unique_lock lock(mutex_);
  const auto has_task = [&] { return !urgent_.empty() || !in_turn_.empty(); };
  while (true) {
    changed_.wait_for(lock, kLongestIdling, [&] { return has_task() || is_closed_; });
    if (!has_task()) {
      if (expected_ == 0 || idle_threads_ > 1) break;
      changed_.wait(lock);
      continue;
    }
    const bool is_urgent = !urgent_.empty();
    if (!is_urgent && Clock::now() < next_turn_) {
      changed_.wait_until(lock, Clock::time_point(next_turn_));
      continue;
    }
    std::list<Task>& tasks = is_urgent ? urgent_ : in_turn_;
    Task task = std::move(tasks.front());
    tasks.pop_front();
    const Clock::time_point turn_ends = Clock::now() + kLongestCallback;
    if (!is_urgent) next_turn_ = turn_ends;
    --idle_threads_;
    if (has_task()) ensure_idle_thread();
    lock.unlock();
    task.run();
    drop(task.run);
    lock.lock();
    ++idle_threads_;
    if (next_turn_ == turn_ends) next_turn_ = {};
  }
  --idle_threads_;
  --threads_;
}

}  // namespace densecoll
