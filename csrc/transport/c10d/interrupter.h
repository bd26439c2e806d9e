#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "transport/task.h"

namespace densecoll {

// Waits for gloo's messages. They cannot be polled, so the caller blocks with no limit, while a
// thread looks for a reason to stop it. That thread sleeps when nobody waits.
class Interrupter {
 public:
  // Throws if a wait that has lasted this long must end. It is called on the other thread.
  using Check = std::function<void(Clock::duration waited)>;

  Interrupter();
  ~Interrupter();

  // Returns false if gloo failed, with its error in `failure`. Rethrows what `check` threw.
  // One thread at a time may call it.
  bool wait(c10d::Work& work, const Check& check, std::string& failure);

 private:
  void watch();

  std::mutex mutex_;
  std::condition_variable changed_;
  c10d::Work* work_ = nullptr;
  const Check* check_ = nullptr;
  Clock::time_point since_;
  std::exception_ptr verdict_;
  bool asleep_ = false;
  bool closing_ = false;
  std::thread thread_;  // Last, since it uses the rest.
};

}  // namespace densecoll
