#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/context.h"

namespace densecoll::mpi {

class Runtime;

// The time that an MPI transfer gets to complete after its group has been cancelled.
inline constexpr Timeout kMpiGrace = std::chrono::seconds(1);

// Guards an MPI call or wait that cannot be interrupted. If the Watch outlives its timeout, or
// outlives a cancellation by kMpiGrace, the watchdog thread prints the cause and ends the job. That
// thread sleeps while there is no Watch. Any thread may create one.
class Watch {
 public:
  // `doing` starts the message.
  Watch(const Runtime& runtime, Timeout timeout, const char* doing);
  // Says why the collective cannot complete, if that is known. Once it is overdue, the function may
  // take a moment to find out which ranks have stopped.
  using Diagnosis = std::function<Failure(bool is_overdue)>;
  Watch(const Runtime& runtime, const OperationContext& context, Diagnosis diagnose);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

 private:
  friend class Watchdog;

  // On the watchdog's thread.
  Clock::time_point awaited_since() const { return context_ ? context_->began : began_; }
  void inspect(Clock::time_point now) const;
  Failure reason_to_stop(Clock::time_point now) const;

  const Runtime& runtime_;
  const Timeout timeout_;
  const Clock::time_point began_ = Clock::now();
  const char* const doing_ = nullptr;
  const OperationContext* const context_ = nullptr;
  const Diagnosis diagnose_;
  mutable bool is_interrupted_ = false;  // By Ctrl-C.
  mutable Failure reason_;
  mutable Clock::time_point reason_seen_;
};

}  // namespace densecoll::mpi
