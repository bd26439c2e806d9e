#include "backend/work/work.h"

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>

#include "backend/ctrl_c.h"
#include "backend/python_exit.h"
#include "base/threads.h"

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

c10::intrusive_ptr<c10::ivalue::Future> new_future(const std::optional<Gpu>& gpu) {
  return c10::make_intrusive<c10::ivalue::Future>(
      c10::ListType::ofTensors(), gpu ? std::vector{gpu->device()} : std::vector<c10::Device>());
}

HostWork::HostWork(int rank, const Request& request, const std::optional<Gpu>& gpu,
                   std::shared_ptr<Callbacks> callbacks)
    : c10d::Work(rank, request.type),
      outputs_(request.outputs.begin(), request.outputs.end()),
      gpu_(gpu),
      callbacks_(std::move(callbacks)) {}

HostWork::~HostWork() {
  if (gpu_) drop_on_device(future_, *gpu_);
}

void HostWork::fulfil(c10::ivalue::Future& future) {
  if (error_) return future.setError(error_);
  // The future records an event on the current stream. The group's own is idle, and so delays
  // nobody.
  c10::OptionalStreamGuard guard;
  if (gpu_) guard.reset_stream(gpu_->own_stream());
  future.markCompleted(c10::IValue(result()));
}

// Making a BackendError needs static objects of torch's, which the exit destroys.
void HostWork::conclude(const Failure& failure) {
  const std::exception_ptr error = !failure ? nullptr
                                   : python_is_exiting()
                                       ? std::make_exception_ptr(ThrownFault(*failure))
                                       : std::make_exception_ptr(BackendError(*failure));
  std::unique_lock lock(mutex_);
  concluded_ = true;
  error_ = error;
  if (!future_ || !callbacks_) {
    lock.unlock();
    return future_ ? fulfil(*future_) : finish(error);
  }
  callbacks_->post(this, is_urgent_, [self = c10::intrusive_ptr<HostWork>::reclaim_copy(this)] {
    const ExitDelay delay(ExitDelay::kUsesPython);
    python_is_exiting() ? self->finish(self->error_) : self->fulfil(*self->future_);
  });
}

void HostWork::hurry() {
  const std::lock_guard lock(mutex_);
  is_urgent_ = true;
  if (future_ && callbacks_) callbacks_->hurry(this);
}

c10::intrusive_ptr<c10::ivalue::Future> HostWork::getFuture() {
  note_calling_thread();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  auto future = new_future(gpu_);
  if (concluded_) {
    lock.unlock();
    fulfil(*future);
    return future;
  }
  try {
    if (callbacks_) callbacks_->expect();
  } catch (const ThreadShortage& shortage) {
    lock.unlock();
    raise(Fault(c10::str("densecoll: rank ", rank_, " ", shortage.what())));
  }
  // As the future's first callback, this ends wait() after the future is done and before the user's
  // callbacks run.
  future->addCallback([this](c10::ivalue::Future& done) { finish(done.exception_ptr()); },
                      /*uses_future=*/false);
  return future_ = future;
}

bool HostWork::outcome() {
  try {
    return c10d::Work::wait(kNoTimeout);
  } catch (const BackendError&) {
    prefer_ctrl_c();
    throw;
  }
}

c10::intrusive_ptr<Work> Work::completed(int rank, const Request& request,
                                         const std::optional<Gpu>& gpu) {
  auto work = c10::make_intrusive<Work>(rank, request, gpu);
  request.end();
  work->conclude({});
  return work;
}

c10::intrusive_ptr<Work> Work::queued(int rank, const Request& request,
                                      const std::optional<Gpu>& gpu,
                                      const std::shared_ptr<Group>& group, Call call,
                                      Executor executor) {
  auto work = c10::make_intrusive<Work>(rank, request, gpu, group->callbacks(kCollectives));
  work->group_ = group;
  work->timeout_ = call.timeout;
  const Operation operation = call.operation;
  const std::string group_name = call.group;
  auto done = [work, memory = request.storages(), on_end = request.on_end](const Failure& failure) {
    if (on_end) on_end(failure, kAnySource);
    if (failure && work->gpu_) work->gpu_->keep_for_kernels(memory);
    work->conclude(failure);
  };
  const uint64_t sequence = group->submit(std::move(call), std::move(executor), std::move(done));
  work->prefix_ = error_prefix(name(operation), sequence, group_name);
  if (python_is_exiting()) work->ends_by(deadline_after(Timeout::max()));  // For its future.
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
    if (Callbacks::are_running_here()) hurry();
    while (!ends_by(std::min(deadline, Clock::now() + 100ms))) {
      if (ctrl_c_ends_wait(began)) give_up(*group, Cancellation::kCtrlC, {});
      if (Clock::now() >= deadline) give_up(*group, Cancellation::kExpiry, timeout);
    }
  }
  return outcome();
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
  outcome();  // The call's own error says more.
  raise(prefix_ + group.why_stopped());
}

}  // namespace densecoll
