#pragma once

// The end of a process has two stages. Any thread may call what is here.
//
// 1. Python's atexit hook calls stop_using_python(). Groups go on, since the exit status is not
//    known yet, but their threads no longer run callbacks or free tensors.
// 2. The C library's exit() runs the ExitSteps.

#include <atomic>
#include <functional>
#include <utility>

namespace densecoll {

// Holds up stop_using_python() while it lives.
class ExitDelay {
 public:
  enum Kind {
    kPendingCall,  // For at most 2 s, in which calls can end and have their callbacks run.
    kUsesPython,   // For at most 30 s after that. Only then can the interpreter go.
  };

  explicit ExitDelay(Kind kind);
  ExitDelay(const ExitDelay& other) : count_(other.count_) { ++count_; }
  ~ExitDelay() { --count_; }

 private:
  std::atomic<int>& count_;
};

void stop_using_python();

// A background thread that finds this false may use Python for as long as it holds kUsesPython.
bool python_is_exiting();

// Resets what may own tensors, since freeing those can take the GIL. Leaks it if that is too late.
template <class T>
void drop(T& owner) {
  const ExitDelay delay(ExitDelay::kUsesPython);
  T dropped = std::exchange(owner, T());
  if (python_is_exiting()) new T(std::move(dropped));
}

enum class ExitStep { kEndGroups, kEndMpi, kTellLauncher };

// Sets a step's function, which is given the exit status. The steps run in their order, before the
// exit handlers of all libraries that have started by now, and never in a forked child.
void at_exit(ExitStep step, std::function<void(int status)> action);

}  // namespace densecoll
