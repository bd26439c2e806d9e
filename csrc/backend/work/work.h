#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "backend/routes/route.h"

namespace densecoll {

// What Python sees as torch.distributed.DistBackendError.
struct BackendError : c10::DistBackendError {
  explicit BackendError(const Fault& fault);
  Fault::Kind kind;
};

// Throws a BackendError, unless Ctrl-C comes first.
[[noreturn]] void raise(const Fault& fault);

// Returns a future of a list of tensors. On a GPU, it orders the streams of those who use its
// value.
c10::intrusive_ptr<c10::ivalue::Future> new_future(const std::optional<Gpu>& gpu);
// Destroys a future or a work of torch's under a device guard, which its events need for the reason
// given in event.h.
template <typename T>
void drop_on_device(c10::intrusive_ptr<T>& owner, const Gpu& gpu) noexcept {
  if (owner.use_count() != 1) return owner.reset();
  try {
    const c10::DeviceGuard guard(gpu.device());
    owner.reset();
  } catch (const c10::Error&) {  // The driver has failed, or is shutting down.
  }
}

// torch's handle on a call that completes on the host. Any thread may call it.
class HostWork : public c10d::Work {
 public:
  // Without `callbacks`, those of the future run on the thread that ends the work.
  HostWork(int rank, const Request& request, const std::optional<Gpu>& gpu,
           std::shared_ptr<Callbacks> callbacks = nullptr);
  ~HostWork() override;

  std::vector<at::Tensor> result() override { return {outputs_.begin(), outputs_.end()}; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 protected:
  // Ends the work. If its future has been taken, that happens in the turn of the future's
  // callbacks.
  void conclude(const Failure& failure);

  // Lets those callbacks run out of turn.
  void hurry();
  // Blocks until the work has ended, and throws its error as raise() would.
  bool outcome();

  const c10::SmallVector<at::Tensor, 1> outputs_;
  const std::optional<Gpu> gpu_;

 private:
  void fulfil(c10::ivalue::Future& future);

  const std::shared_ptr<Callbacks> callbacks_;

  // The future is made on demand. mutex_ guards these four until the work has concluded.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  bool concluded_ = false;
  bool is_urgent_ = Callbacks::are_running_here();  // The callback may be about to wait for it.
  std::exception_ptr error_;
};

// torch's handle on a collective that completes on the host. Any thread may call it.
class Work final : public HostWork {
 public:
  // For a call that is already over, or is queued on the caller's stream.
  static c10::intrusive_ptr<Work> completed(int rank, const Request& request,
                                            const std::optional<Gpu>& gpu);
  // Queues the call, and keeps its tensors' memory alive until it is over.
  static c10::intrusive_ptr<Work> queued(int rank, const Request& request,
                                         const std::optional<Gpu>& gpu,
                                         const std::shared_ptr<Group>& group, Call call,
                                         Executor executor);

  using HostWork::HostWork;

  // If `timeout` or Ctrl-C comes first, the group is put out of use, so that nothing is written
  // after the error. A call that will not stop is waited for only as long as its own timeout.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  // Returns false if the deadline passes first, and leaves the call pending.
  bool ends_by(Clock::time_point deadline);

 private:
  [[noreturn]] void give_up(Group& group, Cancellation::Cause cause, Timeout timeout);

  std::weak_ptr<Group> group_;  // Null for a call that was never queued.
  Timeout timeout_{};           // The call's.
  std::string prefix_;
};

}  // namespace densecoll
