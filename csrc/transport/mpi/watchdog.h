#pragma once

#include <functional>
#include <string>

#include "transport/task.h"

namespace densecoll::mpi {

class Runtime;

// Guards a wait that MPI gives no way to stop. If the watch outlives its timeout, a thread prints
// the cause and ends the job. That thread wakes at most once per timeout, and not at all when idle.
class Watch {
 public:
  // `prefix` starts the message, and is called on the watchdog's thread.
  Watch(const Runtime& runtime, Timeout timeout, std::function<std::string()> prefix);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

 private:
  friend class Watchdog;

  const Runtime& runtime_;
  const Timeout timeout_;
  const Clock::time_point deadline_;
  const std::function<std::string()> prefix_;
};

}  // namespace densecoll::mpi
