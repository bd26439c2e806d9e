#pragma once

#include <atomic>
#include <cstdint>

#include "base/context.h"

namespace densecoll {

// Lets threads sleep until something may have changed. Zeroed memory is a valid Futex, also in
// shared memory. Any thread may use it.
//
// A waker changes its state and then reads `sleepers_`, and a sleeper raises `sleepers_` and then
// reads that state. One sees the other if the state is sequentially consistent, or under a mutex.
class Futex {
 public:
  // Make one, look for work, and sleep if there is none. The sleep returns at once if wake() has
  // been called since the Sleeper was made.
  class Sleeper {
   public:
    explicit Sleeper(Futex& futex)
        : futex_(futex), seen_((++futex.sleepers_, futex.wakes_.load())) {}
    Sleeper(const Sleeper&) = delete;
    ~Sleeper() { --futex_.sleepers_; }

    void sleep(Clock::duration most) const;

   private:
    Futex& futex_;
    const uint32_t seen_;
  };

  // Costs one load while there is no Sleeper.
  void wake() {
    if (sleepers_ != 0) wake_sleepers();
  }

 private:
  void wake_sleepers();

  std::atomic<uint32_t> wakes_{0};     // Publishes all that the waker wrote before.
  std::atomic<uint32_t> sleepers_{0};  // Lets wake() skip the system call. Publishes nothing.
};

}  // namespace densecoll
