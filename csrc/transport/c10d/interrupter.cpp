#include "transport/c10d/interrupter.h"

#include <pthread.h>

#include <utility>

#include "transport/c10d/channel.h"

namespace densecoll {

Interrupter::Interrupter() : thread_(&Interrupter::watch, this) {
  pthread_setname_np(thread_.native_handle(), "densecoll-gloo");
}

Interrupter::~Interrupter() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

bool Interrupter::wait(c10d::Work& work, const Check& check, std::string& failure) {
  std::unique_lock lock(mutex_);
  work_ = &work;
  check_ = &check;
  since_ = Clock::now();
  if (asleep_) changed_.notify_one();
  lock.unlock();
  bool completed = false;
  try {
    completed = work.wait(kGlooForever);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  lock.lock();
  work_ = nullptr;
  if (verdict_) std::rethrow_exception(std::exchange(verdict_, nullptr));
  return completed;
}

void Interrupter::watch() {
  using namespace std::chrono_literals;
  for (std::unique_lock lock(mutex_); !closing_;) {
    asleep_ = true;
    changed_.wait(lock, [&] { return work_ || closing_; });
    asleep_ = false;
    changed_.wait_for(lock, 25ms, [&] { return closing_; });
    if (!work_ || verdict_) continue;
    try {
      (*check_)(Clock::now() - since_);
    } catch (...) {
      verdict_ = std::current_exception();
      work_->abort();
    }
  }
}

}  // namespace densecoll
