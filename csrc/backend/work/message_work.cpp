#include "backend/work/message_work.h"

#include "backend/python_exit.h"
#include "backend/work/work.h"
#include "base/threads.h"

namespace densecoll {

MessageWork::MessageWork(const Route::Setup& setup, const Request& request,
                         const std::optional<Gpu>& gpu)
    : c10d::Work(setup.rank, request.type),
      tensor_(request.outputs.front()),
      gpu_(gpu),
      group_(setup.group),
      progress_engine_(setup.group->progress_engine()) {}

MessageWork::~MessageWork() {
  if (gpu_) drop_on_device(future_, *gpu_);
}

c10::intrusive_ptr<MessageWork> MessageWork::posted(const Route::Setup& setup, MessageCall posted,
                                                    std::shared_ptr<Stager> stager,
                                                    std::function<bool()> ready,
                                                    const std::optional<Gpu>& gpu) {
  auto work = c10::make_intrusive<MessageWork>(setup, posted.request(), gpu);
  Message& message = *work->message_;
  message.call = std::move(posted.call);
  message.peer = posted.peer;
  message.tag = posted.tag;
  message.stager = std::move(stager);
  message.memory = std::make_shared<c10::Storage>(posted.tensor.storage());
  message.ready = std::move(ready);
  message.done = [work, on_end = std::move(posted.on_end)](const Message& ended) {
    on_end(ended.failure, ended.peer);
    work->conclude(ended);
  };
  try {
    work->progress_engine_->post(work->message_);
  } catch (const ThreadShortage&) {
    message.done = nullptr;  // `done` holds the work, which holds the message.
    throw;
  }
  return work;
}

void MessageWork::conclude(const Message& message) {
  if (message.failure && gpu_) gpu_->keep_for_kernels({&tensor_.storage(), 1});
  std::unique_lock lock(mutex_);
  concluded_ = true;
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  lock.unlock();
  if (future) return fulfil(*future, message.failure, {tensor_}, gpu_);
  finish(message.failure ? std::make_exception_ptr(BackendError(*message.failure)) : nullptr);
}

c10::intrusive_ptr<c10::ivalue::Future> MessageWork::getFuture() {
  note_calling_thread();
  auto future = new_future(gpu_);
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  if (concluded_) {
    lock.unlock();
    fulfil(*future, message_->failure, {tensor_}, gpu_);
    return future;
  }
  // As its first callback, this ends wait() before the user's callbacks run.
  future->addCallback([this](c10::ivalue::Future& done) { finish(done.exception_ptr()); },
                      /*uses_future=*/false);
  future_ = future;
  message_->has_callbacks = true;
  lock.unlock();
  progress_engine_->watch(*message_);
  return future;
}

bool MessageWork::wait_until(Clock::time_point deadline) {
  return c10d::Work::isCompleted() || progress_engine_->wait(*message_, deadline);
}

bool MessageWork::wait(std::chrono::milliseconds timeout) {
  note_calling_thread();
  const bool limited = timeout > kNoTimeout;
  if (!limited && !message_->over) progress_engine_->watch(*message_);
  if (!wait_until(limited ? deadline_after(timeout) : Clock::time_point::max())) {
    const Fault reason(wait_expired(timeout, rank_) + ".", Fault::kTimeout);
    const std::shared_ptr<Group> group = group_.lock();
    group ? group->fail(reason) : progress_engine_->fail(reason);
    wait_until(Clock::time_point::max());
  }
  return outcome_of(*this);
}

bool MessageWork::isCompleted() {
  if (!c10d::Work::isCompleted()) progress_engine_->poll();
  return c10d::Work::isCompleted();
}

int MessageWork::sourceRank() const {
  if (message_->sends() || !message_->over)
    raise(Fault("densecoll: only a completed recv has a source."));
  return message_->peer;
}

}  // namespace densecoll
