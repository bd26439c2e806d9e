#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "transport/gloo/pair.h"

namespace densecoll::gloo {

// A timeout of gloo's own would close every connection, before the peers could be told why.
inline constexpr std::chrono::hours kForever{24 * 365 * 10};

// Waits for 25 to 50 ms at most, and returns whether the work is done. Throws gloo's errors. gloo's
// works cannot be polled, so the watchdog breaks the wait off, which leaves the work pending.
bool wait_a_moment(c10d::Work& work);

// A thread that waits for gloo's messages in turn, since they cannot be polled. The thread starts
// with the first add(). Any thread may call add() and abandon(), and one at a time the rest.
class Waiter {
 public:
  // A callback on that thread, with the error if there is one.
  using Then = std::function<void(const Failure&)>;

  Waiter() = default;
  Waiter(const Waiter&) = delete;
  ~Waiter() { stop(); }

  // Starts the thread now, or throws ThreadShortage.
  void start();
  void add(int peer, Handle work, Then then);
  // Fails what has been added for a peer that is lost, which would hold up all that follows.
  void abandon(int peer);
  // Drops what has not ended, after which gloo no longer touches that memory. Takes no more.
  void stop();

 private:
  // The work goes first, while `then` still holds its memory.
  struct Entry {
    int peer;
    Then then;
    Handle work;
  };

  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;
  std::atomic<bool> stopped_{false};  // Publishes nothing but itself.
  std::thread thread_;
};

}  // namespace densecoll::gloo
