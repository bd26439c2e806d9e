#include "backend/python_exit.h"

#include <Python.h>
#include <unistd.h>

#include <atomic>
#include <exception>
#include <thread>

#include "base/shutdown.h"

namespace densecoll {
namespace {

thread_local bool is_calling_thread = false;
// Neither publishes anything but itself.
std::atomic<std::thread::id> exiting_thread;
std::atomic<std::terminate_handler> next_terminate_handler{nullptr};

}  // namespace

void note_calling_thread() {
  is_calling_thread = true;
}

void sleep_if_python_has_ended() {
  const std::thread::id exiting = exiting_thread;
  if (!is_calling_thread || exiting == std::thread::id() || exiting == std::this_thread::get_id()) {
    return;
  }
  while (!Py_IsInitialized()) pause();
}

// A check before returning would not do: Python may start to shut down while the thread waits for
// the GIL, and a wait on a future is torch's own.
void leave_python() {
  if (exiting_thread.exchange(std::this_thread::get_id()) != std::thread::id()) return;
  next_terminate_handler = std::get_terminate();
  std::set_terminate([] {
    sleep_if_python_has_ended();
    next_terminate_handler.load()();
  });
  stop_using_python();
}

}  // namespace densecoll
