#include "transport/gloo/waiter.h"

#include "base/threads.h"

namespace densecoll::gloo {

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
    std::string failure;
    try {
      if (!entry.work->wait(kForever)) failure = "the transfer was abandoned.";
    } catch (const std::exception& error) {
      failure = error.what();
    }
    if (stopped_) return;
    entry.then(failure);
    lock.lock();
    entries_.pop_front();
  }
}

}  // namespace densecoll::gloo
