#pragma once

#include <optional>
#include <string>

#include "transport/task.h"

namespace densecoll::mpi {

class Runtime;

// What a transfer that MPI holds is given to end of itself, once its group has been told to stop.
inline constexpr Timeout kMpiGrace = std::chrono::seconds(1);

// Guards a wait that MPI gives no way to stop. If the watch outlives its timeout, or a request to
// stop, a thread prints the cause and ends the job. That thread does not wake when it is idle.
class Watch {
 public:
  // `doing` starts the message.
  Watch(const Runtime& runtime, Timeout timeout, const char* doing);
  Watch(const Runtime& runtime, const Task& task);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

 private:
  friend class Watchdog;

  // On the watchdog's thread.
  void inspect(Clock::time_point now) const;

  const Runtime& runtime_;
  const Timeout timeout_;
  const Clock::time_point deadline_ = deadline_after(timeout_);
  const char* const doing_ = nullptr;
  const Task* const task_ = nullptr;
  mutable std::optional<Clock::time_point> stopped_;  // When the request was first seen.
};

}  // namespace densecoll::mpi
