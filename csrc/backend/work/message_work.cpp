#include "backend/work/message_work.h"

#include "backend/python_exit.h"
#include "base/threads.h"

namespace densecoll {

MessageWork::MessageWork(const Route::Setup& setup, const Request& request,
                         const std::optional<Gpu>& gpu)
    : HostWork(setup.rank, request, gpu, setup.group->callbacks(kMessages)),
      group_(setup.group),
      progress_engine_(setup.group->progress_engine()) {}

c10::intrusive_ptr<MessageWork> MessageWork::posted(const Route::Setup& setup, MessageCall& posted,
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
  message.done = [work, on_end = posted.on_end](const Message& ended) {
    on_end(ended.failure, ended.peer);
    if (ended.failure && work->gpu_)
      work->gpu_->keep_for_kernels({&work->outputs_[0].storage(), 1});
    work->conclude(ended.failure);
  };
  try {
    work->progress_engine_->post(work->message_);
  } catch (const ThreadShortage&) {
    message.done = nullptr;  // `done` holds the work, which holds the message.
    throw;
  }
  posted.on_end = nullptr;
  return work;
}

c10::intrusive_ptr<c10::ivalue::Future> MessageWork::getFuture() {
  auto future = HostWork::getFuture();
  if (!future->completed()) progress_engine_->watch(*message_);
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
  hurry();  // The program may hold a lock that another message's callback needs.
  return outcome();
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
