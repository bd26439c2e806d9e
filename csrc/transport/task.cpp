#include "transport/task.h"

namespace densecoll {
namespace {

std::atomic<bool (*)(Clock::time_point)> ctrl_c_oracle{nullptr};  // Publishes nothing but itself.

}  // namespace

void set_ctrl_c_oracle(bool (*oracle)(Clock::time_point)) {
  ctrl_c_oracle = oracle;
}

bool ctrl_c_ends_wait(Clock::time_point began) {
  // The oracle may need the GIL, which a short wait is not worth.
  constexpr Timeout kInterval{100};
  thread_local Clock::time_point asked{};
  const Clock::time_point now = Clock::now();
  if (now - std::max(began, asked) < kInterval) return false;
  asked = now;
  const auto oracle = ctrl_c_oracle.load();
  return oracle && oracle(began);
}

std::string Stop::reason(int rank) const {
  return cause() == kExpiry  ? wait_expired(timeout(), rank) + "."
         : cause() == kCtrlC ? was_interrupted(rank)
                             : was_aborted(rank);
}

bool Task::overdue(Clock::duration waited) const {
  if (meanwhile) meanwhile();
  notice_ctrl_c();
  const Stop::Cause cause = stop.cause();
  if (cause == Stop::kAbort || cause == Stop::kCtrlC) check();
  return cause == Stop::kExpiry || std::chrono::floor<Timeout>(waited) >= timeout;
}

void Task::time_out(const std::string& blame) const {
  const std::string own =
      "reached the timeout of " + in_words(timeout) + " on rank " + std::to_string(rank);
  const bool expired = stop.cause() == Stop::kExpiry;
  throw std::runtime_error((expired ? wait_expired(stop.timeout(), rank) : own) + ": " + blame);
}

}  // namespace densecoll
