#include "backend/work.h"

#include <ATen/core/ivalue.h>

namespace densecoll {
namespace {

std::exception_ptr as_exception(const std::string& message) {
  return std::make_exception_ptr(
      c10::DistBackendError({__func__, __FILE__, static_cast<uint32_t>(__LINE__)}, message));
}

c10::intrusive_ptr<c10::ivalue::Future> new_future() {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
}

}  // namespace

void raise(const std::string& message) {
  std::rethrow_exception(as_exception(message));
}

Work::Work(int rank, c10d::OpType type, std::vector<at::Tensor> outputs)
    : c10d::Work(rank, type), outputs_(std::move(outputs)) {}

c10::intrusive_ptr<Work> Work::completed(int rank, c10d::OpType type,
                                         std::vector<at::Tensor> outputs) {
  auto work = c10::make_intrusive<Work>(rank, type, std::move(outputs));
  work->finish();
  return work;
}

c10::intrusive_ptr<Work> Work::queued(int rank, c10d::OpType type, std::vector<at::Tensor> outputs,
                                      at::TensorList inputs, const std::shared_ptr<Group>& group,
                                      Call call) {
  auto work = c10::make_intrusive<Work>(rank, type, std::move(outputs));
  // Storages, because assigning to a tensor's .data would free its memory.
  std::vector<c10::Storage> memory;
  for (at::TensorList tensors : {inputs, at::TensorList(work->outputs_)}) {
    for (const at::Tensor& tensor : tensors) memory.push_back(tensor.storage());
  }
  work->group_ = group;
  work->future_ = new_future();
  // As the future's first callback, this ends wait() after the future is done and before the
  // user's callbacks run. `done` below holds the work until then.
  work->future_->addCallback(
      [self = work.get()](c10::ivalue::Future& future) { self->finish(future.exception_ptr()); });
  const Operation operation = call.operation;
  const std::string group_name = call.group;
  const uint64_t sequence =
      group->submit(std::move(call), [work, memory = std::move(memory)](const Failure& failure) {
        if (failure) return work->future_->setError(as_exception(*failure));
        work->future_->markCompleted(c10::IValue(work->outputs_));
      });
  work->prefix_ = error_prefix(name(operation), sequence, group_name);
  return work;
}

bool Work::wait(std::chrono::milliseconds timeout) {
  const std::shared_ptr<Group> group = isCompleted() ? nullptr : group_.lock();
  if (group) group->help_if_in_callback();
  if (group && timeout > kNoTimeout) {
    std::unique_lock lock(mutex_);
    if (!cv_.wait_until(lock, deadline_after(timeout), [&] { return completed_; })) {
      lock.unlock();
      group->abort();
      lock.lock();
      cv_.wait(lock, [&] { return completed_; });
      raise(prefix_ + "wait() reached its timeout of " + in_words(timeout) +
            ", and the group was aborted.");
    }
  }
  return c10d::Work::wait(kNoTimeout);
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  if (future_) return future_;
  auto future = new_future();
  future->markCompleted(c10::IValue(outputs_));
  return future;
}

}  // namespace densecoll
