#include "transport/mpi/watch.h"

#include "transport/mpi/runtime.h"

namespace densecoll::mpi {

Watch::Watch(const Runtime& runtime, Timeout timeout, const char* doing)
    : runtime_(runtime), timeout_(timeout), doing_(doing) {}

Watch::Watch(const Runtime& runtime, const OperationContext& context, Diagnosis diagnose)
    : runtime_(runtime),
      timeout_(context.timeout),
      context_(&context),
      diagnose_(std::move(diagnose)) {}

void Watch::inspect() {
  const Clock::time_point now = Clock::now();
  const auto end_job = [&](const std::string& cause) {
    runtime_.abort((context_ ? context_->prefix() : "densecoll: " + std::string(doing_) + ": ") +
                   cause + " Ending the job.");
  };
  if (std::chrono::floor<Timeout>(now - began_) >= timeout_) {
    const Failure cause = diagnose_ ? diagnose_(/*is_overdue=*/true) : std::nullopt;
    end_job("reached the timeout of " + in_words(timeout_) +
            " inside MPI, which cannot be interrupted" + (cause ? ": " + cause->words : "."));
  }
  if (!reason_ && (reason_ = reason_to_stop(now))) reason_seen_ = now;
  if (reason_ && now - reason_seen_ >= kMpiGrace) {
    end_job(reason_->words + (context_ ? " MPI holds the tensors, and" : " MPI") +
            " cannot be interrupted.");
  }
}

Failure Watch::reason_to_stop(Clock::time_point now) {
  if (!context_) return ctrl_c_ends_wait(began_) ? Failure("Ctrl-C was pressed.") : std::nullopt;
  context_->notice_ctrl_c();
  if (context_->cancellation.cause() != Cancellation::kNone)
    return context_->cancellation.reason(context_->rank);
  return now - began_ >= kMpiGrace ? diagnose_(/*is_overdue=*/false) : std::nullopt;
}

}  // namespace densecoll::mpi
