#include "base/shutdown.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "base/backoff.h"
#include "base/process.h"

namespace densecoll {
namespace {

struct Shutdown {
  // A thread raises a count and then reads the flag, and stop_using_python() does the reverse.
  std::atomic<int> delays[2] = {};
  std::atomic<bool> python_is_exiting{false};

  std::mutex mutex;
  std::map<ExitStep, std::function<void(int)>> steps;
};

void run_exit_steps(int status, void*) {
  Shutdown& shutdown = process_state<Shutdown>();
  std::unique_lock lock(shutdown.mutex);
  const auto steps = std::exchange(shutdown.steps, {});
  lock.unlock();
  for (const auto& [step, action] : steps) action(status);
}

}  // namespace

ExitDelay::ExitDelay(Kind kind) : count_(process_state<Shutdown>().delays[kind]) {
  ++count_;
}

void stop_using_python() {
  Shutdown& shutdown = process_state<Shutdown>();
  const auto await = [&](ExitDelay::Kind kind, std::chrono::seconds most) {
    for (Backoff backoff({}); shutdown.delays[kind] > 0 && backoff.pause() < most;) {
    }
  };
  await(ExitDelay::kPendingCall, std::chrono::seconds(2));
  shutdown.python_is_exiting = true;
  await(ExitDelay::kUsesPython, std::chrono::seconds(30));
}

bool python_is_exiting() {
  return process_state<Shutdown>().python_is_exiting;
}

// Handlers run last to first, so each new step registers ours again. Unlike atexit, on_exit passes
// the status.
void at_exit(ExitStep step, std::function<void(int)> action) {
  Shutdown& shutdown = process_state<Shutdown>();
  const std::lock_guard lock(shutdown.mutex);
  if (shutdown.steps.emplace(step, std::move(action)).second) on_exit(run_exit_steps, nullptr);
}

}  // namespace densecoll
