#pragma once

#include "backend/routes/route.h"
#include "backend/work/async_order.h"
#include "base/torch_versions.h"
#include "device/held_memory.h"
#include "engine/check/call_checker.h"

namespace densecoll {

// torch's NCCL backend of a group, on whichever GPU it is used.
struct NcclBackend {
  explicit NcclBackend(c10::intrusive_ptr<c10d::Backend> torch);

  const c10::intrusive_ptr<c10d::Backend> torch;  // Its works refer to it.
  // TORCH_NCCL_BLOCKING_WAIT. torch then starts no watchdog, so wait() has to keep the timeout.
  const bool blocking;
  std::atomic<bool> aborted{false};      // Publishes nothing but itself.
  std::shared_ptr<CallChecker> checker;  // Null unless calls are compared after they are made.

  void abort();  // Waits a second at most.
  // The error, if the ranks have made different calls. The caller must raise it.
  Failure take_mismatch() const { return checker ? checker->take_mismatch() : std::nullopt; }
};

// The state of an NcclRoute that its works share, since they may outlive the route.
struct NcclState {
  NcclState(const Gpu& gpu, std::shared_ptr<NcclBackend> nccl, int64_t workspace_bytes)
      : gpu(gpu), nccl(std::move(nccl)), staging(gpu, workspace_bytes), order(gpu) {}

  const Gpu gpu;
  const std::shared_ptr<NcclBackend> nccl;
  AsyncStaging staging;
  AsyncOrder order;
};

// torch's handle on a call that is queued on a stream. Any thread may call it.
class StreamWork final : public c10d::Work {
 public:
  struct Queued {
    std::function<std::string()> error_prefix;
    Timeout timeout{};
    std::vector<Route::Handle> nccl_works{};  // In the order of the calls.
    std::shared_ptr<NcclsCall> nccls{};       // Null unless the call is NCCL's alone.
    std::unique_ptr<HeldTensors> tensors{};   // Null unless the call is on a stream of the group's.
    std::optional<uint64_t> staging_user{};   // The call's number for AsyncStaging.
    uint64_t turn = 0;                        // Its number for AsyncOrder, or 0.
    // Set for a barrier, whose wait() blocks. It first calls this, which may throw.
    std::function<void(const OperationContext&)> await_on_host{};
  };

  // Unless the call is NCCL's alone, this must be constructed while the call's stream is current,
  // before anything else is queued on it.
  StreamWork(int rank, const Request& request, std::weak_ptr<Route> route,
             std::shared_ptr<NcclState> state, Queued queued);
  ~StreamWork() override;

  // Orders the current stream. As with torch's NCCL, it blocks only with a timeout, in blocking
  // mode, or for a barrier. If the time passes or NCCL fails, the group is aborted.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  bool isCompleted() override;
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  // These come from NCCL's own works, so the duration leaves out packing.
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  float getDuration() const override;
  uint64_t getSequencenumber() const override;
#if TORCH_VERSION_MINOR >= 14
  Timeout getTimeout() const override;
#endif

 private:
  c10d::Work& last() const { return *queued_.nccl_works.back(); }
  void note_waited(std::optional<c10::Stream> waiter);
  bool has_ended() const;
  void block(Timeout timeout, bool is_callers);
  Failure failure() const;
  void raise_mismatch() const;
  [[noreturn]] void abort_and_raise(const std::string& error) const;

  const std::weak_ptr<Route> route_;
  const std::shared_ptr<NcclState> state_;
  NcclBackend& nccl_;
  Queued queued_;  // Only the destructor changes it.
  const std::vector<at::Tensor> outputs_;
  std::atomic<bool> succeeded_{false};  // Seen to end before any error. Publishes only itself.
  // Neither is made for a call that is NCCL's alone.
  std::optional<Event> done_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace densecoll
