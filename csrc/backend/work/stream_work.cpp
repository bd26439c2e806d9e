#include "backend/work/stream_work.h"

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "backend/python_exit.h"
#include "backend/work/work.h"
#include "base/backoff.h"
#include "transport/nccl/nccl_abort.h"

namespace densecoll {

NcclState::NcclState(const Gpu& gpu, c10::intrusive_ptr<c10d::Backend> nccl,
                     int64_t workspace_bytes)
    : gpu(gpu),
      nccl(std::move(nccl)),
      blocking(c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)),
      staging(gpu, workspace_bytes) {}

void NcclState::abort() {
  if (!aborted.exchange(true)) abort_nccl(nccl);
}

StreamWork::StreamWork(int rank, const Request& request, std::weak_ptr<Route> route,
                       std::shared_ptr<NcclState> state, Queued queued)
    : c10d::Work(rank, request.type),
      route_(std::move(route)),
      state_(std::move(state)),
      queued_(std::move(queued)),
      outputs_(request.outputs.vec()),
      done_(state_->gpu.current_stream()),
      future_(new_future(state_->gpu.prevents(Hazard::kFuture) ? std::optional(state_->gpu)
                                                               : std::nullopt)) {
  // The future records an event on the current stream, and makes whoever uses its value wait for
  // that.
  future_->markCompleted(c10::IValue(outputs_));
  request.end();
}

StreamWork::~StreamWork() {
  drop_future(future_, state_->gpu);
}

void StreamWork::release_memory(std::optional<c10::Stream> waiter) {
  if (queued_.tensors) queued_.tensors->release(waiter);
  if (queued_.staging_user) state_->staging.release(*queued_.staging_user, waiter);
}

void StreamWork::synchronize() {
  const c10::Stream waiter = state_->gpu.current_stream();
  state_->gpu.order(Hazard::kOutputs, done_, waiter);
  release_memory(waiter);
  c10d::Work::synchronize();  // Takes this work out of torch's registry.
}

// An abort ends NCCL's kernels, so the stream goes on with whatever the outputs hold. NCCL's work
// learns of its communicator's error only when it is polled.
Failure StreamWork::failure() const {
  if (succeeded_) return std::nullopt;
  if (state_->aborted) return was_aborted(rank_);
  if (queued_.nccl_works.empty()) return std::nullopt;
  const DeviceScope scope(state_->gpu.device());
  c10d::Work& last = *queued_.nccl_works.back();
  last.isCompleted();
  try {
    if (const std::exception_ptr error = last.exception()) std::rethrow_exception(error);
    return std::nullopt;
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

bool StreamWork::isCompleted() {
  const bool ended = done_.reached();
  if (failure()) return true;
  if (!ended) return false;
  succeeded_ = true;
  release_memory(std::nullopt);
  return true;
}

// Even a call that has ended may have ended with wrong data.
void StreamWork::raise_mismatch() const {
  if (const Failure error = state_->take_mismatch())
    raise(queued_.error_prefix + out_of_use(*error));
}

void StreamWork::abort_and_raise(const std::string& error) const {
  raise_mismatch();
  const bool was_sound = !state_->aborted;
  if (const std::shared_ptr<Route> route = route_.lock()) route->abort();
  raise(queued_.error_prefix + error + (was_sound ? " The group was aborted." : ""));
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  note_calling_thread();
  synchronize();
  raise_mismatch();
  if (timeout > kNoTimeout) {
    block(timeout, /*is_callers=*/true);
  } else if (state_->blocking && !state_->gpu.is_capturing()) {
    block(queued_.timeout, /*is_callers=*/false);
  } else if (!state_->aborted && state_->nccl->getError() == c10d::ErrorType::SUCCESS) {
    return true;  // Polling would cost driver calls.
  }
  if (const Failure error = failure()) abort_and_raise(*error);
  raise_mismatch();
  return true;
}

void StreamWork::block(Timeout timeout, bool is_callers) {
  Cancellation cancellation;
  const OperationContext context{"", 0, "", rank_, timeout, cancellation};
  try {
    for (Backoff backoff(std::chrono::milliseconds(2)); !isCompleted();) {
      if (state_->checker) state_->checker->poll_if_unthreaded();
      if (!context.overdue(backoff.pause())) continue;
      if (is_callers) cancellation.request(Cancellation::kExpiry, timeout);
      context.time_out("work on " + state_->gpu.device().str() + " has not ended.");
    }
  } catch (const std::runtime_error& error) {
    abort_and_raise(error.what());
  }
}

// A communicator's calls run in order, so the last one fails if any does.
c10::intrusive_ptr<c10::ivalue::Future> StreamWork::getFutureResult() {
  if (!queued_.nccl_works.empty()) return queued_.nccl_works.back()->getFutureResult();
  auto result = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  result->markCompleted(c10::IValue(static_cast<int64_t>(c10d::WorkResult::SUCCESS)));
  return result;
}

float StreamWork::getDuration() const {
  float milliseconds = 0;
  for (const Route::Handle& work : queued_.nccl_works) milliseconds += work->getDuration();
  return milliseconds;
}

}  // namespace densecoll
