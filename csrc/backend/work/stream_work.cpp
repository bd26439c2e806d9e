#include "backend/work/stream_work.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <future>

#include "backend/python_exit.h"
#include "backend/work/work.h"
#include "base/backoff.h"
#include "base/shutdown.h"
#include "base/threads.h"

namespace densecoll {

NcclBackend::NcclBackend(c10::intrusive_ptr<c10d::Backend> torch)
    : torch(std::move(torch)),
      blocking(c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)) {}

// ncclCommAbort ends its own kernels at once, but then frees memory, which waits for those of every
// other communicator on the GPU. torch aborts a job's groups one after another, so the first abort
// would wait forever for a group that is stuck too. The exit waits, so that CUDA is not unloaded.
void NcclBackend::abort() {
  if (aborted.exchange(true)) return;
  const auto aborting = std::make_shared<std::packaged_task<void()>>(
      [nccl = torch]() mutable { std::exchange(nccl, {})->abort(); });
  std::future<void> done = aborting->get_future();
  const auto run = [aborting, delay = ExitDelay(ExitDelay::kUsesPython)] { (*aborting)(); };
  if (!try_thread("densecoll-abort", run)) run();
  if (done.wait_for(std::chrono::seconds(1)) == std::future_status::ready) done.get();
}

StreamWork::StreamWork(int rank, const Request& request, std::weak_ptr<Route> route,
                       std::shared_ptr<NcclState> state, Queued queued)
    : c10d::Work(rank, request.type),
      route_(std::move(route)),
      state_(std::move(state)),
      nccl_(*state_->nccl),
      queued_(std::move(queued)),
      outputs_(request.outputs.vec()) {
  if (!queued_.nccls) {
    done_.emplace(state_->gpu.current_stream());
    // The future records an event on the current stream, and makes whoever uses its value wait for
    // that.
    future_ = new_future(state_->gpu);
    future_->markCompleted(c10::IValue(outputs_));
  }
  request.end();
}

StreamWork::~StreamWork() {
  drop_on_device(future_, state_->gpu);
  for (Route::Handle& work : queued_.nccl_works) drop_on_device(work, state_->gpu);
}

// For some forms NCCL's future has other tensors than the outputs, or none.
c10::intrusive_ptr<c10::ivalue::Future> StreamWork::getFuture() {
  if (future_) return future_;
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
  if (const auto nccls = last().getFuture();
      nccls && nccls->constValue().isTensorList() &&
      std::ranges::equal(nccls->constValue().toTensorVector(), outputs_, is_same)) {
    return nccls;
  }
  const c10::StreamGuard guard(state_->gpu.another_stream());
  queued_.nccls->block_current_stream();
  const auto future = new_future(state_->gpu);
  future->markCompleted(c10::IValue(outputs_));
  return future;
}

void StreamWork::note_waited(std::optional<c10::Stream> waiter) {
  if (queued_.tensors) queued_.tensors->release(waiter);
  if (queued_.staging_user) state_->staging.release(*queued_.staging_user, waiter);
  if (queued_.turn) state_->order.note_waited(queued_.turn, waiter);
  if (waiter) c10d::Work::synchronize();  // Takes this work out of torch's registry.
}

void StreamWork::synchronize() {
  const c10::Stream waiter = state_->gpu.current_stream();
  done_ ? done_->block(waiter) : queued_.nccls->block_current_stream();
  note_waited(waiter);
}

bool StreamWork::has_ended() const {
  if (done_) return done_->reached();
  const DeviceScope scope(state_->gpu.device());
  return last().isCompleted();
}

// An abort ends NCCL's kernels, so the stream goes on with whatever the outputs hold. NCCL's work
// learns of its communicator's error only when it is polled.
Failure StreamWork::failure() const {
  if (succeeded_) return std::nullopt;
  if (nccl_.aborted) return was_aborted(rank_);
  if (queued_.nccl_works.empty()) return std::nullopt;
  const DeviceScope scope(state_->gpu.device());
  last().isCompleted();
  try {
    if (const std::exception_ptr error = last().exception()) std::rethrow_exception(error);
    return std::nullopt;
  } catch (const c10::Error& error) {
    return Fault(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return fault_of(error);
  }
}

bool StreamWork::isCompleted() {
  const bool ended = succeeded_ || has_ended();
  if (failure()) return true;
  if (!ended) return false;
  succeeded_ = true;
  note_waited(std::nullopt);
  return true;
}

// Even a call that has ended may have ended with wrong data.
void StreamWork::raise_mismatch() const {
  if (const Failure error = nccl_.take_mismatch())
    raise(queued_.error_prefix() + out_of_use(*error));
}

void StreamWork::abort_and_raise(const std::string& error) const {
  raise_mismatch();
  const bool was_sound = !nccl_.aborted;
  if (const std::shared_ptr<Route> route = route_.lock()) route->abort();
  raise(queued_.error_prefix() + error + (was_sound ? " The group was aborted." : ""));
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  note_calling_thread();
  const bool is_limited = timeout > kNoTimeout;
  const bool is_plain = !is_limited && !nccl_.blocking && !queued_.await_on_host;
  // Polling the work would cost driver calls.
  const bool is_sound = !nccl_.aborted && nccl_.torch->getError() == c10d::ErrorType::SUCCESS &&
                        (queued_.nccl_works.empty() || !last().exception());
  if (is_plain && is_sound && !done_) {
    const c10::Stream waiter = state_->gpu.current_stream();
    queued_.nccls->prepare_wait(waiter);
    last().wait();  // The profiler shows this, unlike synchronize().
    note_waited(waiter);
  } else {
    synchronize();
  }
  raise_mismatch();
  if (is_sound && (is_plain || (!is_limited && state_->gpu.is_capturing()))) return true;
  if (!is_plain) block(is_limited ? timeout : queued_.timeout, /*is_callers=*/is_limited);
  if (const Failure error = failure()) abort_and_raise(error->words);
  raise_mismatch();
  return true;
}

void StreamWork::block(Timeout timeout, bool is_callers) {
  Cancellation cancellation;
  const OperationContext context{"", 0, "", rank_, timeout, cancellation};
  try {
    if (queued_.await_on_host && !succeeded_) queued_.await_on_host(context);
    for (Backoff backoff(std::chrono::milliseconds(2)); !isCompleted();) {
      if (nccl_.checker) nccl_.checker->poll_if_unthreaded();
      backoff.pause();
      if (!context.overdue(Clock::now() - context.began)) continue;
      if (is_callers) cancellation.request(Cancellation::kExpiry, timeout);
      // Programs and log scanners look for the words of torch's watchdog.
      context.time_out("work on " + state_->gpu.device().str() +
                       " has not ended (caught collective operation timeout).");
    }
  } catch (const std::runtime_error& error) {
    abort_and_raise(error.what());
  }
}

// A communicator's calls run in order, so the last one fails if any does.
c10::intrusive_ptr<c10::ivalue::Future> StreamWork::getFutureResult() {
  if (!queued_.nccl_works.empty()) return last().getFutureResult();
  auto result = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  result->markCompleted(c10::IValue(static_cast<int64_t>(c10d::WorkResult::SUCCESS)));
  return result;
}

float StreamWork::getDuration() const {
  float milliseconds = 0;
  for (const Route::Handle& work : queued_.nccl_works) milliseconds += work->getDuration();
  return milliseconds;
}

uint64_t StreamWork::getSequencenumber() const {
  return queued_.nccl_works.empty() ? 0 : last().getSequencenumber();
}

#if TORCH_VERSION_MINOR >= 14
Timeout StreamWork::getTimeout() const {
  return queued_.nccl_works.empty() ? queued_.timeout : last().getTimeout();
}
#endif

}  // namespace densecoll
