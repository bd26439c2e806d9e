#pragma once

#include "backend/work/work.h"
#include "engine/p2p/progress_engine.h"

namespace densecoll {

// torch's handle on a send or receive that completes on the host. Any thread may call it.
class MessageWork final : public HostWork {
 public:
  // `ready` says when the tensor may be touched, and is null if that is now. Takes the
  // message's call, and unless it throws ThreadShortage, its `on_end`.
  static c10::intrusive_ptr<MessageWork> posted(const Route::Setup& setup, MessageCall& message,
                                                std::shared_ptr<Stager> stager,
                                                std::function<bool()> ready,
                                                const std::optional<Gpu>& gpu);

  MessageWork(const Route::Setup& setup, const Request& request, const std::optional<Gpu>& gpu);

  // The group's timeout starts with the first wait() or getFuture(). If that or `timeout` passes,
  // the group is put out of use, so that nothing is written after the error.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  // Returns false if the deadline passes first, and leaves the message pending.
  bool wait_until(Clock::time_point deadline);
  const Failure& failure() const { return message_->failure; }  // Once it is over.
  bool isCompleted() override;
  int sourceRank() const override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  const std::weak_ptr<Group> group_;
  const std::shared_ptr<ProgressEngine> progress_engine_;
  const MessagePtr message_ = std::make_shared<Message>();
};

}  // namespace densecoll
