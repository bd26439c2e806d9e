#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/context.h"
#include "base/watchdog.h"

namespace densecoll::mpi {

class Runtime;

// The time that an MPI transfer gets to complete after its group has been cancelled.
inline constexpr Timeout kMpiGrace = std::chrono::seconds(1);

// Guards an MPI call or wait that cannot be interrupted. If the Watch outlives its timeout, or
// outlives a cancellation by kMpiGrace, the watchdog prints the cause and ends the job. Any thread
// that does not hold the GIL may create one.
class Watch {
 public:
  // `doing` starts the message.
  Watch(const Runtime& runtime, Timeout timeout, const char* doing);
  // Says why the collective cannot complete, if that is known. Once it is overdue, the function may
  // take a moment to find out which ranks have stopped.
  using Diagnosis = std::function<Failure(bool is_overdue)>;
  Watch(const Runtime& runtime, const OperationContext& context, Diagnosis diagnose);

 private:
  // On the watchdog's thread.
  void inspect();
  Failure reason_to_stop(Clock::time_point now);

  const Runtime& runtime_;
  const Timeout timeout_;
  const Clock::time_point began_ = Clock::now();
  const char* const doing_ = nullptr;
  const OperationContext* const context_ = nullptr;
  const Diagnosis diagnose_;
  Failure reason_;
  Clock::time_point reason_seen_;
  const WatchdogTask task_{[this] { inspect(); }};
};

}  // namespace densecoll::mpi
