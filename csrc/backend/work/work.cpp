#include "backend/work/work.h"

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>

#include "backend/ctrl_c.h"
#include "backend/python_exit.h"

namespace densecoll {
namespace {

// A cancelled call first finds out who is late, and lets its transfers and kernels end.
constexpr Timeout kLeastTimeToStop = std::chrono::seconds(3);

}  // namespace

BackendError::BackendError(const Fault& fault)
    : c10::DistBackendError({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, fault.words),
      kind(fault.kind) {}

void raise(const Fault& fault) {
  sleep_if_python_has_ended();  // Making the error needs static objects of torch's.
  prefer_ctrl_c();
  throw BackendError(fault);
}

bool outcome_of(c10d::Work& work) {
  try {
    return work.c10d::Work::wait(kNoTimeout);
  } catch (const c10::DistBackendError&) {
    prefer_ctrl_c();
    throw;
  }
}

c10::intrusive_ptr<c10::ivalue::Future> new_future(const std::optional<Gpu>& gpu) {
  return c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(), gpu ? std::vector{gpu->device()} : std::vector<c10::Device>());
}

void fulfil(c10::ivalue::Future& future, const Failure& failure,
            const std::vector<at::Tensor>& tensors, const std::optional<Gpu>& gpu) {
  if (failure) return future.setError(std::make_exception_ptr(BackendError(*failure)));
  // The future records an event on the current stream. The group's own is idle, and so delays
  // nobody.
  c10::OptionalStreamGuard guard;
  if (gpu) guard.reset_stream(gpu->own_stream());
  future.markCompleted(c10::IValue(tensors));
}

Work::Work(int rank, const Request& request, const std::optional<Gpu>& gpu)
    : c10d::Work(rank, request.type), outputs_(request.outputs.vec()), gpu_(gpu) {}

c10::intrusive_ptr<Work> Work::completed(int rank, const Request& request,
                                         const std::optional<Gpu>& gpu) {
  auto work = c10::make_intrusive<Work>(rank, request, gpu);
  request.end();
  work->finish();
  return work;
}

c10::intrusive_ptr<Work> Work::queued(int rank, const Request& request,
                                      const std::optional<Gpu>& gpu,
                                      const std::shared_ptr<Group>& group, Call call,
                                      Executor executor) {
  auto work = c10::make_intrusive<Work>(rank, request, gpu);
  work->group_ = group;
  work->timeout_ = call.timeout;
  work->future_ = new_future(gpu);
  // As the future's first callback, this ends wait() after the future is done and before the
  // user's callbacks run. `done` below holds the work until then.
  work->future_->addCallback(
      [self = work.get()](c10::ivalue::Future& future) { self->finish(future.exception_ptr()); },
      /*uses_future=*/false);
  const Operation operation = call.operation;
  const std::string group_name = call.group;
  auto done = [work, memory = request.storages(), on_end = request.on_end](const Failure& failure) {
    if (on_end) on_end(failure, kAnySource);
    if (failure && work->gpu_) work->gpu_->keep_for_kernels(memory);
    fulfil(*work->future_, failure, work->outputs_, work->gpu_);
  };
  work->sequence_ = group->submit(std::move(call), std::move(executor), std::move(done));
  work->prefix_ = error_prefix(name(operation), work->sequence_, group_name);
  return work;
}

bool Work::wait(std::chrono::milliseconds timeout) {
  note_calling_thread();
  const std::shared_ptr<Group> group = isCompleted() ? nullptr : group_.lock();
  if (group) {
    using namespace std::chrono_literals;
    const Clock::time_point began = Clock::now();
    const Clock::time_point deadline =
        deadline_after(timeout > kNoTimeout ? timeout : Timeout::max());
    group->expedite_if_in_callback(sequence_);
    while (!ends_by(std::min(deadline, Clock::now() + 100ms))) {
      if (ctrl_c_ends_wait(began)) give_up(*group, Cancellation::kCtrlC, {});
      if (Clock::now() >= deadline) give_up(*group, Cancellation::kExpiry, timeout);
    }
  }
  return outcome_of(*this);
}

bool Work::ends_by(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return cv_.wait_until(lock, deadline, [&] { return completed_; });
}

void Work::give_up(Group& group, Cancellation::Cause cause, Timeout timeout) {
  group.stop(cause, timeout);
  const bool ended = ends_by(deadline_after(std::max(timeout_, kLeastTimeToStop)));
  group.fail(group.why_stopped());
  if (!ended) {
    raise(prefix_ + group.why_stopped().words + " The call has not stopped, and may still write.");
  }
  outcome_of(*this);  // The call's own error says more.
  raise(prefix_ + group.why_stopped());
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  note_calling_thread();
  if (future_) return future_;
  auto future = new_future(gpu_);
  future->markCompleted(c10::IValue(outputs_));
  return future;
}

}  // namespace densecoll
