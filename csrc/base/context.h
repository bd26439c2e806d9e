#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/errors.h"

namespace densecoll {

using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

// The least time that a finished rank waits for the others to finish. One of them may be writing
// results, long after the last collective.
inline constexpr Timeout kLeavingTimeout = std::chrono::minutes(30);

// now + timeout, without overflow for a timeout that means "never".
inline Clock::time_point deadline_after(Timeout timeout) {
  constexpr Timeout kLongest = std::chrono::hours(24 * 365 * 100);
  return Clock::now() + std::min(timeout, kLongest);
}

// Whether Ctrl-C should end a wait that started at `began`. Cheap to call often. The check may run
// the program's signal handler, so the caller must hold no lock that the program could need.
bool ctrl_c_ends_wait(Clock::time_point began);
// Installs the Ctrl-C check. Until one is installed, Ctrl-C never ends a wait.
void set_ctrl_c_check(bool (*check)(Clock::time_point began));

// A request that a group's calls end early. The first request is permanent, and later ones are
// ignored. Any thread may use it.
class Cancellation {
 public:
  enum Cause : uint8_t { kNone, kAbort, kCtrlC, kExpiry };

  // kExpiry means that the `timeout` of a Work::wait(timeout) has passed.
  void request(Cause cause, Timeout timeout = {}) {
    int64_t none = 0;
    state_.compare_exchange_strong(none, std::min(timeout, kLongest).count() << 8 | cause);
  }
  Cause cause() const { return static_cast<Cause>(state_ & 0xFF); }
  Timeout timeout() const { return Timeout(state_ >> 8); }
  Fault reason(int rank) const;

 private:
  static constexpr Timeout kLongest{int64_t{1} << 54};

  std::atomic<int64_t> state_{0};  // Publishes nothing but itself.
};

// The operation that a wait belongs to: its name for errors, its timeout and its cancellation.
struct OperationContext {
  std::string_view operation;
  uint64_t sequence;
  std::string_view group;
  int rank;
  Timeout timeout;  // Applies to each wait, so a slow transfer that moves is not cut off.
  Cancellation& cancellation;
  // Called during long waits, to drive other work when MPI allows no background thread.
  void (*meanwhile)() = nullptr;
  bool among_threads = false;  // For errors: two threads of this rank have used the group.
  Clock::time_point began = Clock::now();

  std::string prefix() const { return error_prefix(operation, sequence, group); }

  // Turns Ctrl-C into a cancellation. Never throws, and any thread may call it.
  void notice_ctrl_c() const {
    if (ctrl_c_ends_wait(began)) cancellation.request(Cancellation::kCtrlC);
  }
  // Throws if the operation has been cancelled. Called between two steps.
  void check() const {
    if (cancellation.cause() != Cancellation::kNone) throw_fault(cancellation.reason(rank));
  }
  // Polled by a wait that has lasted `waited`. Throws after an abort or Ctrl-C. Returns true at a
  // timeout, and the caller then finds out which ranks are late and calls time_out().
  bool overdue(Clock::duration waited) const;
  [[noreturn]] void time_out(const std::string& blame) const;
};

}  // namespace densecoll
