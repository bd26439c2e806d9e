#include "base/context.h"

namespace densecoll {
namespace {

std::atomic<bool (*)(Clock::time_point)> ctrl_c_check{nullptr};  // Publishes nothing but itself.

}  // namespace

void set_ctrl_c_check(bool (*check)(Clock::time_point)) {
  ctrl_c_check = check;
}

bool ctrl_c_ends_wait(Clock::time_point began) {
  // The check may need the GIL, which is too costly for a short wait.
  constexpr Timeout kInterval{100};
  thread_local Clock::time_point asked{};
  const Clock::time_point now = Clock::now();
  if (now - std::max(began, asked) < kInterval) return false;
  asked = now;
  const auto check = ctrl_c_check.load();
  return check && check(began);
}

Fault Cancellation::reason(int rank) const {
  if (cause() == kExpiry) return {wait_expired(timeout(), rank) + ".", Fault::kTimeout};
  return cause() == kCtrlC ? was_interrupted(rank) : was_aborted(rank);
}

bool OperationContext::overdue(Clock::duration waited) const {
  if (meanwhile) meanwhile();
  notice_ctrl_c();
  const Cancellation::Cause cause = cancellation.cause();
  if (cause == Cancellation::kAbort || cause == Cancellation::kCtrlC) check();
  return cause == Cancellation::kExpiry || std::chrono::floor<Timeout>(waited) >= timeout;
}

void OperationContext::time_out(const std::string& blame) const {
  const std::string own =
      "reached the timeout of " + in_words(timeout) + " on rank " + std::to_string(rank);
  const bool expired = cancellation.cause() == Cancellation::kExpiry;
  throw_fault({(expired ? wait_expired(cancellation.timeout(), rank) : own) + ": " + blame,
               Fault::kTimeout});
}

}  // namespace densecoll
