#include "transport/gloo/waiter.h"

#include "base/threads.h"
#include "base/watchdog.h"

namespace densecoll::gloo {

bool wait_a_moment(c10d::Work& work) {
  bool is_seen = false;
  const WatchdogTask interrupt([&] {
    if (std::exchange(is_seen, true)) work.abort();
  });
  return work.wait(kForever);
}

void Waiter::start() {
  const std::lock_guard lock(mutex_);
  if (stopped_ || thread_.joinable()) return;
  thread_ = start_thread("densecoll-gloo", [this] { serve(); });
}

void Waiter::add(int peer, Handle work, Then then) {
  Entry entry{peer, std::move(then), std::move(work)};
  start();
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  entries_.push_back(std::move(entry));
  changed_.notify_all();
}

void Waiter::abandon(int peer) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.peer == peer) entry.work->abort();
  }
}

void Waiter::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    if (!entries_.empty()) entries_.front().work->abort();
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  entries_.clear();
}

void Waiter::serve() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return stopped_ || !entries_.empty(); });
    if (stopped_) return;
    Entry& entry = entries_.front();
    lock.unlock();
    Failure failure;
    try {
      if (!entry.work->wait(kForever)) failure = Fault("the transfer was abandoned.");
    } catch (const std::exception& error) {
      failure = explain_loss(entry.peer, error);
    }
    if (stopped_) return;
    entry.then(failure);
    lock.lock();
    entries_.pop_front();
  }
}

}  // namespace densecoll::gloo
